"""Write a page for each public module, with an entry for each name in its `__all__`.

Griffe reads the source without running it, so building the site needs no PyTorch.
"""

from collections.abc import Iterator
from pathlib import Path
from textwrap import indent

import griffe
from docstrings import as_rst
from sphinx.application import Sphinx
from sphinx.util import logging

PACKAGES = ("optax_ext", "torch_ref", "parity_tests")
KINDS = {"function": "Functions", "class": "Classes", "attribute": "Values"}
Object = griffe.Object | griffe.Alias


def public_modules(module: griffe.Module) -> Iterator[griffe.Module]:
    if module.exports:
        yield module
    for name, member in sorted(module.members.items()):
        if not name.startswith("_") and isinstance(member, griffe.Module):
            yield from public_modules(member)


def default(parameter: griffe.Parameter, item: Object) -> str:
    """A default as it is written, or the value if it names a constant of ours."""
    value = parameter.default
    if isinstance(value, griffe.ExprName) and value.canonical_path.startswith(PACKAGES):
        named = item.modules_collection[value.canonical_path]
        value = named.value if named.is_attribute else value
    return "" if value is None else f"={value}"


def signature(item: Object) -> str:
    """The arguments with their defaults. The docstrings put the types in words."""
    parts = []
    if item.is_class and "__init__" not in item.all_members:  # A NamedTuple.
        parts = [x.name for x in item.all_members.values() if x.is_attribute and x.annotation]
    for parameter in item.parameters:
        kind = parameter.kind.name
        if kind == "keyword_only" and not any(part.startswith("*") for part in parts):
            parts.append("*")
        if stars := {"var_positional": "*", "var_keyword": "**"}.get(kind):
            parts.append(stars + parameter.name)
        elif parameter.name != "self" and not parameter.name.startswith("_"):
            parts.append(parameter.name + default(parameter, item))
    returns = f" -> {item.returns}" if item.is_function and item.returns else ""
    return f"({', '.join(parts)}){returns}"


def entry(name: str, item: Object, directive: str) -> str:
    body = as_rst(item.docstring.value) if item.docstring else ""
    if not body:
        logging.getLogger(__name__).warning("%s has no docstring", item.path)
    for key, member in item.all_members.items() if item.is_class else ():
        if member.docstring and not key.startswith("_"):
            body += "\n" + entry(key, member, "method" if member.is_function else "property")
    title = name if item.is_attribute else name + signature(item)
    return f".. py:{directive}:: {title}\n\n{indent(body, '   ')}\n"


def page(module: griffe.Module) -> str:
    about = module.docstring.value
    if "`_" in about:  # The rest is about private modules, for those who work on them.
        about = about.partition("\n\n")[0]
    parts = [heading(module.path, "="), f".. py:module:: {module.path}\n", as_rst(about)]
    if "__version__" in module.members:
        parts.append(".. py:data:: __version__\n\n   The release, as a string.\n")
    items = {str(name): module[str(name)] for name in module.exports}
    first = "class" if module.name == "torch_ref" else "function"  # Where the optimizers are.
    for kind in sorted(KINDS, key=lambda kind: kind != first):
        if chosen := {name: item for name, item in items.items() if item.kind.value == kind}:
            directive = "data" if kind == "attribute" else kind
            parts.append(heading(KINDS[kind], "-"))
            parts += [entry(name, item, directive) for name, item in chosen.items()]
    return "\n".join(parts)


def heading(title: str, line: str) -> str:
    return f"{title}\n{line * len(title)}\n"


def write_pages(app: Sphinx) -> None:
    loader = griffe.GriffeLoader(search_paths=[app.srcdir.parent], allow_inspection=False)
    folder = Path(app.srcdir, "reference", "api")
    folder.mkdir(exist_ok=True)
    for package in [loader.load(name) for name in PACKAGES]:
        for module in public_modules(package):
            (folder / f"{module.path}.rst").write_text(page(module), encoding="utf-8")


def setup(app: Sphinx) -> None:
    app.connect("builder-inited", write_pages)
