"""Dividing the parameters into as few Optax transformations as take PyTorch's steps."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from optax_ext.interop._kind import Group, Kind, Options, entries_of, plain
from optax_ext.interop._links import Link
from optax_ext.interop._optimizers import Source
from optax_ext.interop._problems import Problems, some
from optax_ext.interop._schedulers import Curves
from optax_ext.interop._timing import Timing


@dataclass
class Part:
    """One transformation. Groups that differ only in whether they decay can share it."""

    label: str
    group: Group  # The first of its groups.
    options: Options
    curves: Curves
    count: int
    links: list[Link] = field(default_factory=list)
    decayed: set[str] = field(default_factory=set)
    in_layout: bool = False

    def seen_links(self) -> list[Link]:
        """The links to the leaves that the optimizer sees."""
        return [link.in_torch_layout() if self.in_layout else link for link in self.links]


def step_count(source: Source) -> int:
    """The most steps that any parameter is known to have taken."""
    return max((max(_steps(source, index)) for index in source.moving()), default=0)


def divide(source: Source, timing: Timing, problems: Problems) -> list[Part]:
    kind, optimizer = source.kind, source.optimizer
    parts: list[Part] = []
    keys: list[dict[str, Any]] = []
    for index in source.moving():
        group, curves = optimizer.param_groups[index], timing.curves[index]
        options = kind.options(optimizer, group)
        if curves.momentum:
            options["b1" if "b1" in options else "momentum"] = curves.momentum
        decay, steps = options.pop("weight_decay"), _steps(source, index)
        if len(steps) > 1 and kind.count_matters(options):
            problems.append(_uneven(index, steps))
        count = max(timing.position or 0, step_count(source)) if kind.free_count else max(steps)
        common = options | {
            "lr": curves.rate,
            "step": max(steps) if kind.count_matters(options) else count,
            "group": index if kind.apart else None,
        }
        for link in source.members[index]:
            dtype = _state_dtype(source, link)
            key = common | {"state_dtype": dtype}
            part = next(
                (
                    part
                    for part, other in zip(parts, keys, strict=True)
                    if other == key and (not decay or part.options["weight_decay"] in (0, decay))
                ),
                None,
            )
            if part is None:
                taken = any(part.label == f"group{index}" for part in parts)
                label = f"group{index}_{plain(link.tensor.dtype)}" if taken else f"group{index}"
                own = options | {"weight_decay": 0.0, "state_dtype": dtype}
                parts.append(part := Part(label, group, own, curves, count))
                keys.append(key)
            part.links.append(link)
            part.in_layout |= kind.needs_layout(link, options)
            if decay:
                part.options["weight_decay"] = decay
                part.decayed.add(link.name)
    if kind.together and len(parts) > 1:
        problems.append(_not_together(kind, parts, keys))
    return parts


def _steps(source: Source, index: int) -> dict[int, list[str]]:
    """The parameters of a group, by how many steps they have taken."""
    names = defaultdict(list)
    for link in source.members[index]:
        entries = entries_of(source.optimizer, link.tensor)
        names[source.kind.steps(source.optimizer, entries)].append(link.name)
    return names


def _state_dtype(source: Source, link: Link) -> str | None:
    """PyTorch's, where it is narrower than Optax's. One state for mixed dtypes is widened."""
    dtypes = {each.tensor.dtype for links in source.members for each in links}
    if source.kind.wide or (source.kind.together and len(dtypes) > 1):
        return None
    return plain(link.tensor.dtype) if link.tensor.element_size() == 2 else None


def _uneven(index: int, steps: dict[int, list[str]]) -> str:
    found = "; ".join(f"{some(names)} at {count}" for count, names in sorted(steps.items()))
    return (
        f"the parameters of group {index} are at different step counts ({found}), and Optax "
        "keeps one. Give them groups of their own, or freeze those that get no gradient with "
        "requires_grad_(False)"
    )


def _not_together(kind: Kind, parts: list[Part], keys: list[dict[str, Any]]) -> str:
    differing = [name for name in keys[0] if any(key[name] != keys[0][name] for key in keys)]
    if len({part.options["weight_decay"] for part in parts} - {0}) > 1:
        differing.append("weight_decay")
    return (
        f"{kind.factory.__name__} has one estimate for all groups, so they may differ only in "
        f"having no weight decay or lr=0, but they differ in {', '.join(differing)}"
    )
