"""Make the sidebar from index.md, so that the pages are listed in one place.

Each second-level heading is a part. Each list item that begins with a link is a page of that part.
"""

import re

from sphinx.application import Sphinx


def add_toctrees(app: Sphinx, page: str, source: list[str]) -> None:
    if page != app.config.root_doc:
        return
    for part in re.split(r"^## ", source[0], flags=re.MULTILINE)[1:]:
        links = re.findall(r"^- \[(.*?)\]\((.*?)\)", part, re.MULTILINE)
        if pages := [f"{title} <{path}>" for title, path in links]:
            options = [":hidden:", f":caption: {part.splitlines()[0]}"]
            source[0] += "\n".join(["", "```{toctree}", *options, "", *pages, "```", ""])


def setup(app: Sphinx) -> None:
    app.connect("source-read", add_toctrees)
