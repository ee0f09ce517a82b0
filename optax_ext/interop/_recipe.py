"""The Optax transformation for the parts of a run. It holds on to no tensor."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import optax

from optax_ext._layout import in_layout
from optax_ext._leaves import PyTree
from optax_ext._sam import sam
from optax_ext.interop._call import built
from optax_ext.interop._kind import Kind
from optax_ext.interop._links import Link
from optax_ext.interop._optimizers import Source
from optax_ext.interop._parts import Part
from optax_ext.interop._problems import Problems
from optax_ext.interop._timing import Timing, evaluate
from optax_ext.interop._trees import by_path, tree_of
from optax_ext.interop._wrappers import Transformation, clipped, scheduled, sharing_norm

FROZEN = "frozen"


def transformation(
    source: Source, links: Sequence[Link], parts: Sequence[Part], timing: Timing, problems: Problems
) -> Transformation:
    shares_norm = len(parts) > 1 and any(p.options.get("max_grad_norm", 0) > 0 for p in parts)
    labels = {path: FROZEN for link in links for path in link.leaves}
    transforms = {}
    for part in parts:
        labels |= {path: part.label for link in part.links for path in link.leaves}
        try:
            transforms[part.label] = _part(source.kind, part, timing, shares_norm)
        except (TypeError, ValueError) as error:
            problems.append(f"{part.label}: {error}")
    if FROZEN in labels.values():
        transforms[FROZEN] = optax.with_extra_args_support(optax.set_to_zero())
    if len(transforms) == 1:
        (tx,) = transforms.values()
    else:
        tx = optax.partition(transforms, functools.partial(tree_of, labels))

    trained = {path for members in source.members for link in members for path in link.leaves}
    if shares_norm:
        tx = sharing_norm(tx, trained)
    if source.sam is not None:
        tx = sam(tx, **source.sam, mask=_mask({path: path in trained for path in labels}))
    return tx


def _part(kind: Kind, part: Part, timing: Timing, shares_norm: bool) -> Transformation:
    options, rate, period = dict(part.options), built(part.curves.rate), timing.period
    if part.decayed:
        options["weight_decay_mask"] = _mask(
            {path: link.name in part.decayed for link in part.seen_links() for path in link.leaves}
        )
    limit = options["max_grad_norm"] if shares_norm else 0
    if shares_norm:
        options["max_grad_norm"] = -1.0
    cycled = {key: built(v) for key, v in options.items() if v and v is part.curves.momentum}

    def at(position: Any) -> Transformation:
        now = {key: evaluate(schedule, position, period) for key, schedule in cycled.items()}
        return kind.build(lambda _: evaluate(rate, position, period), options | now)

    if timing.position is None:
        tx = kind.build(rate, options)
    elif cycled or timing.position != part.count:
        at(0)  # Checks the options.
        tx = scheduled(at)
    else:
        tx = kind.build(lambda count: evaluate(rate, count, period), options)
    if limit > 0:
        tx = clipped(tx, limit)
    if part.in_layout:
        tx = in_layout(tx, functools.partial(_view, [link.without_values() for link in part.links]))
    return tx


def _mask(flags: dict[str, bool]) -> Any:
    return None if all(flags.values()) else functools.partial(tree_of, flags)


def _view(links: Sequence[Link], tree: PyTree) -> dict[str, Any]:
    leaves = by_path(tree)
    return {link.name: link.join([leaves[path] for path in link.leaves], jnp) for link in links}
