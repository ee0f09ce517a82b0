"""Which line of the user's code an operation comes from."""

import functools
import os
import sysconfig
from collections.abc import Iterable
from pathlib import Path

_FRAMEWORKS = {"torch", "jax", "jaxlib", "flax", "equinox", "optax", "einops", "jaxtyping"}


@functools.cache
def _is_users(file: str) -> bool:
    path = Path(file)
    for folder in ("site-packages", "dist-packages"):
        if folder in path.parts[:-1]:
            return path.parts[path.parts.index(folder) + 1] not in _FRAMEWORKS
    others = Path(__file__).parents[1], Path(sysconfig.get_path("stdlib"))
    return not file.startswith(("<frozen", "<string")) and not any(map(path.is_relative_to, others))


def users_line(frames: Iterable[tuple[str, int]]) -> str | None:
    """Return "file:line" for the first of these frames that is outside the frameworks."""
    for file, line in frames:
        if _is_users(file):
            return f"{file.removeprefix(os.getcwd() + os.sep)}:{line}"
        if file.endswith(
            ("_jax_side.py", "_torch_side.py")
        ):  # What lies beyond called the checker.
            break
    return None
