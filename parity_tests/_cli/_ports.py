"""A target that names two models: the arguments of `compare_models`, as a dict."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from parity_tests._model import compare_models
from parity_tests._report import ModelReport

from ._folders import Folder


@dataclasses.dataclass(frozen=True)
class Port:
    """It runs among the modules of its own folder, which its functions may import late."""

    arguments: Mapping[str, Any]
    folder: Folder

    def compare(self, steps: int | None, progress: Callable[[str], Any]) -> ModelReport:
        """Run `compare_models`, with the command's number of steps if it has one."""
        given = {**self.arguments, "progress": progress, **({"steps": steps} if steps else {})}
        with self.folder.active():
            return compare_models(**given)


def checked_port(arguments: Mapping[str, Any], target: str, folder: Folder) -> Port:
    """Refuse a dict with a missing or an unknown key before anything runs."""
    try:
        inspect.signature(compare_models).bind(**arguments)
    except TypeError as error:
        raise ValueError(f"{target} must hold the arguments of compare_models: {error}") from None
    return Port(arguments, folder)
