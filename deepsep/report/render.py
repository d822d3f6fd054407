"""Rendering of self-contained HTML pages from the Jinja templates of this package."""

import base64
import io
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure

from deepsep import __version__


def _encode_png_base64(figure: Figure) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=100)
    return base64.b64encode(buffer.getvalue()).decode()


def build_template_environment(**options: Any) -> jinja2.Environment:
    """Build a Jinja environment. `options` must set the escaping: `autoescape` or `finalize`."""
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    return jinja2.Environment(loader=loader, undefined=jinja2.StrictUndefined, **options)


def render_page(template: str, figures: dict[str, Figure], **variables: Any) -> str:
    """Render an HTML template with every value escaped.

    Parameters
    ----------
    template
        The template's file name.
    figures
        Figures by title. The template receives them as ``pictures``, in base64-encoded PNG.
    **variables
        The template's other variables.
    """
    environment = build_template_environment(autoescape=True)
    pictures = {title: _encode_png_base64(figure) for title, figure in figures.items()}
    return environment.get_template(template).render(
        pictures=pictures, version=__version__, **variables
    )
