"""The trial for each direction, and for a transformation that the user gives."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from _optax_ext_common import some
from optax_ext._core import PyTree, by_path, from_paths
from optax_ext._mapping import Stacks
from optax_ext._packing import unpacked

from .._arrays import DTYPES, quick_jit
from .._links import ModelMapping
from .._optax_side import copy_leaves, describe, fill_run_state, merge_groups
from .._plan import OptimizerPlan
from .._problems import Problems
from .._schedulers import SchedulerAdapter, Timing
from ._known import is_twin
from ._miniature import miniature, representatives
from ._stepping import STEPS, Stepper, write_state

_FULL_SIZE = 200_000  # A model with no more weights than this is not worth shrinking.
_LATER_TOLERANCE = 1e-3
_OTHER_TX = (
    "so tx and the optimizer differ in formula, options or rate. Were the scheduler and its "
    "steps_per_epoch passed? parity_tests.compare names the cause"
)
_NO_TWIN = "so PyTorch does not treat these options, dtypes or memory formats as its twin does"


def try_to_optax(plan: OptimizerPlan, timing: Timing, problems: Problems) -> None:
    """Move a miniature of the run as it stands."""
    if links := representatives(plan):
        with _trial(plan, problems):
            with_state = not plan.adapter.rotates  # Made-up values would be no basis.
            small = miniature(plan._replace(stacks=Stacks()), links, with_state=with_state)
            tx, params, state = _moved(small, timing)
            found = Stepper(small, tx).differences(params, state, timing.position or 0)
            _report(found, _NO_TWIN, problems)


def try_to_torch(
    mapping: ModelMapping,
    plans: Sequence[tuple[OptimizerPlan, int]],
    tx: Any,
    params: PyTree,
    opt_state: Any,
    problems: Problems,
) -> None:
    """Try each optimizer's twin, and then `tx` if it is another. Each plan is at its position."""
    for plan, _ in plans:
        _try_twin(plan, problems)
    with _trial(plans[0][0], Problems()):  # What fails here is left to the trial of `tx`.
        if problems or (is_twin(tx, mapping, plans) and _is_state_of(tx, params, opt_state)):
            return
    for plan, position in plans:
        if not problems:
            _try_transformation(plan, tx, params, opt_state, position, problems)


def _is_state_of(tx: Any, params: PyTree, opt_state: Any) -> bool:
    return by_path(jax.eval_shape(tx.init, params)).keys() == by_path(opt_state).keys()


def _try_twin(plan: OptimizerPlan, problems: Problems) -> None:
    """Write the state of the optimizer's twin into a miniature, at the plan's rate."""
    if links := representatives(plan):
        with _trial(plan, problems):
            small = miniature(plan, links, with_state=plan.adapter.begins_with_state)
            small = small._replace(scheduler=SchedulerAdapter(small.optimizer), stacks=Stacks())
            stepper = Stepper(small, tx=None)
            stepper.step_torch(stepper.draw(0))  # So that PyTorch has made its state.
            stepper.tx, params, state = _moved(small, small.scheduler.constant())
            write_state(small, state)
            _report(stepper.differences(params, state, 0), _NO_TWIN, problems)


def _try_transformation(
    plan: OptimizerPlan, tx: Any, params: PyTree, opt_state: Any, position: int, problems: Problems
) -> None:
    """Compare the user's transformation with the optimizer, from the run's own step.

    The plan's scheduler must stand at `position`. The trial needs every leaf, since masks may name
    them. All is in float64, where even a small difference in the weight decay shows.
    """
    with _trial(plan, problems), jax.enable_x64(True):
        size = sum(link.tensor.numel() for link in plan.links)
        small = miniature(plan, plan.links, shrink=size > _FULL_SIZE, dtype=torch.float64)
        params = from_paths(copy_leaves(small.links, None, plan.stacks), params)
        state = unpacked(quick_jit(tx.init)(params))  # Small leaves may pack differently.
        new, real = by_path(state), by_path(unpacked(opt_state))
        # Schedule-free keeps a residual only for half-precision weights, and these are wider.
        real = {k: x for k, x in real.items() if k in new or "residual" not in k.split(".")}
        if differing := sorted(new.keys() ^ real.keys()):
            return problems.append(f"opt_state is not tx's: only one has {some(differing)}")
        # The slots are new, and the counts and other scalars are the run's.
        new |= {path: x for path, x in real.items() if not np.ndim(x) and not new[path].ndim}
        state = from_paths({path: _widened(x) for path, x in new.items()}, state)
        write_state(small, state)
        # Clipping belongs to PyTorch's loop, so the gradients stay below any usual limit, unless
        # the optimizer has a limit of its own.
        limits = (group.get("max_grad_norm", 0) for group in small.optimizer.param_groups)
        limit = max(filter(np.isfinite, limits), default=0)
        unit = np.sqrt(sum(link.tensor.numel() for link in small.links))
        stepper = Stepper(small, tx, max(1e-2, 5 * limit) / unit)
        _report(stepper.differences(params, state, position), _OTHER_TX, problems)
        if not problems:
            problems.extend(_later_differences(stepper, params, state, position))
        if not problems:
            problems.extend(_other_rounding(plan, tx, params, position))


def _counts(leaves: Mapping[str, Any]) -> list[str]:
    return [path for path in leaves if path.rpartition(".")[2] in ("count", "position")]


def _later_differences(
    stepper: Stepper, params: PyTree, state: Any, position: int
) -> Iterator[str]:
    """Try one step at ever later counts, since two schedules may part only then."""
    plan, leaves, agreed = stepper.plan, by_path(state), position
    for step in (x for x in plan.scheduler.later_steps(position) if x >= position + STEPS):
        counts = {path: leaves[path] + step - position for path in _counts(leaves)}
        write_state(plan, state := from_paths(leaves | counts, state))
        params = from_paths(copy_leaves(plan.links, None, plan.stacks), params)
        errors = stepper.differences(params, state, step, steps=1)
        if not np.max([0, *errors.values()]) < _LATER_TOLERANCE:
            yield (
                f"tx and the optimizer agree at step {agreed}, but no longer by step {step}. Pass "
                "a scheduler with tx's schedule, and its steps_per_epoch. If the run ends before "
                "the two part, pass its length as total_steps"
            )
            return
        agreed = step


def _other_rounding(plan: OptimizerPlan, tx: Any, params: PyTree, position: int) -> Iterator[str]:
    """Both must round a half-precision weight stochastically, or neither. No state shows which.

    So take a step from 1536, where half precision is too coarse for it. Only a stochastic update
    lands on a value of the dtype, since any other leaves the rounding to `apply_updates`.
    """
    dtypes = {plan.stacks.whole(p): DTYPES[x.tensor.dtype] for x in plan.links for p in x.leaves}
    halves = {
        plan.stacks.whole(path): plan.adapter.options(group).get("rounding", "nearest") != "nearest"
        or plan.adapter.rounds_at_random()
        for _, group, links in plan.moving_groups()
        for link in links
        for path in link.leaves
        if link.tensor.element_size() == 2
    }

    @quick_jit
    def updates(point: PyTree, count: Any) -> dict[str, Any]:
        grads, state = jax.tree.map(jnp.ones_like, point), tx.init(point)
        leaves = by_path(state)
        state = from_paths(leaves | dict.fromkeys(_counts(leaves), count), state)
        return by_path(tx.update(grads, state, point, grad_fn=lambda *_: grads)[0])

    def inexact(dtypes_now: Mapping[str, Any], count: int) -> set[str]:
        point = {k: np.full(x.shape, 1536, dtypes_now[k]) for k, x in by_path(params).items()}
        steps = updates(from_paths(point, params), np.int32(count))
        ends = {x: 1536 + np.asarray(steps[x]).astype(dtypes[x]).astype(float) for x in halves}
        return {path for path, end in ends.items() if (end.astype(dtypes[path]) != end).any()}

    wide = {path: np.promote_types(dtype, np.float32) for path, dtype in dtypes.items()}
    counts = position, position + 2**8, position + 2**16  # The rate may be 0 at any one of them.
    for count in counts if halves else ():
        nearest = inexact(dtypes, count)
        moving = nearest if len(nearest) == len(halves) else nearest | inexact(wide, count)
        for path in sorted(x for x in moving if halves[x] == (x in nearest))[:1]:
            ways = ["to the nearest", "stochastically"]
            ours, theirs = ways if halves[path] else ways[::-1]
            yield (
                f"tx rounds the {dtypes[path]} {path} {ours}, and the optimizer {theirs}. Give "
                "both the same rounding, which torchao's classes call bf16_stochastic_round"
            )
            return


@contextlib.contextmanager
def _trial(plan: OptimizerPlan, problems: Problems) -> Iterator[None]:
    """A trial that cannot run is a problem, since the move is then unchecked."""
    is_double = any(link.tensor.dtype == torch.float64 for link in plan.links)
    with (
        warnings.catch_warnings(action="ignore"),
        np.errstate(all="ignore"),
        torch.inference_mode(False),
        torch.no_grad(),
        jax.enable_x64(is_double or jax.dtypes.canonicalize_dtype(float) == np.float64),
        jax.debug_nans(False),
    ):
        try:
            yield
        except Exception as error:  # It runs the user's code, and PyTorch's, on made-up values.
            problems.append(
                f"a trial step on small stand-ins could not run ({type(error).__name__}: {error}); "
                "pass trial=False to move without one"
            )


def _moved(plan: OptimizerPlan, timing: Timing) -> tuple[Any, PyTree, Any]:
    """The transformation, parameters and state of a miniature that has no stacked leaves."""
    problems = Problems()
    merged = [merge_groups(plan, timing, problems)]
    call = describe(merged, plan.links, plan.stacks, plan.stacks, (0, False), problems)
    problems.refuse("it is refused")
    tx, params = call.build(), copy_leaves(plan.links, None)
    return tx, params, fill_run_state(quick_jit(tx.init)(params), merged, plan.stacks)


def _widened(leaf: Any) -> np.ndarray:
    leaf = np.asarray(leaf)
    if leaf.dtype.kind in "biu":  # JAX would compute a schedule from an int32 in float32.
        return leaf.astype(np.int64) if leaf.dtype == np.int32 else leaf
    # The shortest decimal that rounds to a narrow scalar, such as 0.999, is what the user wrote.
    return leaf.astype(float) if leaf.ndim else np.asarray(float(str(leaf)))


def _report(errors: dict[str, float], meaning: str, problems: Problems) -> None:
    if errors:
        problems.append(
            f"in a trial on small stand-ins, the steps of {some(list(errors))} differ by "
            f"{np.max(list(errors.values())):.1e} of their length, {meaning}. Pass trial=False to "
            "move all the same"
        )
