"""Which line of the user's code an operation comes from."""

import contextlib
import contextvars
import functools
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator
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
_hides_folders = contextvars.ContextVar("hides_folders", default=False)


@functools.cache
def _is_users(file: str) -> bool:
    path, loaded = Path(file), filter(None, map(sys.modules.get, _FRAMEWORKS))
    if any(path.is_relative_to(folder) for module in loaded for folder in module.__path__):
        return False
    is_installed = bool({"site-packages", "dist-packages"}.intersection(path.parts))
    is_pythons = path.is_relative_to(sysconfig.get_path("stdlib")) and not is_installed
    return not is_pythons and not file.startswith(("<frozen", "<string"))


@contextlib.contextmanager
def without_absolute_paths() -> Iterator[None]:
    """Name a file outside the working folder by its name alone."""
    token = _hides_folders.set(True)
    try:
        yield
    finally:
        _hides_folders.reset(token)


def _shortened(file: str) -> str:
    file = file.removeprefix(os.getcwd() + os.sep)
    return os.path.basename(file) if _hides_folders.get() and os.path.isabs(file) else file


def users_line(frames: Iterable[tuple[str, int]]) -> str | None:
    """Return "file:line" for the innermost of these frames that is outside the frameworks."""
    for file, line in frames:
        if _is_users(file):
            return f"{_shortened(file)}:{line}"
        if file.endswith(("_jax_side.py", "_torch_side.py")):
            break  # These call the user's loss, so the frames beyond are the checker's caller.
    return None
