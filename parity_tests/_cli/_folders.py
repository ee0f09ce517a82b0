"""Import users' files so that those in one folder never stand in for those in another."""

import contextlib
import importlib
import importlib.util
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType


class Folder:
    """A folder whose modules are importable, and known to Python, only while it is `active`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.modules: dict[str, ModuleType] = {}

    def _holds(self, package: str) -> bool:
        module = sys.modules.get(package)
        places = getattr(module, "__path__", None) or [getattr(module, "__file__", None)]
        return any(place and Path(place).parent == self.path for place in places)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Put the folder first on the path, with the modules that it has loaded so far."""
        before = set(sys.modules)
        sys.path.insert(0, str(self.path))
        sys.modules.update({k: m for k, m in self.modules.items() if k not in before})
        try:
            yield
        finally:
            new = sys.modules.keys() - before
            own = {name for name in new if "." not in name and self._holds(name)}
            self.modules |= {k: sys.modules.pop(k) for k in new if k.partition(".")[0] in own}
            with contextlib.suppress(ValueError):
                sys.path.remove(str(self.path))


def import_file(path: Path) -> ModuleType:
    """Run this very file, even if a module of its name is loaded already."""
    name = path.stem.replace(".", "_")
    while name in sys.modules:
        if getattr(sys.modules[name], "__file__", None) == str(path):
            return sys.modules[name]
        name += "_"
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise ImportError(f"{path} is not a Python file")
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
