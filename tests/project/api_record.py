"""Record the public API of a release: `python -m tests.project.api_record COMMIT`.

The record is taken from that commit, never from the working tree, so recording again cannot hide a
break.
"""

import contextlib
import importlib
import inspect
import io
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

RECORDS = Path(__file__).with_name("released_api")
MODULES = (
    "optax_ext",
    "optax_ext.huggingface",
    "optax_ext.interop",
    "optax_ext.nnx",
    "optax_ext.torch_optim",
    "parity_tests",
    "parity_tests.pairs",
    "torch_ref",
)


def parameters(value):
    """Each parameter as [name, kind, the default's text or None]. None if it is not called."""
    if not (inspect.isfunction(value) or inspect.isclass(value)):
        return None
    return [
        [p.name, p.kind.name, None if p.default is p.empty else _text(p.default)]
        for p in inspect.signature(value).parameters.values()
    ]


def _text(default):
    return default.__name__ if inspect.isclass(default) else repr(default)


def _members(cls):
    ours = [c for c in cls.__mro__ if c.__module__.partition(".")[0] in MODULES]
    return sorted({key for c in ours for key in vars(c) if not key.startswith("_")})


def _command():
    from parity_tests.__main__ import main
    from parity_tests.pairs import load_pairs

    with contextlib.redirect_stdout(io.StringIO()) as usage, contextlib.suppress(SystemExit):
        main(["check", "--help"])
    words = sorted({*re.findall(r"--[a-z-]+", usage.getvalue()), *load_pairs()})
    return {f"optax-parity check {word}": None for word in words}


def public_api():
    """The parameters of every public name, and every flag and pair of the command."""
    api = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value, title = getattr(module, name), f"{module.__name__}.{name}"
            api[title] = parameters(value)
            for key in _members(value) if inspect.isclass(value) else ():
                api[f"{title}.{key}"] = parameters(getattr(value, key))
    return api | _command()


def record(commit):
    archive = subprocess.run(["git", "archive", commit], capture_output=True, check=True).stdout
    with tempfile.TemporaryDirectory() as release:
        subprocess.run(["tar", "-x", "-C", release], input=archive, check=True)
        sys.path.insert(0, release)
        api = public_api()
        assert all(sys.modules[name].__file__.startswith(release) for name in MODULES)
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(value)}" for name, value in api.items())
    (RECORDS / f"{commit}.json").write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    record(*sys.argv[1:])
