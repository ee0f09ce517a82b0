"""The rules on who may import and touch what, read from the source."""

import ast
import graphlib
import importlib.util
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for package in ("optax_ext", "torch_ref", "parity_tests", "_optax_ext_common")
    for path in (ROOT / package).rglob("*.py")
    if "suite" not in path.parts
}


def nodes(module):
    return ast.walk(ast.parse(SOURCES[module].read_text(encoding="utf-8")))


def imports(module):
    """Our modules that one imports, also inside a function or for type checking."""
    package = module if SOURCES[module].stem == "__init__" else module.rpartition(".")[0]
    found = set()
    for node in nodes(module):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = (f"{base}.{alias.name}" for alias in node.names)
            found |= {name if name in SOURCES else base for name in names}
    return found & SOURCES.keys()


def test_there_is_no_import_cycle():
    graph = {module: imports(module) for module in SOURCES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(SOURCES)
    graph["parity_tests._report._plot"].add("parity_tests._report._report")
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(graph).prepare()


def test_the_mapping_knows_nothing_of_optimizers_or_schedulers():
    inside = [module for module in SOURCES if module.startswith("optax_ext._mapping")]
    used = {name.split(".")[1] for m in inside for name in imports(m) if "." in name}
    assert used == {"_mapping", "_core", "_runs"}


def test_one_file_of_interop_touches_private_attributes():
    def is_private(node):
        if isinstance(node, ast.Call) and getattr(node.func, "id", "").endswith("attr"):
            name = getattr(node.args[1], "value", "")
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", "") != "self":
            name = node.attr
        else:
            return False
        is_public_in_a_named_tuple = name in ("_replace", "_fields")
        return (
            str(name).startswith("_") and not name.endswith("__") and not is_public_in_a_named_tuple
        )

    interop = (module for module in SOURCES if module.startswith("optax_ext.interop"))
    assert [m for m in interop if any(map(is_private, nodes(m)))] == [
        "optax_ext.interop._internals"
    ]
