"""Rewrite a model's card from a new validation, without training.

python scripts/update_card.py MODEL [--skies N] [--out DIR]
"""

from pathlib import Path
from typing import Annotated

import typer

import deepsep
from deepsep.cli.parameters import configure_logging
from deepsep.io.atomic_writes import write_text_atomically
from deepsep.methods.storage import find_model_directory
from deepsep.report.card import CARD_FILE, update_card


def rewrite_card(
    model: Annotated[str, typer.Argument(help="A packaged model's name, or a model directory.")],
    skies: Annotated[int | None, typer.Option(help="As in deepsep validate.")] = None,
    out: Annotated[Path | None, typer.Option(help="Also write the report here.")] = None,
) -> None:
    """Replace the card's sections Checks, Scores and Limits, and keep all others."""
    path = find_model_directory(model) / CARD_FILE
    card = path.read_text(encoding="utf-8")
    configure_logging(quiet=False)
    result = deepsep.validate(model, skies=skies, out=out, progress=True)
    write_text_atomically(path, update_card(card, result.numbers))
    print(path)


if __name__ == "__main__":
    typer.run(rewrite_card)
