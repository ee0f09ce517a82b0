"""Finding, anywhere in an Optax state, what is held for each parameter."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from _optax_ext_common import some
from optax_ext._core import PyTree, by_path, dotted, unbox
from optax_ext._layout import InLayoutState
from optax_ext._mapping import bare
from optax_ext._packing import unpacked
from optax_ext._runs._parts import ScheduledState
from optax_ext._stochastic_rounding import StochasticRoundingState
from optax_ext.torch_optim import PlateauState

from .._arrays import LayerOf, array_fault
from .._links import Link
from .._optax_fields import read_fields
from .._plan import OptimizerPlan
from .._problems import Problems


class FoundState(NamedTuple):
    """The state of one transformation that is the optimizer's equivalent, without its wrappers."""

    state: Any
    fields: dict[str, dict[str, Any]]  # The leaves of each tree in it.
    position: Any  # Of its schedule.
    view_names: dict[str, str] | None  # Under `in_layout`, each leaf's path by its bare name.
    path: tuple  # Where it lies in the whole state.
    stacked: set[str]  # The leaves whose layers it holds as one. `fields` has them apart.
    plateau: PlateauState | None = None  # The one that it lies in, which holds its rate.

    def link(self, link: Link) -> Link | None:
        """The link to its leaves for a parameter, if it has them."""
        options = [link]
        if self.view_names is not None:
            name = self.view_names.get(bare(link.name), link.name)
            paths = [name, *link.leaves] if len(link.leaves) == 1 else [name]
            options = [link.as_is(path) for path in paths]
        trees = self.fields.values()
        return next((x for x in options if any(x.leaves.keys() <= t.keys() for t in trees)), None)


def find_states(opt_state: PyTree, plan: OptimizerPlan, problems: Problems) -> Sequence[FoundState]:
    """Empty if the state cannot be read."""
    tree, adapter, others = unbox(opt_state), plan.adapter, list[str]()
    faults = {path: fault for path, x in by_path(tree).items() if (fault := array_fault(x))}
    for fault in dict.fromkeys(faults.values()):
        problems.append(f"{some([p for p in faults if faults[p] == fault])} in opt_state {fault}")
    classes = adapter.state_classes()
    foreign = [cls for other in plan.other_adapters for cls in other.state_classes()]
    stops = (
        *classes,
        *foreign,
        ScheduledState,
        InLayoutState,
        PlateauState,
        StochasticRoundingState,
    )

    def search(tree: PyTree, root: tuple, position: Any, in_layout: bool) -> Iterator[FoundState]:
        for path, node in jax.tree.leaves_with_path(tree, is_leaf=lambda x: type(x) in stops):
            path, inner = root + path, (*root, *path, jax.tree_util.GetAttrKey("inner_state"))
            if isinstance(node, ScheduledState):
                yield from search(node.inner_state, inner, node.position, in_layout)
            elif isinstance(node, InLayoutState):
                yield from search(node.inner_state, inner, position, True)
            elif isinstance(node, PlateauState):
                inside = search(node.inner_state, inner, position, in_layout)
                yield from (each._replace(plateau=node) for each in inside)
            elif isinstance(node, StochasticRoundingState):
                yield from search(node.inner_state, inner, position, in_layout)
            elif type(node) in classes:
                trees = read_fields(node, adapter.fields.values())
                fields = {key: by_path(tree) for key, tree in trees.items()}
                at = node.count if position is None else position
                names = {bare(name): name for leaves in fields.values() for name in leaves}
                stacked = {
                    name for leaves in fields.values() for name in leaves
                } & plan.stacks.keys()
                if not in_layout:  # A view may have moved the axis of the layers.
                    fields = {key: plan.stacks.layers(x, LayerOf) for key, x in fields.items()}
                yield FoundState(node, fields, at, names if in_layout else None, path, stacked)
            elif type(node) not in foreign and np.ndim(node):  # Scalars are wrappers' counts.
                others.append(dotted(path))

    def is_own(state: FoundState) -> bool:
        return any(map(state.link, plan.trained_links())) or not any(
            map(state.link, plan.elsewhere)
        )

    found = list(filter(is_own, search(tree if faults else unpacked(tree), (), None, False)))
    if not found:
        problems.append(
            f"opt_state does not hold the state of {adapter.factory.__name__} from optax_ext, "
            "which is this optimizer's equivalent. Train with that, as to_optax's run.tx does"
        )
    elif others:
        problems.append(
            f"PyTorch's optimizer has no place for {some(others)} in opt_state; to drop that, "
            "pass only the optimizer's own state"
        )
    return [] if faults else found
