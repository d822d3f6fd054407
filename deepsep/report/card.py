"""The model card: a Markdown summary of the training and validation, in the model directory."""

import re
from collections.abc import Mapping
from typing import Any

from deepsep.report import tables
from deepsep.report.render import build_template_environment
from deepsep.sky.instrument import AnyGrid, Instrument
from deepsep.validation.verdict import Metrics

CARD_FILE = "README.md"


def _escape_markdown(value: object) -> str:
    """Collapse whitespace, and escape Markdown syntax and autolinks."""
    return re.sub(r"[\\`*_\[\]<>|&~@]|:(?=//)", r"\\\g<0>", " ".join(str(value).split()))


def _render_markdown(template: str, metrics: Metrics, **variables: Any) -> str:
    environment = build_template_environment(finalize=_escape_markdown, trim_blocks=True)
    text = environment.get_template(template).render(metrics=metrics, tables=tables, **variables)
    return text.rstrip() + "\n"


def render_model_card(
    metrics: Metrics, instrument: Instrument, grid: AnyGrid, configuration: Mapping[str, Any]
) -> str:
    """Render a model card from the ``scores.json`` and the configuration of a training run."""
    return _render_markdown(
        "card.md", metrics, instrument=instrument, grid=grid, configuration=configuration
    )


def _split_sections(text: str) -> list[tuple[str, str]]:
    """Split Markdown at its second-level headings into pairs ``(first line, section)``."""
    sections = re.split(r"^(?=## )", text, flags=re.MULTILINE)
    return [(section.partition("\n")[0], section.rstrip()) for section in sections if section]


def update_card(card: str, metrics: Metrics) -> str:
    """Replace the sections Checks, Scores and Limits of a card with those of a new validation.

    Parameters
    ----------
    card
        The card's Markdown. Every other section is kept, ahead of the new ones.
    metrics
        The content of ``scores.json``.
    """
    generated = dict(_split_sections(_render_markdown("card_validation.md", metrics)))
    static_sections = [
        section for heading, section in _split_sections(card) if heading not in generated
    ]
    return "\n\n".join([*static_sections, *generated.values()]) + "\n"
