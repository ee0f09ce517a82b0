"""Finding, anywhere in an Optax state, what is held for each parameter."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from optax_ext._layout import InLayoutState
from optax_ext._leaves import PyTree, unbox

from .._arrays import array_fault
from .._mapping import Link
from .._optimizers import Adapter
from .._paths import by_path, dotted
from .._problems import Problems, some
from .._wrappers import ScheduledState


class FoundState(NamedTuple):
    """The state of one transformation that is the optimizer's equivalent, without its wrappers."""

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


def find_states(opt_state: PyTree, adapter: Adapter, problems: Problems) -> Sequence[FoundState]:
    """Empty if the state cannot be read."""
    tree, others = unbox(opt_state), list[str]()
    faults = {path: fault for path, x in by_path(tree).items() if (fault := array_fault(x))}
    for fault in dict.fromkeys(faults.values()):
        problems.append(f"{some([p for p in faults if faults[p] == fault])} in opt_state {fault}")
    classes = adapter.state_classes()

    def search(tree: PyTree, root: tuple, position: Any, in_layout: bool) -> Iterator[FoundState]:
        stops = (*classes, ScheduledState, InLayoutState)
        for path, node in jax.tree.leaves_with_path(tree, is_leaf=lambda x: type(x) in stops):
            if isinstance(node, ScheduledState):
                yield from search(node.inner_state, root + path, node.position, in_layout)
            elif isinstance(node, InLayoutState):
                yield from search(node.inner_state, root + path, position, True)
            elif type(node) in classes:
                fields = {key: by_path(getattr(node, key, None)) for key in adapter.fields.values()}
                at = node.count if position is None else position
                yield FoundState(node, fields, at, in_layout)
            elif np.ndim(node):  # Scalars are the counts and hyperparameters of wrappers.
                others.append(dotted(root + path))

    found = list(search(tree, (), None, False))
    if not found:
        problems.append(
            f"opt_state does not hold the state of {adapter.factory.__name__}, which is this "
            "optimizer's equivalent"
        )
    elif others:
        problems.append(
            f"PyTorch's optimizer has no place for {some(others)} in opt_state; to drop that, "
            "pass only the optimizer's own state"
        )
    return [] if faults else found
