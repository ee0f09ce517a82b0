"""The rules on who may import and touch what, read from the source."""

import ast
import collections
import functools
import graphlib
import importlib.util
import itertools
import re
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


@functools.cache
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


def prefixes(module):
    return list(itertools.accumulate(module.split("."), "{}.{}".format))


def between_siblings(graph):
    """Each import, as one between the two files or folders at which the paths part."""
    found = collections.defaultdict(set)
    for module, targets in graph.items():
        for target in targets:
            pairs = zip(prefixes(module), prefixes(target), strict=False)
            for a, b in itertools.islice((pair for pair in pairs if pair[0] != pair[1]), 1):
                found[a].add(b)
    return found


@pytest.mark.parametrize("grouped", [dict, between_siblings], ids=["files", "folders"])
def test_there_is_no_import_cycle(grouped):
    graphlib.TopologicalSorter(grouped({module: imports(module) for module in SOURCES})).prepare()


def test_a_cycle_of_folders_is_found_where_no_files_form_one():
    graph = {"top.a.x": {"top.b.x"}, "top.b.y": {"top.a.y"}}
    graphlib.TopologicalSorter(graph).prepare()
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(between_siblings(graph)).prepare()


def test_a_folder_is_used_through_its_init():
    """A private file or folder is imported only from within the folder that holds it."""
    reaching_in = [
        f"{module} imports {target}"
        for module in SOURCES
        for target in imports(module)
        for holder, name in zip(prefixes(target)[1:], target.split(".")[2:], strict=False)
        if name.startswith("_") and holder not in prefixes(module)
    ]
    assert reaching_in == []


def test_the_benchmarks_import_nothing_from_the_tests():
    sources = [path.read_text(encoding="utf-8") for path in (ROOT / "benchmarks").rglob("*.py")]
    assert sources
    assert not any(re.search(r"^\s*(from|import) tests\b", text, re.MULTILINE) for text in sources)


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
