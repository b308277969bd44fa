"""Sphinx's settings. Neither the build nor the built pages use the network."""

import re
from importlib.metadata import version as installed_version

from docutils import nodes
from latex2mathml.converter import convert

project = "sfda_numba"
release = installed_version(project)
html_title = f"{project} {release}"

extensions = ["myst_parser", "numpydoc", "sphinx.ext.autodoc", "sphinx.ext.autosummary"]
templates_path = ["_templates"]
exclude_patterns = ["_templates"]
myst_heading_anchors = 3
smartquotes_action = "qe"  # options such as --tiny keep their hyphens

default_role = "py:obj"
autodoc_typehints = "none"  # the docstrings give types, with shapes
numpydoc_show_class_members = False  # the class template lists them

html_theme = "pydata_sphinx_theme"
html_theme_options = {"secondary_sidebar_items": {"*": ["page-toc"], "generated/*": []}}
html_sidebars = {"index": [], "examples": [], "architecture": []}
html_static_path = ["_static"]
html_css_files = ["manual.css"]
html_show_copyright = html_show_sourcelink = html_copy_source = False
html_math_renderer = "mathml"


def write_mathml(translator, node):
    """Browsers draw MathML themselves, where MathJax would be fetched by every reader."""
    latex, is_block = node.astext(), isinstance(node, nodes.math_block)
    if "&" in latex and r"\begin" not in latex:  # aligned lines
        latex = rf"\begin{{array}}{{rl}} {latex} \end{{array}}"
    mathml = convert(latex, display="block" if is_block else "inline")
    # Bars enclose a norm, but would be spaced as binary operators.
    mathml = re.sub(r"<mo[^>]*>(&#x0007C;|&#x02016;)</mo>", r"<mtext>\1</mtext>", mathml)
    translator.body.append(f'<div class="formula">{mathml}</div>' if is_block else mathml)
    raise nodes.SkipNode


def link_to_top_level(app, env, node, content):
    """Let the docstrings of submodules say `sfda` for `sfda_numba.sfda`."""
    if node.get("refdomain") != "py":
        return None
    target = f"{project}.{node['reftarget']}"
    resolve = env.get_domain("py").resolve_xref
    return resolve(env, node["refdoc"], app.builder, "obj", target, node, content)


def trim_doctests(app, name, source):
    """doctest needs a blank line before a closing fence, and a reader doesn't."""
    source[0] = re.sub(r"(```python\n.*?\n)\n?```", r"\1```", source[0], flags=re.DOTALL)


def setup(app):
    app.add_html_math_renderer("mathml", (write_mathml, None), (write_mathml, None))
    app.connect("missing-reference", link_to_top_level)
    app.connect("source-read", trim_doctests)
