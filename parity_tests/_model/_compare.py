"""The two public entry points."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from typing import TYPE_CHECKING, Any

from _optax_ext_common import require
from parity_tests._optimizer import check_number
from parity_tests._report import ModelReport, terminal_progress

if TYPE_CHECKING:  # JAX loads late, so that the command can catch an interrupt meanwhile.
    import optax

DEFAULT_STEPS = 5


def compare_models(
    torch_model: Any,
    jax_model: Any,
    batches: Iterable[Any],
    *,
    torch_loss: Callable[[Any, Any], Any],
    jax_loss: Callable[[Any, Any], Any],
    make_torch: Callable[[Any], Any] | None = None,
    tx: "optax.GradientTransformation | None" = None,
    steps: int | None = None,
    horizon: int | None = None,
    named: bool = False,
    accumulate: int = 1,
    max_grad_norm: float | None = None,
    torch_hook: Callable[[int, Any], Any] | None = None,
    rename: Any = None,
    layouts: Mapping[Any, Any] | None = None,
    stack: Mapping[str, int] | None = None,
    ignore: Any = None,
    progress: Callable[[str], Any] | None = None,
) -> ModelReport:
    """Run a PyTorch model and its JAX port on the same weights, and find where they differ.

    It works on copies, in float64, with dropout off but compared. The stages are `forward`,
    `backward`, `buffers` and, given the optimizers, `update`.

    Args:
        torch_model: A `torch.nn.Module`, in the mode that it is trained in.
        jax_model: An NNX module, an Equinox module or `(module, state)`, Linen's variables, or any
            tree of parameters. It gets PyTorch's weights. Or the port's converter: a function
            from a copy of `torch_model` to one of those, which then needs no `rename`.
        batches: An iterable of batches. Each is any tree of NumPy arrays or tensors.
        torch_loss: `(model, batch) -> scalar`.
        jax_loss: `(model, batch) -> scalar`, where `model` is like `jax_model`. To check Linen's or
            Equinox's batch statistics, return `(scalar, new state)`.
        make_torch: Takes a list of parameters; returns an optimizer, or a tuple of optimizers
            and schedulers.
        tx: The Optax transformation for the JAX model's parameters.
        steps: The most batches to read, and the number that `update` trains on, going round if
            there are fewer. By default it is 5 times `accumulate`, or the length of a longer list.
        horizon: The length of the real run, in steps of the optimizer. Rates that part before then
            are a finding. The default is that of `compare`, and 0 looks no further than `steps`.
        named: Give `make_torch` a dict from names to parameters instead of a list.
        accumulate: PyTorch's loop steps once for so many batches, on the mean of their gradients.
        max_grad_norm: PyTorch's loop calls `clip_grad_norm_` with this before each step.
        torch_hook: `(step, optimizer)`, for options that PyTorch's loop sets. It is called before
            each step of the optimizer, and before the clipping. Steps count from 0.
        rename: As for `optax_ext.interop.to_optax`.
        layouts: Likewise.
        stack: Likewise.
        ignore: Likewise. What it names is not copied or compared.
        progress: Called with a few words as each part of the work begins. By default they are
            shown if there is a terminal.

    Raises:
        ValueError: If the models cannot be compared. It says what to change.

    Example:
        >>> import numpy as np, torch
        >>> from flax import nnx
        >>> report = compare_models(
        ...     torch.nn.LayerNorm(4),
        ...     nnx.LayerNorm(4, rngs=nnx.Rngs(0)),
        ...     [np.random.default_rng(0).normal(size=(3, 4))],
        ...     torch_loss=lambda model, x: (model(x) * x).sum(),
        ...     jax_loss=lambda model, x: (model(x) * x).sum(),
        ... )
        >>> print(report.findings[0].cause)
        Eps: PyTorch with eps=1e-06 in place of 1e-05 gives JAX's result.
    """
    require("parity_tests", "torch")
    import torch

    from ._explain import LiveSearch
    from ._runs import ModelPair, first_batches
    from ._stages import run_stages
    from ._torch import Loop, TorchSide
    from ._update import LiveUpdate

    for name, loss in (("torch_loss", torch_loss), ("jax_loss", jax_loss)):
        if not callable(loss):
            raise TypeError(f"{name} must be a function of (model, batch), got {loss!r}")
    check_number("horizon", 0 if horizon is None else horizon, 0)
    check_number("accumulate", accumulate, 1)
    if steps is None:
        listed = len(batches) if isinstance(batches, Sequence) else 0
        steps = max(DEFAULT_STEPS * accumulate, listed)
    check_number("steps", steps, accumulate)
    if (make_torch is None) != (tx is None):
        raise ValueError("make_torch and tx go together: give both or neither")
    is_loop = named or accumulate > 1 or horizon or torch_hook or max_grad_norm is not None
    if make_torch is None and is_loop:
        raise ValueError(
            "horizon, named, torch_hook, accumulate and max_grad_norm need make_torch and tx"
        )
    if torch_hook is not None and not callable(torch_hook):
        raise TypeError(f"torch_hook must be a function of (step, optimizer), got {torch_hook!r}")
    if make_torch is not None and not (callable(make_torch) and hasattr(tx, "init")):
        raise TypeError(
            "make_torch must be a function of the parameters, and tx an Optax transformation"
        )
    if max_grad_norm is not None and not 0 < max_grad_norm < math.inf:
        raise ValueError(f"max_grad_norm must be a positive number, got {max_grad_norm!r}")

    with torch.inference_mode(False), torch.random.fork_rng([]):  # A DataLoader draws a seed.
        chosen, update = first_batches(batches, steps), None
        naming = {"rename": rename, "layouts": layouts, "stack": stack, "ignore": ignore}
        side = TorchSide(torch_model, torch_loss)
        models = ModelPair(side, jax_model, jax_loss, chosen[0], **naming)
        if make_torch is not None:
            loop = Loop(make_torch, named, accumulate, max_grad_norm, torch_hook)
            each_step = list(itertools.islice(itertools.cycle(chosen), steps))
            update = LiveUpdate(models, tx, each_step, side=side, loop=loop, horizon=horizon)
        with side.settings(), terminal_progress(progress) as show:
            report = run_stages(models, chosen, LiveSearch, update, show)
    if len(chosen) == steps and not (isinstance(batches, Sized) and len(batches) <= steps):
        report.notes.append(f"No batch after number {steps} was read. To check more, raise steps.")
    return report


def assert_models_match(
    torch_model: Any, jax_model: Any, batches: Iterable[Any], **options: Any
) -> ModelReport:
    """Run `compare_models`, and raise its report as an AssertionError if it has a finding."""
    __tracebackhide__ = True  # pytest then points at the caller.
    report = compare_models(torch_model, jax_model, batches, **options)
    if not report.ok:
        raise AssertionError(str(report))
    return report
