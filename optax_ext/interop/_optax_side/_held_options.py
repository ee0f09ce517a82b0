"""The few options that an Optax state does hold, checked against those given for PyTorch."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_ext._leaves import PyTree, unbox
from optax_ext._runs._parts import ScheduledState

from .._arrays import plain
from .._optimizers import Group
from .._plan import OptimizerPlan
from .._problems import Problems
from ._state_search import FoundState

_COUNTS_FOR_A_SCHEDULE = (ScheduledState, optax.ScaleByScheduleState)


def held_steps_per_epoch(opt_state: PyTree, given: int | None, problems: Problems) -> int | None:
    """The argument, or else the one with which `to_optax` made this state."""
    nodes = jax.tree.leaves(opt_state, lambda x: hasattr(type(x), "steps_per_epoch"))
    held = next((x.steps_per_epoch for x in nodes if hasattr(x, "steps_per_epoch")), given)
    if given not in (None, held):
        problems.append(f"opt_state was made with steps_per_epoch={held}, got {given}")
    return held if given is None else given


def shows_a_schedule(opt_state: PyTree) -> bool:
    """Whether the state proves that its run follows a schedule. Many that do show nothing."""

    def is_proof(node: Any) -> bool:
        is_injected = "learning_rate" in getattr(node, "hyperparams_states", ())
        has_epochs = hasattr(type(node), "steps_per_epoch")
        return is_injected or has_epochs or isinstance(node, _COUNTS_FOR_A_SCHEDULE)

    return any(map(is_proof, jax.tree.leaves(opt_state, is_proof)))


def check_held_options(
    plan: OptimizerPlan,
    opt_state: PyTree,
    owners: Sequence[tuple[Group, FoundState]],
    recent_groups: Sequence[Sequence[Group]],
    problems: Problems,
) -> None:
    """Compare Sophia's b2, and all that `optax.inject_hyperparams` keeps in `opt_state`.

    `owners` has each parameter's group and state. A scheduled option is kept as it was at the last
    step, so `recent_groups` has the groups as they were then, and as they are for the next.
    """
    indices = {id(group): index for index, group in enumerate(plan.optimizer.param_groups)}
    states = {(indices[id(group)], found.path): found for group, found in owners}
    adapter = plan.adapter

    def matches(index: int, name: str, value: np.ndarray) -> bool:
        close = max(4 * float(jnp.finfo(jnp.result_type(value, 1.0)).eps), 1e-5)
        for group in (groups[index] for groups in recent_groups):
            options = adapter.options(group) | {"learning_rate": plain(group["lr"])}
            own, floor = options.get(name, value), 1e-7 * plain(group.get("initial_lr", 0))
            if name in options and own is None and name != "momentum":  # The class's default.
                return True
            if math.isclose(
                own or 0, value, rel_tol=close, abs_tol=floor * (name == "learning_rate")
            ):
                return True
        return False

    def compare(name: str, value: Any, groups: Sequence[int], every: bool) -> None:
        if np.ndim(value) or (name == "learning_rate" and adapter.has_own_schedule()):
            return
        wrong = [index for index in groups if not matches(index, name, np.asarray(value))]
        # A mask may exempt some groups from the decay.
        if wrong and (len(wrong) == len(groups) or (every and name != "weight_decay")):
            group = recent_groups[-1][wrong[0]]
            own = adapter.options(group).get(name, plain(group["lr"]))
            problems.append(f"opt_state holds {name}={value:.6g}, but group {wrong[0]} has {own}")

    for (index, _), found in states.items():
        for name, value in adapter.held_options(found.state).items():
            compare(name, value, [index], True)
    for path, node in _injections(unbox(opt_state), ()):
        inside = sorted({index for index, own in states if own[: len(path)] == path})
        for name, value in node.hyperparams.items() if inside or not plan.elsewhere else ():
            compare(name, value, inside or sorted({index for index, _ in states}), bool(inside))


def _injections(tree: PyTree, root: tuple) -> Iterator[tuple[tuple, Any]]:
    for path, node in jax.tree.leaves_with_path(tree, lambda x: hasattr(x, "hyperparams")):
        if hasattr(node, "hyperparams"):
            inner = (*root, *path, jax.tree_util.GetAttrKey("inner_state"))
            yield inner, node
            yield from _injections(node.inner_state, inner)
