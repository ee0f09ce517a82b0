"""Merging PyTorch's groups into as few Optax transformations as take the same steps."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from _optax_ext_common import some
from optax_ext._runs import group_label

from .._arrays import plain
from .._links import Link
from .._optimizers import Group, Options
from .._plan import OptimizerPlan
from .._problems import Problems
from .._schedulers import GroupSchedule, Timing


@dataclass
class MergedGroup:
    """One transformation. Groups that differ only in whether they decay can share it."""

    label: str  # Its key under `optax.partition`.
    group: Group  # The first of its groups.
    options: Options
    schedules: GroupSchedule
    count: int
    traits: dict[str, Any]  # Its options, rate and count: what a parameter must share to join.
    links: list[Link] = field(default_factory=list)
    decays: dict[str, float] = field(default_factory=dict)  # By name, for those that decay.
    in_layout: bool = False
    unused: list[Link] = field(default_factory=list)  # Skipped while their gradient is zero.
    waits: bool = False  # None of its parameters has had a gradient, so its count stays at 0.

    @property
    def has_uneven_decay(self) -> bool:
        """Whether the parameters that decay do so at different rates."""
        return len(set(self.decays.values())) > 1

    def state_links(self) -> list[Link]:
        """The links to the leaves that the optimizer sees."""
        return [link.as_is() if self.in_layout else link for link in self.links]

    def admits(self, traits: dict[str, Any], decay: float | None) -> bool:
        return traits == self.traits and (not decay or self.options["weight_decay"] in (0, decay))


class MergedOptimizer(NamedTuple):
    plan: OptimizerPlan
    groups: list[MergedGroup]
    timing: Timing


def merge_groups(plan: OptimizerPlan, timing: Timing, problems: Problems) -> MergedOptimizer:
    adapter, most = plan.adapter, max(timing.position or 0, plan.step_count())
    dtypes = {link.tensor.dtype for links in plan.members for link in links}
    is_widened = adapter.one_estimate and len(dtypes) > 1  # One state must serve all dtypes.
    result: list[MergedGroup] = []
    unused, has_begun = plan.unused(), plan.step_count() > 0
    for index, group, links in plan.moving_groups():
        schedules, options = timing.schedules[index], adapter.options(group)
        if schedules.momentum:
            options["b1" if "b1" in options else "momentum"] = schedules.momentum
        decay, by_steps = options.pop("weight_decay"), defaultdict(list)
        # Where the count enters the formula, parameters that have not stepped yet need their own.
        can_wait = has_begun and adapter.count_matters(options) and not adapter.norm_per_group
        unstepped = [x for x in links if x.name in unused and not adapter.steps(x.tensor)]
        waiting = unstepped if can_wait else []
        others = [link for link in links if link not in waiting]
        for link in others:
            by_steps[adapter.steps(link.tensor)].append(link.name)
        if len(by_steps) > 1 and adapter.count_matters(options):
            found = "; ".join(f"{some(names)} at {n}" for n, names in sorted(by_steps.items()))
            problems.append(
                f"the parameters of group {index} are at different step counts ({found}), and "
                "Optax keeps one. Give them groups of their own, or freeze those that get no "
                "gradient with requires_grad_(False), or leave them out with ignore="
            )
        # Plain SGD has no state, so only its label can tell `to_torch` whose rate a plateau cut.
        needs_label = schedules.plateau and not adapter.slots(links[0], group)
        common = options | {
            "lr": schedules.rate,
            "history": adapter.history(group),
            "min_lr": schedules.plateau and schedules.plateau["min_lr"],
            "group": index if needs_label or adapter.norm_per_group else None,
        }
        for link in (*others, *waiting):
            waits = link in waiting
            steps = 0 if waits else max(by_steps)
            count = most if adapter.count_is_position else steps
            narrow = {"state_dtype": None if is_widened else adapter.state_dtype(link)}
            traits = common | narrow | {"step": steps if adapter.count_matters(options) else count}
            shared = None if adapter.one_estimate else decay  # Prodigy takes a decay per leaf.
            merged = next((each for each in result if each.admits(traits, shared)), None)
            if merged is None:
                label, taken = group_label(index), {each.label for each in result}
                if waits and label in taken:
                    label += "_unused"
                if label in taken:
                    label += f"_{narrow['state_dtype'] or plain(link.tensor.dtype)}"
                own = options | {"weight_decay": 0.0} | narrow
                merged = MergedGroup(label, group, own, schedules, count, traits, waits=waits)
                result.append(merged)
            # Without a decay or a state, a gradient of zero changes nothing anyway.
            if link.name in unused and (waits or decay or adapter.entries(link.tensor)):
                merged.unused.append(link)
            merged.waits &= waits
            merged.links.append(link)
            merged.in_layout |= adapter.needs_layout(link, options)
            if decay:
                merged.options["weight_decay"] = decay
                merged.decays[link.name] = decay
    if adapter.one_estimate and len(result) > 1:
        keys = [k for k, v in result[0].traits.items() if any(x.traits[k] != v for x in result)]
        problems.append(
            f"{adapter.factory.__name__} has one estimate for all groups, so they may differ only "
            f"in weight decay or in having lr=0, but they differ in {', '.join(keys)}"
        )
    return MergedOptimizer(plan, result, timing)
