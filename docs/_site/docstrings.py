"""Turn a docstring, which is written to be read in `help()`, into reStructuredText."""

import re

from sphinx.ext.napoleon import Config, GoogleDocstring

CODE = re.compile(r"(``.+?``|`.+?`)")
SECTION = re.compile(r"\w+:\n ")


def as_prose(text: str) -> str:
    """Keep |x| from being a substitution, and let a letter follow code, as in `DTensor`s."""
    parts = CODE.split(text)
    parts[::2] = [part.replace("|", r"\|") for part in parts[::2]]
    parts[2::2] = [rf"\ {part}" if part[:1].isalnum() else part for part in parts[2::2]]
    return "".join(parts)


def as_rst(docstring: str) -> str:
    paragraphs, is_in_section = [], False
    # A formula needs no "::" before it, whether alone or at the end of a sentence.
    docstring = docstring.replace("\n\n::\n", "\n").replace("::\n\n", ":\n\n")
    for paragraph in docstring.split("\n\n"):
        if not paragraph.startswith(" "):
            is_in_section = SECTION.match(paragraph) is not None
        elif not is_in_section:  # An indented paragraph is a formula, and keeps its lines.
            paragraphs.append(f".. code-block:: text\n\n{paragraph}")
            continue
        paragraphs.append(paragraph if ">>> " in paragraph else as_prose(paragraph))
    text = "\n\n".join(paragraphs)
    return f"{GoogleDocstring(text, Config(napoleon_use_ivar=True))}\n"
