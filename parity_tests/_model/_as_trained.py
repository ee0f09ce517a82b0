"""PyTorch's half of `_precision`: a run in float32, one as trained, and some with rounding."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from parity_tests._float64 import is_dense

from ._precision import (
    AS_TRAINED,
    FEWEST_ENTRIES,
    LOSS,
    ROUNDINGS,
    SINGLE,
    SUMMARY_LENGTH,
    Activation,
    Call,
    NotRunnableError,
    PrecisionRecord,
    half_weights,
    projection,
    summary,
    summary_errors,
)
from ._runs import Operation, Value, norm, relative_error, sequence_length, without_last
from ._torch import Recorder, TorchSide, TorchSource, random_loss_error, round_in_place, rounded

_TO_FLOAT32 = dict.fromkeys((torch.float16, torch.bfloat16), torch.float32)


def _summary(x: Tensor) -> np.ndarray:
    def each(function: Callable[[Tensor], Tensor], values: np.ndarray) -> Tensor:
        at_once = len(values) if x.numel() < 2**16 else 1
        return torch.vmap(function, chunk_size=at_once)(torch.tensor(values, device=x.device))

    return summary(x.detach().float(), torch, torch.sum, each).numpy(force=True)


class _Summariser(Recorder):
    """Records a run with the summaries of its activations.

    Args:
        model: As for `Recorder`.
        bits: None for the run as trained. Any other is in float32, and rounded unless this is 0.
        length: If not 0, take a second summary, without the last entry of axes of this length.
    """

    def __init__(self, model: torch.nn.Module, bits: int | None, length: int = 0) -> None:
        super().__init__(model, {}, None, round_to=SINGLE if bits == SINGLE else 0)
        self.wider = {} if bits is None else _TO_FLOAT32
        self._bits, self._length = bits, length
        self.summaries: dict[Any, list[np.ndarray]] = {}
        self.dtypes: dict[Any, torch.dtype] = {}

    def lifted(self, function: Any, args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
        call, args, kwargs = super().lifted(function, args, kwargs)
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda") if self.wider else ()):
            call = torch.autocast(device, enabled=False)(call)
        return call, args, kwargs

    def _record(
        self, operation: Operation, outputs: list[Tensor], inputs: list[Tensor], *, is_weight: bool
    ) -> None:
        super()._record(operation, outputs, inputs, is_weight=is_weight)
        for value, x in zip(operation.outputs, outputs, strict=True):
            if (
                operation.rearranges
                or value.is_weight
                or not (is_dense(x) and x.is_floating_point())
            ):
                continue
            # Half precision is for products and sums. Norms and tables of angles are kept wide.
            is_combined = len({each for each in operation.inputs if each.uses_params}) > 1
            if self._bits and x.itemsize > 2 and (self._bits == SINGLE or is_combined):
                round_in_place(x, inputs, self._bits, is_activation=value.uses_params)
                if not x.is_leaf:
                    x.register_hook(self._rounded)
            if x.numel() >= FEWEST_ENTRIES:
                found = [_summary(self._rounded(x.detach()))] * 2
                if self._length in x.shape:
                    found[1] = _summary(x[without_last(x.shape, self._length)])
                self.summaries[value.key], self.dtypes[value.key] = found, x.dtype

    def _rounded(self, x: Any) -> Any:
        return (
            rounded(x, self._bits)
            if self._bits and x is not None and is_dense(x) and x.itemsize > 2
            else x
        )


class _Run(NamedTuple):
    loss: float
    loss_value: Value
    gradients: dict[str, np.ndarray]
    recorder: _Summariser


@contextlib.contextmanager
def _with_data(tensors: Iterable[Tensor], new: Callable[[Tensor], Tensor]) -> Iterator[None]:
    old = {x: x.data for x in tensors if x.is_floating_point()}
    try:
        for x in old:
            x.data = new(x)
        yield
    finally:
        for x, data in old.items():
            x.data = data
        torch.clear_autocast_cache()


@contextlib.contextmanager
def _without_tf32() -> Iterator[None]:
    backends: Any = torch.backends
    with contextlib.ExitStack() as undo:
        for x in (backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul):
            if (old := x.fp32_precision) not in ("none", "ieee"):
                undo.callback(setattr, x, "fp32_precision", old)
                x.fp32_precision = "ieee"
        yield


def _run(
    side: TorchSide, batch: Any, recorder: _Summariser, *, seed: int = 0, dtype: Any = torch.float32
) -> _Run:
    def projected(_: Tensor, gradient: Tensor) -> np.ndarray:
        return projection(gradient.float().numpy(force=True))

    try:
        with torch.autocast(side.torch_device.type, side.autocast, side.autocast is not None):
            loss = side.loss(recorder, batch, seed, dtype)
        found = side.gradients(side.model, loss, projected, recorder.wider)
    finally:
        side.state.reset({})
    trained = ((name, p) for name, p in side.model.named_parameters() if p.requires_grad)
    gradients = {
        k: found[p] if p in found else projected(p, torch.zeros_like(p)) for k, p in trained
    }
    return _Run(loss.item(), recorder.values[loss], gradients, recorder)


def _in_float32(side: TorchSide, batch: Any, bits: int = 0, *, seed: int = 0) -> _Run:
    def narrowed(x: Tensor) -> Tensor:
        is_rounded = bits and isinstance(x, torch.nn.Parameter)
        return rounded(x.data.float(), bits) if is_rounded else x.data.float()

    recorder = _Summariser(side.model, bits, 0 if bits else sequence_length(batch))
    with _with_data(side.named.values(), narrowed), _without_tf32():
        return _run(side, batch, recorder, seed=seed)


def _as_trained(side: TorchSide, batch: Any) -> _Run:
    """The batch's floats are in float32, unless the model takes only its own dtype."""
    users = TorchSource(side.original, side.user_loss).named
    dtypes, failure = {side.named[name]: x.dtype for name, x in users.items()}, None
    with _with_data(dtypes, lambda x: x.data.to(dtypes[x])):
        for dtype in dict.fromkeys([torch.float32, next(side.model.parameters()).dtype]):
            try:
                return _run(side, batch, _Summariser(side.model, None), dtype=dtype)
            except RuntimeError as error:
                failure = error
    raise NotRunnableError(f"torch_loss raises in its own dtypes: {failure}") from failure


def _activations(wide: _Run, trained: _Run) -> dict[Any, Activation]:
    """Return those that have a summary and bear on the loss, by key and in order."""
    values = [value for each in wide.recorder.operations for value in each.outputs]
    needed = {wide.loss_value}
    for value in reversed(values):
        if value in needed and value.operation:
            needed.update(value.operation.inputs)
    found: dict[Any, Activation] = {}
    sources: dict[Value, list[int]] = {}
    for value in values:
        if value not in needed or not (operation := value.operation) or value.is_discrete:
            continue
        sources[value] = sorted({i for x in operation.inputs for i in sources.get(x, ())})
        if np.isfinite(wide.recorder.summaries.get(value.key, [np.nan])[0]).all():
            eps = torch.finfo(trained.recorder.dtypes.get(value.key, torch.float32)).eps
            found[value.key] = Activation(
                _call(operation), 1 - round(np.log2(eps)), sources[value], value.uses_params,
                operation.applies_weights,
            )  # fmt: skip
            sources[value] = [len(found) - 1]
    return found


def _call(operation: Operation) -> Call:
    return Call(operation.module, operation.name, operation.line)


def _table(run: _Run, keys: Iterable[Any]) -> np.ndarray:
    missing = np.full((2, SUMMARY_LENGTH), np.nan)
    rows = [run.recorder.summaries.get(key, missing) for key in keys]
    return np.array(rows, np.float32).reshape(-1, *missing.shape)


def record_precision(
    side: TorchSide, batch: Any, roundings: Iterable[int] = ROUNDINGS
) -> PrecisionRecord:
    """Run the model on the weights that are loaded."""
    with side.settings(torch.float32):
        try:
            wide = _in_float32(side, batch)
        except RuntimeError as error:
            raise NotRunnableError(f"torch_loss raises in float32: {error}") from error
        if not (abs(wide.loss) < np.inf and max(map(norm, wide.gradients.values())) < np.inf):
            raise NotRunnableError("PyTorch's own loss or gradient is not finite in float32")
        place = wide.recorder.first_random
        if place and relative_error(wide.loss, _in_float32(side, batch, seed=1).loss) > 1e-6:
            raise random_loss_error(place)
        half = half_weights(x.dtype for x in side.tensors if not x.is_buffer)
        half = half or wide.recorder.half_precision
        trained = _as_trained(side, batch) if half else wide
        runs = {str(bits): _in_float32(side, batch, bits) for bits in roundings}
    runs[AS_TRAINED] = trained

    first_uses: dict[str, Call] = {}
    for operation in wide.recorder.operations:
        for name in (x.origin.key for x in operation.inputs if not operation.rearranges):
            if isinstance(name, str):
                first_uses.setdefault(name, _call(operation))
    gradients = {
        name: wide.gradients[name] for name in first_uses | wide.gradients if name in wide.gradients
    }
    first_uses[LOSS] = _call(wide.recorder.operations[wide.loss_value.origin.position])
    activations = _activations(wide, trained)
    summaries = _table(wide, activations)

    def errors(run: _Run) -> np.ndarray:
        distances = (norm(run.gradients[name] - x) for name, x in gradients.items())
        return np.array([abs(run.loss - wide.loss), *distances])

    return PrecisionRecord(
        half_precision=half,
        loss=wide.loss,
        gradients=gradients,
        first_uses=first_uses,
        errors={name: errors(run) for name, run in runs.items()},
        activations=list(activations.values()),
        summaries=summaries,
        length=sequence_length(batch),
        summary_errors={
            name: summary_errors(summaries[:, 0], _table(run, activations)[:, 0])
            for name, run in runs.items()
        },
    )
