"""The description of the Optax transformation for a whole run. It holds on to no tensor."""

from collections.abc import Iterable, Sequence
from typing import Any

from _optax_ext_common import some
from optax_ext._mapping import Stacks
from optax_ext._runs import FROZEN, Call, optimizer_label, parts
from optax_ext._sam import sam
from optax_ext._torchao import rounding_weights_at_random

from .._links import Link
from .._optimizers import Adapter
from .._problems import Problems
from .._schedulers import Timing
from ._merging import MergedGroup, MergedOptimizer


def whole_stacks(
    optimizers: Sequence[MergedOptimizer], stacks: Stacks, problems: Problems
) -> Stacks:
    """The stacked leaves whose layers are all trained alike. The others are taken apart."""
    roles, alone = dict[str, Any](), set[str]()
    for number, (plan, groups, _) in enumerate(optimizers):
        roles |= dict.fromkeys(_paths(plan.trained_links()), (number, FROZEN))
        for merged in groups:
            if merged.in_layout or plan.adapter.is_per_tensor(merged.options):
                alone.update(_paths(merged.links, stacks))
            for link in merged.links:
                role = number, merged.label, merged.decays.get(link.name), link in merged.unused
                roles |= dict.fromkeys(link.leaves, role)
    apart = [x for x in stacks if x in alone or len(set(map(roles.get, stacks.paths(x)))) > 1]
    adapters = (each.plan.adapter for each in optimizers)
    for adapter in (x for x in adapters if apart and x.needs_whole_leaves):
        problems.append(
            f"the layers of {some(apart)} would need states of their own, which "
            f"{type(adapter.optimizer).__name__} cannot have; train all the layers of a stacked "
            "leaf alike"
        )
    return Stacks({path: stacks[path] for path in sorted(stacks.keys() - set(apart))})


def describe(
    optimizers: Sequence[MergedOptimizer],
    links: Sequence[Link],
    stacks: Stacks,
    whole: Stacks,
    clipping: tuple[float, bool],
    problems: Problems,
) -> Call:
    """`links` are all the parameters, and `whole` is from `whole_stacks`. See `Loop.clipping`."""
    if sole := sole_optimizer(optimizers):
        tx = _for_optimizer(sole, links, whole, problems)
    else:
        labels, transforms = dict.fromkeys(_paths(links, whole), FROZEN), {}
        for number, each in enumerate(optimizers):
            if own := each.plan.trained_links():
                labels |= dict.fromkeys(_paths(own, whole), label := optimizer_label(number))
                transforms[label] = _for_optimizer(each, own, whole, problems)
        tx = Call(parts.partitioned, (transforms, labels))
    limit, by_value = clipping
    if limit:
        trained = (link for each in optimizers for link in each.plan.trained_links())
        kind = {"by_value": True} if by_value else {}
        tx = Call(parts.after_clipping, (tx, limit, _paths(trained, whole)), kind)
    used = set(_paths(links, stacks))
    if apart := {path: x.axis for path, x in stacks.items() if path in used and path not in whole}:
        tx = Call(parts.with_layers_apart, (tx, apart))

    moving = (link for each in optimizers for merged in each.groups for link in merged.links)
    if frozen := sorted(used - set(_paths(moving, stacks))):
        tx = Call(parts.not_chained, (tx, frozen))
    return tx


def sole_optimizer(optimizers: Sequence[MergedOptimizer]) -> MergedOptimizer | None:
    """The optimizer that takes the whole tree, or None if the tree is partitioned among them."""
    sole = max(optimizers, key=lambda each: len(each.plan.trained_links()))
    trains_all_or_none = len(sole.plan.trained_links()) in (0, len(sole.plan.links))
    return sole if len(optimizers) == 1 or trains_all_or_none else None


def _paths(links: Iterable[Link], whole: Stacks | None = None) -> list[str]:
    """The paths of their leaves. The layers of a leaf in `whole` give that leaf's path, once."""
    paths = (path for link in links for path in link.leaves)
    return list(dict.fromkeys(map(whole.whole, paths) if whole else paths))


def _for_optimizer(
    optimizer: MergedOptimizer, links: Sequence[Link], whole: Stacks, problems: Problems
) -> Call:
    plan, groups, timing = optimizer
    shares_norm = len(groups) > 1 and any(g.options.get("max_grad_norm", 0) > 0 for g in groups)
    labels, transforms = dict.fromkeys(_paths(links, whole), FROZEN), {}
    for merged in groups:
        labels |= dict.fromkeys(_paths(merged.links, whole), merged.label)
        transforms[merged.label] = _for_group(plan.adapter, merged, timing, whole, shares_norm)
        try:
            transforms[merged.label].build()
        except (TypeError, ValueError) as error:
            problems.append(f"{merged.label}: {error}")
    tx, trained = Call(parts.partitioned, (transforms, labels)), _paths(plan.trained_links(), whole)
    if shares_norm:
        tx = Call(parts.sharing_norm, (tx, trained))
    if plan.sam is not None:
        flags = dict.fromkeys(labels, False) | dict.fromkeys(trained, True)
        tx = Call(sam, (tx,), plan.sam | {"mask": _mask(flags)})
    return Call(rounding_weights_at_random, (tx,)) if plan.adapter.rounds_at_random() else tx


def _for_group(
    adapter: Adapter, merged: MergedGroup, timing: Timing, whole: Stacks, shares_norm: bool
) -> Call:
    options, rate = dict(merged.options), merged.schedules.rate
    options |= adapter.leaf_options(merged.state_links(), merged.options, whole)
    decays: dict[str, float] = {}
    for link in merged.state_links():
        decays |= dict.fromkeys(_paths([link], whole), merged.decays.get(link.name, 0.0))
    if merged.has_uneven_decay:
        options["weight_decay"] = Call(parts.decay_of_each_leaf, (decays,))
    elif merged.decays:
        options["weight_decay_mask"] = _mask({path: bool(x) for path, x in decays.items()})
    limit = options["max_grad_norm"] if shares_norm else 0
    if shares_norm:
        options["max_grad_norm"] = -1.0

    def by_epoch(schedule: Any) -> Call:
        return Call(parts.every, (timing.period, schedule))

    factory = parts.scheduled_xadam if "schedule" in options else adapter.factory_for(options)
    cycled = [key for key, value in options.items() if value and value is merged.schedules.momentum]
    if not adapter.reads_rate(options):
        tx = Call(factory, (None,), options)
    elif merged.schedules.plateau:
        tx = Call(parts.on_plateau, (factory, rate, options, merged.schedules.plateau))
    elif timing.position is None:
        tx = Call(factory, (rate,), options)
    elif cycled or merged.waits or timing.position != merged.count:
        momenta = {key: by_epoch(options.pop(key)) for key in cycled}
        tx = Call(parts.on_own_clock, (factory, by_epoch(rate), options, momenta))
    else:
        tx = Call(factory, (by_epoch(rate),), options)
    if limit > 0:
        tx = Call(parts.clipped, (tx, limit))
    if merged.in_layout:
        tx = Call(parts.in_torch_layout, (tx, [link.without_values() for link in merged.links]))
    if merged.unused:
        tensors = dict.fromkeys(tuple(_paths([link], whole)) for link in merged.unused)
        tx = Call(parts.skipping_unused, (tx, [*tensors], merged.waits))
    return tx


def _mask(flags: dict[str, bool]) -> Call | None:
    return None if all(flags.values()) else Call(parts.for_each_leaf, (flags,))
