"""Finding, anywhere in an Optax state, what is held for each parameter."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from _optax_ext_common import some
from optax_ext._core import PyTree, by_path, dotted, unbox
from optax_ext._layout import InLayoutState
from optax_ext._mapping import bare
from optax_ext._packing import unpacked
from optax_ext._runs import parts
from optax_ext._stochastic_rounding import StochasticRoundingState
from optax_ext.torch_optim import PlateauState

from .._arrays import LayerOf, array_problem
from .._links import Link
from .._optax_fields import read_fields
from .._plan import OptimizerPlan
from .._problems import Problems

_WRAPPERS = (parts.ScheduledState, InLayoutState, PlateauState, StochasticRoundingState)


class FoundState(NamedTuple):
    """One state of the optimizer's twin, with what the wrappers around it tell."""

    state: Any
    fields: dict[str, dict[str, Any]]  # The leaves of each tree in it.
    position: Any  # Of its schedule.
    view_names: dict[str, str] | None  # Under `in_layout`, each leaf's path by its bare name.
    path: tuple  # Where it lies in the whole state.
    stacked: set[str]  # The leaves whose layers it holds as one. `fields` has them apart.
    plateau: PlateauState | None  # The one that it lies in, which holds its rate.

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
    unreadable = {path: why for path, x in by_path(tree).items() if (why := array_problem(x))}
    for why in dict.fromkeys(unreadable.values()):
        paths = [path for path in unreadable if unreadable[path] == why]
        problems.append(f"{some(paths)} in opt_state {why}")
    classes = adapter.state_classes()
    foreign = [cls for other in plan.others for cls in other.adapter.state_classes()]
    stops = (*classes, *foreign, *_WRAPPERS)

    def search(tree: PyTree, root: tuple, outer: Mapping[type, Any]) -> Iterator[FoundState]:
        """`outer` has the wrappers' states around the tree, by class."""
        for path, node in jax.tree.leaves_with_path(tree, is_leaf=lambda x: type(x) in stops):
            if type(node) in _WRAPPERS:
                inner = (*root, *path, jax.tree_util.GetAttrKey("inner_state"))
                yield from search(node.inner_state, inner, {**outer, type(node): node})
            elif type(node) in classes:
                yield _found(node, root + path, outer, plan)
            elif type(node) not in foreign and np.ndim(node):  # Scalars are wrappers' counts.
                others.append(dotted(root + path))

    own, theirs = plan.trained_links(), plan.trained_by_others()
    states = search(tree if unreadable else unpacked(tree), (), {})
    found = [x for x in states if any(map(x.link, own)) or not any(map(x.link, theirs))]
    if not found:
        problems.append(
            f"opt_state does not hold the state of {adapter.factory.__name__} from optax_ext, "
            "which is this optimizer's twin. Train with that, as to_optax's run.tx does"
        )
    elif others:
        problems.append(
            f"PyTorch's optimizer has no place for {some(others)} in opt_state; to drop that, "
            "pass only the optimizer's own state"
        )
    return [] if unreadable else found


def _found(state: Any, path: tuple, outer: Mapping[type, Any], plan: OptimizerPlan) -> FoundState:
    fields = {k: by_path(x) for k, x in read_fields(state, plan.adapter.fields.values()).items()}
    names = [name for leaves in fields.values() for name in leaves]
    view = {bare(name): name for name in names} if InLayoutState in outer else None
    if view is None:  # A view may have moved the axis of the layers.
        fields = {key: plan.stacks.layers(x, LayerOf) for key, x in fields.items()}
    position = getattr(outer.get(parts.ScheduledState), "position", state.count)
    stacked = plan.stacks.keys() & names
    return FoundState(state, fields, position, view, path, stacked, outer.get(PlateauState))
