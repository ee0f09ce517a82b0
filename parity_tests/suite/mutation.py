"""Giving one function a wrong expression, for the length of a test."""

import ast
import inspect
import pkgutil
import types


class _Replace(ast.NodeTransformer):
    def __init__(self, right, wrong):
        self.right, self.wrong = (ast.parse(text, mode="eval").body for text in (right, wrong))
        self.count = 0

    def visit(self, node):
        if ast.dump(node) != ast.dump(self.right):
            return self.generic_visit(node)
        self.count += 1
        return self.wrong


def _find(code, qualname):
    if code.co_qualname == qualname:
        return code
    inner = (_find(x, qualname) for x in code.co_consts if isinstance(x, types.CodeType))
    return next(filter(None, inner), None)


def mutate(monkeypatch, name, right, wrong):
    """Replace an expression wherever it stands in the named function, and nowhere else.

    Expressions are compared as syntax trees, so their spacing and quotes do not matter.
    """
    function = inspect.unwrap(pkgutil.resolve_name(name))
    tree = definition = ast.parse(inspect.getsource(inspect.getmodule(function)))
    for part in function.__qualname__.split("."):
        definition = next(x for x in definition.body if getattr(x, "name", None) == part)
    replace = _Replace(right, wrong)
    replace.visit(definition)
    if not replace.count:
        raise LookupError(f"{name} does not compute {right}")
    module = compile(ast.fix_missing_locations(tree), f"<mutant of {name}>", "exec")
    monkeypatch.setattr(function, "__code__", _find(module, function.__qualname__))
