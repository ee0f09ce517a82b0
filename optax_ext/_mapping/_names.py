"""The user's `rename`, `layouts` and `ignore`, and the spellings that count as one path."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from optax_ext._runs import Layout

from ._description import TensorSpec

Rename = Mapping[str, str | Sequence[str]] | Callable[[str], str | Sequence[str]] | None
Layouts = Mapping[Any, Layout | Sequence[int]] | None
Ignore = str | Collection[str] | Callable[[str], bool] | None


def bare(name: str) -> str:
    """A name without what `torch.compile`, `DistributedDataParallel` and PEFT add to it."""
    name = re.sub(r"(?<![^.])_orig_mod\.", "", name)
    return re.sub(r"^(module\.)*(base_model\.model\.)?", "", name)


def canonical(path: str) -> str:
    """One spelling for `net.0`, NNX's `net.layers.0` and Linen's `params.net.layers_0`."""
    path = re.sub(r"_(\d+)(?=\.|_\d|$)", r".\1", bare(path.removeprefix("params.")))
    return re.sub(r"(^|\.)(layers\.)+(?=\d)", r"\1", path)


def lora_spellings(path: str) -> list[str]:
    """A path, and what it is called in NNX if it lies in one of PEFT's layers."""
    if found := re.fullmatch(r"(.*\.|)lora_([AB])\.\w+\.(kernel|weight|bias)", path):
        owner, letter, leaf = found.groups()
        matrix = [f"{owner}{x}lora_{letter.lower()}" for x in ("", "lora.") if leaf == "kernel"]
        return [path, f"{owner}lora_{letter}.{leaf}", *matrix]
    if found := re.fullmatch(r"(.*\.|)base_layer\.(.*)", path):
        return [path, f"{found[1]}{found[2]}", f"{found[1]}base_module.{found[2]}"]
    return list(dict.fromkeys([path, re.sub(r"\bmodules_to_save\.\w+\.", "", path)]))


def ends_with(name: str, end: str) -> bool:
    return f".{name}".endswith(f".{end}")


def _starred(name: str) -> Iterator[tuple[str, str]]:
    """The name, and then the name with a star for each number in turn, with what the star is."""
    yield name, "*"
    for found in re.finditer(r"(?<![^._])\d+(?![^.])", name):
        yield f"{name[: found.start()]}*{name[found.end() :]}", found[0]


def folded(names: Iterable[str]) -> dict[str, str]:
    """Each name with a star for the number of its layer, if it is in one of several such layers."""
    options, numbers = {}, defaultdict(set)
    for name in names:  # A layer holds modules. A numbered Linear, say, is none.
        options[name] = [x for x in _starred(name) if x[0].partition("*")[2].count(".") > 1]
        for pattern, number in options[name]:
            numbers[pattern].add(number)
    return {
        name: next((pattern for pattern, _ in own if len(numbers[pattern]) > 1), name)
        for name, own in options.items()
    }


def renamed(name: str, rename: Rename) -> tuple[str, ...]:
    """What a name becomes. Several names mean that the tensor is split."""
    if callable(rename):
        return _strings(rename(name))
    if rename is not None and not isinstance(rename, Mapping):
        raise TypeError(f"rename must be a mapping or a function of a name, got {rename!r}")
    table, rest, results = rename or {}, name.split("."), [""]
    while rest:
        runs = (".".join(rest[:length]) for length in range(len(rest), 0, -1))
        keys = (pair for run in runs for pair in _starred(run) if pair[0] in table)
        key, number = next(keys, (rest[0], "*"))
        new = [x.replace("*", number) for x in _strings(table.get(key, key))]
        results = [f"{done}.{x}" for done in results for x in new]
        del rest[: key.count(".") + 1]
    return tuple(".".join(filter(None, re.split(r"[./]", result))) for result in results)


def _strings(value: Any) -> tuple[str, ...]:
    values = tuple(value) if isinstance(value, tuple | list) else (value,)
    if not values or not all(isinstance(x, str) for x in values):
        raise TypeError(f"rename must give a name or a tuple of names, got {value!r}")
    return values


def checked_layouts(layouts: Layouts) -> dict[Any, Layout]:
    if layouts is not None and not isinstance(layouts, Mapping):
        raise TypeError(f"layouts must be a mapping, got {layouts!r}")
    for key in layouts or {}:
        if not isinstance(key, str | type):
            raise TypeError(f"each key of layouts must be a name or a module class, got {key!r}")
    items: Any = (layouts or {}).items()
    return {key: value if isinstance(value, Layout) else Layout(value) for key, value in items}


def layout_keys(layouts: Mapping[Any, Layout], x: TensorSpec) -> list[Any]:
    """The keys of `layouts` that apply to a tensor, the most specific first.

    The name or class of a module applies to its matrices, and not to its biases. The class of a
    norm, with a layout of one axis, applies to its vectors.
    """
    names = [x.name, x.stem, *(name.rpartition(".")[0] for name in (x.name, x.stem) if x.ndim > 1)]
    strings = sorted((key for key in layouts if isinstance(key, str)), key=len, reverse=True)
    by_name = {f"{c.__module__}.{c.__qualname__}": c for c in layouts if isinstance(c, type)}
    classes = [by_name[name] for name in x.classes if name in by_name]
    classes = [cls for cls in classes if x.ndim > 1 or x.ndim == len(layouts[cls].axes) == 1]
    return [*(key for whole in names for key in strings if ends_with(whole, key)), *classes]


class Ignored:
    """Whether `ignore` names a tensor or a leaf. It keeps the keys that have named nothing yet."""

    def __init__(self, ignore: Ignore) -> None:
        self.test = ignore if callable(ignore) else lambda _: False
        keys: Any = [ignore] if isinstance(ignore, str) else ignore
        self.keys = () if ignore is None or callable(ignore) else keys
        if not isinstance(self.keys, Collection) or not all(isinstance(x, str) for x in self.keys):
            raise TypeError(f"ignore must be some names or a function of a name, got {ignore!r}")
        self.unused = list(self.keys)

    def __call__(self, name: str, stem: str = "") -> bool:
        forms = f".{stem}. " + " ".join(f".{form}." for form, _ in _starred(name))
        found = [key for key in self.keys if key and f".{key}." in forms]
        self.unused = [key for key in self.unused if key not in found]
        return bool(found or self.test(name))
