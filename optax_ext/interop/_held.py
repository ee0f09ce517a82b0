"""Finding, anywhere in an Optax state, what is held for each parameter."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from optax_ext._layout import InLayoutState
from optax_ext._leaves import PyTree, unbox
from optax_ext.interop._arrays import array_fault
from optax_ext.interop._kind import Kind
from optax_ext.interop._links import Link
from optax_ext.interop._problems import Problems, some
from optax_ext.interop._trees import by_path, dotted
from optax_ext.interop._wrappers import ScheduledState


class Holder(NamedTuple):
    """One optimizer's own state."""

    state: Any
    fields: dict[str, dict[str, Any]]  # The leaves of each tree in it.
    position: Any  # Of its schedule.
    in_layout: bool

    def link(self, link: Link) -> Link | None:
        """The link to its leaves for a parameter, if it has them."""
        options = [link]
        if self.in_layout:
            paths = [link.name, *link.leaves] if len(link.leaves) == 1 else [link.name]
            options = [link.in_torch_layout(path) for path in paths]
        trees = self.fields.values()
        return next((x for x in options if any(x.leaves.keys() <= t.keys() for t in trees)), None)


def holders(opt_state: PyTree, kind: Kind, problems: Problems) -> Sequence[Holder]:
    """Empty if the state cannot be read."""
    tree, others = unbox(opt_state), list[str]()
    faults = {path: fault for path, x in by_path(tree).items() if (fault := array_fault(x))}
    for fault in dict.fromkeys(faults.values()):
        problems.append(f"{some([p for p in faults if faults[p] == fault])} in opt_state {fault}")
    found = list(_search(tree, (), kind, None, False, others))
    if not found:
        problems.append(
            f"opt_state does not hold the state of {kind.factory.__name__}, which is this "
            "optimizer's equivalent"
        )
    elif others:
        problems.append(
            f"PyTorch's optimizer has no place for {some(others)} in opt_state; to drop that, "
            "pass only the optimizer's own state"
        )
    return [] if faults else found


def _search(
    tree: PyTree, root: tuple, kind: Kind, position: Any, in_layout: bool, others: list[str]
) -> Iterator[Holder]:
    stops = (*kind.states, ScheduledState, InLayoutState)
    for path, node in jax.tree.leaves_with_path(tree, is_leaf=lambda x: type(x) in stops):
        path = (*root, *path)
        if isinstance(node, ScheduledState):
            yield from _search(node.inner_state, path, kind, node.position, in_layout, others)
        elif isinstance(node, InLayoutState):
            yield from _search(node.inner_state, path, kind, position, True, others)
        elif type(node) in kind.states:
            fields = {name: by_path(getattr(node, name, None)) for name in kind.fields.values()}
            yield Holder(node, fields, node.count if position is None else position, in_layout)
        elif np.ndim(node):  # Scalars are the counts and hyperparameters of wrappers.
            others.append(dotted(path))
