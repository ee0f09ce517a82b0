"""The user's `rename`, `layouts` and `ignore`, and the spellings that count as one path."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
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


def renamed(name: str, rename: Rename) -> tuple[str, ...]:
    """What a name becomes. Several names mean that the tensor is split."""
    if callable(rename):
        return _strings(rename(name))
    if rename is not None and not isinstance(rename, Mapping):
        raise TypeError(f"rename must be a mapping or a function of a name, got {rename!r}")
    table, rest, results = rename or {}, name.split("."), [""]
    while rest:
        runs = (".".join(rest[:length]) for length in range(len(rest), 0, -1))
        key = next((run for run in runs if run in table), rest[0])
        results = [f"{done}.{new}" for done in results for new in _strings(table.get(key, key))]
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


def ignored_names(ignore: Ignore, tensors: list[TensorSpec], problems: list[str]) -> set[str]:
    if callable(ignore):
        return {x.name for x in tensors if ignore(x.name)}
    keys: Any = () if ignore is None else [ignore] if isinstance(ignore, str) else ignore
    if not isinstance(keys, Collection) or not all(isinstance(key, str) for key in keys):
        raise TypeError(f"ignore must be some names or a function of a name, got {ignore!r}")
    ignored: set[str] = set()
    for key in keys:
        found = {x.name for x in tensors if f".{key}." in f".{x.name}. .{x.stem}."}
        if not found:
            problems.append(f"ignore has {key!r}, which names no tensor or module of the model")
        ignored |= found
    return ignored
