"""How Sphinx builds the manual. The pages are plain Markdown, so all that is Sphinx's is here."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))

project = "optax-ext"

extensions = [
    "myst_parser",
    "sphinx_copybutton",
    # The files beside this one.
    "api_reference",
    "mathml",
    "navigation",
]
exclude_patterns = ["_site"]
smartquotes_action = "D"  # Dashes only, since a docstring's quotes are around strings to copy.

myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 6

add_module_names = False
default_role = "py:obj"
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = project
html_math_renderer = "mathml"
html_static_path = ["static"]
html_css_files = ["site.css"]
html_copy_source = False
html_show_copyright = False
copybutton_exclude = ".linenos, .gp, .go"  # Copy an example without its prompts and output.
