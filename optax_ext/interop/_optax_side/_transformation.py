"""The Optax transformation for a planned optimizer. It holds on to no tensor."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import optax

from optax_ext._layout import in_layout
from optax_ext._leaves import PyTree
from optax_ext._sam import sam

from .._call import built
from .._mapping import Link
from .._optimizers import Adapter
from .._paths import by_path, from_paths
from .._plan import OptimizerPlan
from .._problems import Problems
from .._schedulers import Timing, evaluate
from .._wrappers import Transformation, clipped, scheduled, sharing_norm
from ._merging import MergedGroup

FROZEN = "frozen"


def transformation(
    plan: OptimizerPlan, groups: Sequence[MergedGroup], timing: Timing, problems: Problems
) -> Transformation:
    shares_norm = len(groups) > 1 and any(g.options.get("max_grad_norm", 0) > 0 for g in groups)
    labels = {path: FROZEN for link in plan.links for path in link.leaves}
    transforms = {}
    for merged in groups:
        labels |= {path: merged.label for link in merged.links for path in link.leaves}
        try:
            transforms[merged.label] = _for_group(plan.adapter, merged, timing, shares_norm)
        except (TypeError, ValueError) as error:
            problems.append(f"{merged.label}: {error}")
    if FROZEN in labels.values():
        transforms[FROZEN] = optax.with_extra_args_support(optax.set_to_zero())
    if len(transforms) == 1:
        (tx,) = transforms.values()
    else:
        tx = optax.partition(transforms, functools.partial(from_paths, labels))

    trained = {path for members in plan.members for link in members for path in link.leaves}
    if shares_norm:
        tx = sharing_norm(tx, trained)
    if plan.sam is not None:
        tx = sam(tx, **plan.sam, mask=_mask({path: path in trained for path in labels}))
    return tx


def _for_group(
    adapter: Adapter, merged: MergedGroup, timing: Timing, shares_norm: bool
) -> Transformation:
    options, rate, period = dict(merged.options), built(merged.curves.rate), timing.period
    if merged.decayed:
        flags = {path: x.name in merged.decayed for x in merged.seen_links() for path in x.leaves}
        options["weight_decay_mask"] = _mask(flags)
    limit = options["max_grad_norm"] if shares_norm else 0
    if shares_norm:
        options["max_grad_norm"] = -1.0
    cycled = {key: built(v) for key, v in options.items() if v and v is merged.curves.momentum}

    def at(position: Any) -> Transformation:
        now = {key: evaluate(schedule, position, period) for key, schedule in cycled.items()}
        return adapter.build(lambda _: evaluate(rate, position, period), options | now)

    if timing.position is None:
        tx = adapter.build(rate, options)
    elif cycled or timing.position != merged.count:
        at(0)  # Checks the options.
        tx = scheduled(at)
    else:
        tx = adapter.build(lambda count: evaluate(rate, count, period), options)
    if limit > 0:
        tx = clipped(tx, limit)
    if merged.in_layout:
        links = [link.without_values() for link in merged.links]
        tx = in_layout(tx, functools.partial(_view, links))
    return tx


def _mask(flags: dict[str, bool]) -> Any:
    return None if all(flags.values()) else functools.partial(from_paths, flags)


def _view(links: Sequence[Link], tree: PyTree) -> dict[str, Any]:
    leaves, shown = by_path(tree), {}
    for link in links:
        arrays = [leaves[path] for path in link.leaves]
        # The trial of `to_torch` runs this transformation on stand-ins.
        is_whole = [x.shape for x in arrays] == list(link.leaves.values())
        shown[link.name] = (link if is_whole else link.shrunk()).join(arrays, jnp)
    return shown
