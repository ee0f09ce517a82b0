"""Typeset maths as MathML while building, so that a page needs no script and no network."""

from docutils import nodes
from latex2mathml.converter import convert
from sphinx.application import Sphinx
from sphinx.util import logging
from sphinx.writers.html5 import HTML5Translator


def typeset(node: nodes.Element, display: str) -> str:
    mathml = convert(node.astext(), display=display)
    if "\\" in mathml:  # The converter passes on a command that it does not know.
        logging.getLogger(__name__).warning("cannot typeset %s", node.astext(), location=node)
    return mathml


def visit_inline(translator: HTML5Translator, node: nodes.math) -> None:
    translator.body.append(typeset(node, "inline"))
    raise nodes.SkipNode


def visit_block(translator: HTML5Translator, node: nodes.math_block) -> None:
    translator.body.append(f'<div class="math">{typeset(node, "block")}</div>')
    raise nodes.SkipNode


def setup(app: Sphinx) -> None:
    app.add_html_math_renderer("mathml", (visit_inline, None), (visit_block, None))
