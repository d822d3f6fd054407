"""Sphinx configuration. The source directory is the repository root; see `make docs`."""

from docutils import nodes
from docutils.utils.math.latex2mathml import tex2mathml
from sphinx.application import Sphinx
from sphinx.writers.html5 import HTML5Translator

import deepsep

project = html_title = "deepsep"
release = deepsep.__version__
root_doc = "docs/index"
include_patterns = ["docs/**", "CHANGELOG.md", "deepsep/models/*/README.md"]

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
default_role = "code"
smartquotes = False
autodoc_member_order = "bysource"
autodoc_typehints = "description"
autodoc_typehints_description_target = "documented_params"
napoleon_use_ivar = True

html_theme = "furo"
html_show_copyright = False
html_math_renderer = "mathml"
html_static_path = ["static"]
html_css_files = ["manual.css"]


def render_math(translator: HTML5Translator, node: nodes.Element) -> None:
    """Write an equation as MathML, so that the pages need no script from the network."""
    translator.body.append(tex2mathml(node.astext(), as_block=isinstance(node, nodes.math_block)))
    raise nodes.SkipNode


def setup(app: Sphinx) -> None:
    """Register the MathML renderer."""
    app.add_html_math_renderer("mathml", (render_math, None), (render_math, None))
