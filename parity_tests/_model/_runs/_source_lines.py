"""Which line of the user's code an operation comes from."""

import functools
import os
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path

_FRAMEWORKS = (
    "torch",
    "jax",
    "jaxlib",
    "flax",
    "equinox",
    "optax",
    "einops",
    "jaxtyping",
    "parity_tests",
)


@functools.cache
def _is_users(file: str) -> bool:
    path, loaded = Path(file), filter(None, map(sys.modules.get, _FRAMEWORKS))
    if any(path.is_relative_to(folder) for module in loaded for folder in module.__path__):
        return False
    is_installed = bool({"site-packages", "dist-packages"}.intersection(path.parts))
    is_pythons = path.is_relative_to(sysconfig.get_path("stdlib")) and not is_installed
    return not is_pythons and not file.startswith(("<frozen", "<string"))


def users_line(frames: Iterable[tuple[str, int]]) -> str | None:
    """Return "file:line" for the innermost of these frames that is outside the frameworks."""
    for file, line in frames:
        if _is_users(file):
            return f"{file.removeprefix(os.getcwd() + os.sep)}:{line}"
        if file.endswith(("_jax_side.py", "_torch_side.py")):
            break  # These call the user's loss, so the frames beyond are the checker's caller.
    return None
