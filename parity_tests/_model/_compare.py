"""The public entry points."""

import functools
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from _optax_ext_common import require, some
from parity_tests._optimizer import check_number
from parity_tests._report import ModelReport, terminal_progress

from ._options import check_functions, check_tx, check_update, checked_steps, each_step, has_more

if TYPE_CHECKING:  # JAX loads late, so that the command can catch an interrupt meanwhile.
    import optax

_UNREAD = "No batch after number {} was read. To check more, raise steps."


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
    float64: bool = True,
    progress: Callable[[str], Any] | None = None,
) -> ModelReport:
    """Run a PyTorch model and its JAX port on the same weights, and find where they differ.

    It works on copies, in float64, with dropout off but compared. The stages are `forward`,
    `backward`, `buffers`, `precision` if a side uses half precision, and `update` if the
    optimizers are given.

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
        float64: False is for a model too large to widen. The port then runs only as it trains,
            on its own devices, against PyTorch in float32. That places a fault, but finds no cause.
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

    from ._as_trained import record_precision
    from ._explain import LiveSearch
    from ._live_update import LiveUpdate
    from ._precision import AsTrained, trials_as_trained
    from ._runs import ModelPair, first_batches
    from ._stages import run_as_trained, run_stages
    from ._torch import Loop, TorchSide

    check_functions(torch_loss=torch_loss, jax_loss=jax_loss)
    if (make_torch is None) != (tx is None):
        raise ValueError("make_torch and tx go together: give both or neither")
    check_tx(tx)
    check_update(make_torch, float64=float64)
    options = make_torch, named, accumulate, max_grad_norm, torch_hook
    steps = checked_steps(batches, steps, horizon, *options)

    with torch.inference_mode(False), torch.random.fork_rng([]):  # A DataLoader draws a seed.
        shardings: dict[Any, Any] = {}
        chosen, update = first_batches(batches, steps, shardings), None
        naming = {"rename": rename, "layouts": layouts, "stack": stack, "ignore": ignore}
        side = TorchSide(torch_model, torch_loss, torch.float64 if float64 else torch.float32)
        models = ModelPair(side, jax_model, jax_loss, chosen[0], **naming)
        if make_torch is not None:
            loop = Loop(make_torch, named, accumulate, max_grad_norm, torch_hook)
            update = LiveUpdate(
                models, tx, each_step(chosen, steps), side=side, loop=loop, horizon=horizon
            )
        as_trained = AsTrained(
            models, chosen, lambda _, i, bits: record_precision(side, chosen[i], bits), shardings
        )
        with side.settings(), terminal_progress(progress) as show:
            if float64:
                report = run_stages(models, chosen, LiveSearch, update, as_trained, show)
            else:
                report = run_as_trained(as_trained, trials_as_trained(len(chosen)), show)
    if has_more(batches, chosen, steps):
        report.notes.append(_UNREAD.format(steps))
    return report


def record_model(
    path: str | os.PathLike[str],
    torch_model: Any,
    batches: Iterable[Any],
    *,
    torch_loss: Callable[[Any, Any], Any],
    make_torch: Callable[[Any], Any] | None = None,
    steps: int | None = None,
    horizon: int | None = None,
    named: bool = False,
    accumulate: int = 1,
    max_grad_norm: float | None = None,
    torch_hook: Callable[[int, Any], Any] | None = None,
    ignore: Any = None,
    own_weights: bool = False,
    seed: int = 0,
    float64: bool = True,
    progress: Callable[[str], Any] | None = None,
) -> None:
    """Save PyTorch's side of `compare_models` in one file, for `compare_recording`.

    The file holds the batches, but not your weights: the model runs on others, which are drawn from
    a seed. It needs no JAX model. The arguments that are not listed are those of `compare_models`.

    Args:
        path: The file to write, such as "recording.safetensors". It replaces only a recording.
        ignore: The names of tensors or modules that keep their values and are not varied, because
            the port has its own copy of them.
        own_weights: Use the model's own weights, and store them and its buffers.
        seed: Of the weights.
        float64: False is for a model too large to widen. The file then serves only checks with
            `float64=False`.
    """
    require("record_model", "torch", "safetensors")
    import torch

    from ._make_recording import (
        SeededSide,
        description,
        machine,
        precision,
        runs,
        training,
        weights_of,
    )
    from ._recording import check_destination, write_file
    from ._runs import first_batches, free_memory, without_absolute_paths
    from ._torch import Loop, TorchSource, check_model

    check_functions(torch_loss=torch_loss)
    check_model(torch_model)
    check_update(make_torch, float64=float64)
    check_number("seed", seed, 0)
    options = make_torch, named, accumulate, max_grad_norm, torch_hook
    steps, file = checked_steps(batches, steps, horizon, *options), Path(path)
    check_destination(file)

    with torch.inference_mode(False), torch.random.fork_rng([]), without_absolute_paths():
        chosen, source = first_batches(batches, steps), TorchSource(torch_model, torch_loss)
        weights = weights_of(source, int(seed), ignore, own=own_weights)
        data = description(source, weights, chosen)
        data |= {
            "has_more_batches": has_more(batches, chosen, steps),
            "trials": [],
            "training": None,
        }
        file.parent.mkdir(parents=True, exist_ok=True)
        with terminal_progress(progress) as show:
            if float64:
                side = SeededSide(weights, torch_model, torch_loss)
                with side.settings():
                    data |= runs(side, chosen, show)
                    if make_torch is not None:
                        show("recording the optimizer")
                        loop = Loop(make_torch, named, accumulate, max_grad_norm, torch_hook)
                        data["training"] = training(side, loop, each_step(chosen, steps), horizon)
                del side  # The runs as trained need no copy in float64, so it makes way for them.
                free_memory(sum(x.size for x in source.tensors))
            side = SeededSide(weights, torch_model, torch_loss, torch.float32)
            with side.settings():
                data["precision"] = precision(side, chosen, show, float64=float64)
            data["torch"] = machine(side)
    write_file(file, data)


def compare_recording(
    path: str | os.PathLike[str],
    jax_model: Any,
    *,
    jax_loss: Callable[[Any, Any], Any],
    tx: "optax.GradientTransformation | None" = None,
    rename: Any = None,
    layouts: Mapping[Any, Any] | None = None,
    stack: Mapping[str, int] | None = None,
    ignore: Any = None,
    float64: bool | None = None,
    progress: Callable[[str], Any] | None = None,
) -> ModelReport:
    """Do `compare_models` with a file from `record_model` in place of PyTorch.

    It needs no PyTorch, and runs no code from the file. It stops at the first fault of the model.
    The arguments that are not listed are those of `compare_models`.

    Args:
        path: The recording.
        jax_model: The model, or a converter from a dict of NumPy arrays by PyTorch's names.
        tx: The Optax transformation, if the recording was given `make_torch`.
        float64: By default, as the recording was made. Any recording can be checked with False.

    Raises:
        FileNotFoundError: If there is no file at `path`.
        ValueError: If the file is damaged, or if the models cannot be compared.
    """
    require("compare_recording", "safetensors")
    from ._precision import AsTrained, trials_as_trained
    from ._recording import RecordedSearch, RecordedSide, RecordedUpdate, read_file
    from ._runs import GIVEN, ModelPair
    from ._stages import run_as_trained, run_stages

    check_functions(jax_loss=jax_loss)
    check_tx(tx)
    side = RecordedSide(data := read_file(Path(path)))
    if float64 and not data["trials"]:
        raise ValueError(f"{path} was recorded with float64=False, so check it with that too")
    float64 = bool(data["trials"]) if float64 is None else float64
    check_update(tx, float64=float64)
    if tx is not None and not data["training"]:
        raise ValueError(f"{path} holds no optimizer to compare tx with. Record with make_torch")
    naming = {"rename": rename, "layouts": layouts, "stack": stack, "ignore": ignore}
    models, update = ModelPair(side, jax_model, jax_loss, side.batches[0], **naming), None
    unshared = side.unshared(models.jax)
    if tx is not None:
        batches = each_step(side.batches, data["training"]["steps"])
        update = RecordedUpdate(models, tx, batches, side=side)
    search = functools.partial(RecordedSearch, side, given_only=bool(unshared))
    as_trained = AsTrained(models, side.batches, side.precision_record)
    with terminal_progress(progress) as show:
        if float64:
            report = run_stages(models, side.batches, search, update, as_trained, show)
        else:
            trials = trials_as_trained(len({x["batch"] for x in data["precision"]}))
            report = run_as_trained(as_trained, [(GIVEN, 0)] if unshared else trials, show)
    if unshared:
        report.notes.append(
            f"Only the given weights were tried, since the others vary {some(unshared)}, which the "
            "JAX model does not get. To try all, name that in the ignore of record_model."
        )
    if tx is None and data["training"] and float64:
        report.notes.append("The recording holds an optimizer too. To check it, give tx.")
    if report.batches < len(side.batches):
        report.notes.append("Only the first batch was checked. For all, record with float64=False.")
    elif data["has_more_batches"]:
        report.notes.append(_UNREAD.format(len(side.batches)))
    return report


def checker_for(arguments: Mapping[str, Any]) -> Callable[..., ModelReport]:
    """Return the function that takes these keyword arguments."""
    return compare_recording if "path" in arguments else compare_models


def assert_models_match(
    torch_model: Any = None, jax_model: Any = None, batches: Any = None, **options: Any
) -> ModelReport:
    """Run `compare_models`, and raise its report as an AssertionError if it has a finding.

    Given the arguments of `compare_recording`, which begin with a path, it runs that.
    """
    __tracebackhide__ = True  # pytest then points at the caller.
    first = "path" if isinstance(torch_model, str | os.PathLike) else "torch_model"
    given = {first: torch_model, "jax_model": jax_model, "batches": batches}
    arguments = {key: x for key, x in given.items() if x is not None} | options
    report = checker_for(arguments)(**arguments)
    if not report.ok:
        raise AssertionError(str(report))
    return report
