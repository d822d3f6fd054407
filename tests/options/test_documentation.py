"""The generated reference page of the options."""

import pytest

from deepsep.cli.commands import COMMANDS
from scripts.update_option_tables import PAGE_PATH, render_page


def test_option_reference_is_current():
    message = "Run: python scripts/update_option_tables.py"
    assert PAGE_PATH.read_text(encoding="utf-8") == render_page(), message


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command.name)
def test_every_option_has_a_description(command):
    specs = command.load_options_class().list_specs()
    assert [spec.keyword for spec in specs if not spec.field.description] == []
