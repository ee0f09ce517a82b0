"""The two public entry points."""

import itertools
import math
import numbers
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from _optax_ext_common import require
from parity_tests._report import Progress, Report, terminal_progress, versions

from ._errors import FLOAT64_TOLERANCE
from ._problem import LARGE_LEAVES, LEAVES, Gradients, bowl, starting_point

if TYPE_CHECKING:  # JAX loads late, so that the command can catch an interrupt meanwhile.
    import optax

DTYPES = ("float64", "float32", "bfloat16", "float16")
DEFAULT_STEPS = 200


def _dtype_name(dtype: Any) -> str:
    name = getattr(dtype, "__name__", str(dtype)).removeprefix("torch.")
    if name not in DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(DTYPES)}, got {dtype!r}")
    return name


def check_number(name: str, value: Any, least: int, kind: Any = numbers.Integral) -> None:
    """Refuse an argument that is not a finite number of this kind, or is below `least`."""
    if isinstance(value, bool) or not isinstance(value, kind) or not least <= value < math.inf:
        noun = "an integer" if kind is numbers.Integral else "a finite number"
        raise ValueError(f"{name} must be {noun} of at least {least}, got {value!r}")


def _announced(stream: Iterable[Gradients], steps: int, show: Progress) -> Iterator[Gradients]:
    for step, gradients in enumerate(stream, 1):
        show(f"step {step} of {steps}")
        yield gradients


def compare(
    make_torch: Callable[[Any], Any],
    tx: "optax.GradientTransformation",
    *,
    steps: int | None = None,
    horizon: int | None = None,
    dtype: Any = "float64",
    tolerance: float | None = None,
    min_tolerance: float = FLOAT64_TOLERANCE,
    seed: int = 0,
    device: Any = "cpu",
    leaves: Mapping[str, Any] | None = None,
    gradients: Gradients | None = None,
    model: Any = None,
    loss: Callable[[Any, Any], Any] | None = None,
    batches: Iterable[Any] | None = None,
    groups: Mapping[str, Mapping[str, Any]] | None = None,
    named: bool = False,
    closure: bool = False,
    torch_hook: Callable[[int, Any], Any] | None = None,
    optax_hook: Callable[[int, Any, Any, Any], tuple[Any, Any]] | None = None,
    step_args: Mapping[str, Any] | None = None,
    update_args: Mapping[str, Any] | None = None,
    diagnose: bool = True,
    progress: Callable[[str], Any] | None = None,
) -> Report:
    """Feed the same gradients to a PyTorch optimizer and an Optax one, and compare every step.

    A leaf's error is ‖θ_torch − θ_optax‖ / ‖θ_torch − θ₀‖, the divisor being the farthest that
    the leaf has got. The Optax side sees a flat dict from leaf names to arrays. Arithmetic in
    low precision, such as Muon's, is done in float64 on both sides.

    Args:
        make_torch: Takes a list of parameters; returns an optimizer, or a tuple of optimizers
            and schedulers. It is called several times, and must build new objects each time.
        tx: Any Optax transformation.
        steps: 200 by default, or fewer if `batches` ends first.
        horizon: The length of your run. If the steps agree, the rates are compared up to it, and
            huge gradients and large leaves are tried. By default it is the length of PyTorch's
            schedule, or 120,000 if that has none. 0 turns all of this off.
        dtype: float64, float32, bfloat16 or float16, by name or as either framework's type.
        tolerance: A fixed bound on the error. By default it is `min_tolerance` in float64, and
            in other dtypes a multiple of PyTorch's measured rounding error.
        min_tolerance: The least that the default tolerance may be. Raise it if just one side
            computes or stores something in low precision.
        seed: Seeds the built-in problem, or the model's dropout.
        device: A PyTorch device. JAX uses the same GPU if it can, and otherwise the CPU.
        leaves: Replaces the built-in leaves: names to shapes (tuples) or starting values.
            A shape starts at zero if its name holds "zero"; "tiny" gets gradients near 1e-7.
            Two of the built-in ones are enlarged if either side has 8-bit state.
        gradients: Replaces the built-in gradients: `(params, step) -> grads`, NumPy dicts.
        model: A `torch.nn.Module` to take leaves and gradients from. A copy is trained.
        loss: `(model, batch) -> scalar tensor`.
        batches: An iterable of batches, gone through again if `steps` asks for more.
        groups: Glob patterns over leaf names to the options of a PyTorch parameter group,
            such as `{"*bias": {"weight_decay": 0}}`. `make_torch` then gets a list of groups.
        named: Give `make_torch` a dict from names to parameters instead of a list.
        closure: Call `optimizer.step(closure)` and `tx.update(..., grad_fn=params -> grads)`.
        torch_hook: `(step, optimizer)`, called once the gradients are set. Steps count from 0.
        optax_hook: `(step, grads, state, params) -> (grads, state)`, called outside jit.
        step_args: Keyword arguments for every `optimizer.step`.
        update_args: Keyword arguments for every `tx.update`.
        diagnose: After a mismatch, probe both sides for its cause. False also turns looking
            ahead off, unless `horizon` is given.
        progress: Called with a few words as the work goes on. By default they are shown if there
            is a terminal.

    Example:
        >>> import optax, torch
        >>> compare(lambda params: torch.optim.Adam(params, lr=1e-3), optax.adam(1e-3)).ok
        True
    """
    require("parity_tests", "torch")
    from parity_tests._torch_objects import forked_rng, seed_torch

    from ._ahead import Outlook, look_ahead, untested_features
    from ._diagnose import find_causes
    from ._model_gradients import ModelProblem
    from ._run import run
    from ._stepping import Runners, Sides, check_device
    from ._twin import twin_to_suggest

    if not callable(make_torch):
        raise TypeError(
            "make_torch must be a function from parameters to an optimizer, "
            f"got {type(make_torch).__name__}"
        )
    if not (hasattr(tx, "init") and hasattr(tx, "update")):
        raise TypeError(f"tx must be an Optax transformation, such as optax.adam(1e-3), got {tx!r}")
    if progress is not None and not callable(progress):
        raise TypeError(f"progress must be a function that takes a string, got {progress!r}")
    count = DEFAULT_STEPS if steps is None else steps
    check_number("steps", count, 1)
    check_number("horizon", 0 if horizon is None else horizon, 0)
    check_number("seed", seed, 0)
    check_number("tolerance", 0 if tolerance is None else tolerance, 0, numbers.Real)
    check_number("min_tolerance", min_tolerance, 0, numbers.Real)
    if len({model is None, loss is None, batches is None}) > 1:
        raise ValueError("model, loss and batches go together: give all three or none")
    if model is not None and (leaves is not None or gradients is not None):
        raise ValueError("a model brings its own leaves and gradients: leave those out")
    if groups and named:
        raise ValueError("give groups or named=True, not both")
    dtype, device, seed = _dtype_name(dtype), check_device(device), int(seed)
    hooks, arguments = (torch_hook, optax_hook), (step_args or {}, update_args or {})
    sides = Sides(make_torch, tx, groups, named, closure, *hooks, *arguments)

    with forked_rng(device), terminal_progress(progress) as show:
        seed_torch(seed, device)
        stream: Iterable[Gradients]
        if loss is not None and batches is not None:
            problem = ModelProblem(model, loss, dtype, device)
            start = problem.start
            stream = problem.stream(batches, count, seed, repeat=steps is not None)
        else:
            rng = np.random.default_rng(seed)
            if leaves is None:
                runners = Runners.create(sides, LEAVES, dtype, device)
                runners.reset(np.ones(runners.layout.sizes.sum()))
                leaves = LEAVES | LARGE_LEAVES if runners.has_eight_bits() else LEAVES
            start = starting_point(leaves, rng)
            stream = itertools.repeat(gradients or bowl(start, rng), count)
        is_model, stream = model is not None, _announced(stream, count, show)
        outcome = run(
            sides, start, stream, count, dtype, device, tolerance, min_tolerance, is_model
        )
        history = outcome.reported.history
        step, leaf = history.first_bad or (None, None)
        twin = twin_to_suggest(outcome.main.runners) if step else None
        # What follows gives the optimizers extreme inputs on purpose, so overflow is no news.
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            if step:
                show("looking for the cause")
                outlook = Outlook(findings=find_causes(outcome) if diagnose else [])
            elif horizon or (horizon is None and diagnose):
                allowed = min_tolerance if tolerance is None else tolerance
                horizon = horizon and int(horizon)
                outlook = look_ahead(outcome.float64, dtype, horizon, allowed, is_model, show)
            else:
                outlook = Outlook(not_reached=untested_features(outcome.float64.runners, dtype))
    if outcome.not_lifted:
        outlook.not_reached.append(f"the step with no rounding in it ({outcome.not_lifted})")

    return Report(
        max_error=history.max_error,
        first_bad_step=step,
        first_bad_leaf=leaf,
        **vars(outlook),
        hints=list(map(str, outlook.findings)),
        twin=twin,
        floor_multiple=outcome.floor_multiple,
        steps=outcome.steps,
        dtype=dtype,
        measured_in=outcome.reported.dtype,
        lifted=outcome.lifted,
        seed=seed,
        device={"torch": str(device), "jax": str(outcome.main.runners.optax.jax_device)},
        versions=versions(),
        recorded_steps=history.steps[history.steps > 0].tolist(),
        errors=history.by_leaf(history.errors),
        tolerances=history.by_leaf(history.tolerances),
    )


def assert_parity(
    make_torch: Callable[[Any], Any], tx: "optax.GradientTransformation", **options: Any
) -> Report:
    """Run `compare` with the same arguments; raise its report as an AssertionError on a mismatch.

    Example:
        >>> import optax, torch
        >>> report = assert_parity(lambda params: torch.optim.SGD(params, lr=0.1), optax.sgd(0.1))
    """
    __tracebackhide__ = True  # pytest then points at the caller.
    report = compare(make_torch, tx, **options)
    if not report.ok:
        raise AssertionError(str(report))
    return report
