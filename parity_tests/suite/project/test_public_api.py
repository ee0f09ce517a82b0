"""A snapshot of every public name, argument and default. Lines may be added, never taken away.

After adding one: python -m parity_tests.suite.project.test_public_api
"""

import dataclasses
import importlib
import inspect
from pathlib import Path

SNAPSHOT = Path(__file__).with_name("public_api.txt")
MODULES = (
    "optax_ext",
    "optax_ext.interop",
    "optax_ext.nnx",
    "optax_ext.torch_optim",
    "parity_tests",
    "torch_ref",
)


def signature(value):
    bare = [p.replace(annotation=p.empty) for p in inspect.signature(value).parameters.values()]
    return str(inspect.Signature(bare))


def describe(name, value):
    if inspect.ismodule(value):
        return
    yield name + signature(value) if callable(value) else name
    if inspect.isclass(value):
        ours = [c for c in value.__mro__ if c.__module__.partition(".")[0] in MODULES]
        fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
        members = {key for c in ours for key in vars(c)} - {field.name for field in fields}
        for key in sorted(key for key in members if not key.startswith("_")):
            member = getattr(value, key)
            yield f"{name}.{key}" + (signature(member) if inspect.isfunction(member) else "")


def public_api():
    return [
        line
        for module in map(importlib.import_module, MODULES)
        for name in module.__all__
        for line in describe(f"{module.__name__}.{name}", getattr(module, name))
    ]


def test_the_public_api_is_as_recorded():
    assert public_api() == SNAPSHOT.read_text().splitlines()


if __name__ == "__main__":
    SNAPSHOT.write_text("\n".join(public_api()) + "\n")
