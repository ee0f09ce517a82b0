"""Copying between a tensor and a JAX array. It goes through NumPy, and keeps every bit."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.sharding import Sharding
from torch import Tensor

DTYPES: dict[torch.dtype, np.dtype] = {
    torch.float16: np.dtype(np.float16),
    torch.bfloat16: np.dtype(jnp.bfloat16),
    torch.float32: np.dtype(np.float32),
    torch.float64: np.dtype(np.float64),
}
_STORED = DTYPES | {torch.uint8: np.dtype(np.uint8)}  # State may also be 8-bit codes.
# For a check, which runs too briefly to repay an optimizing compiler.
quick_jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


@dataclass(frozen=True)
class LayerOf:
    """One layer of a stacked array. It is not sliced out until it is fetched."""

    array: Any
    axis: int
    index: int

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.array.shape[: self.axis], *self.array.shape[self.axis + 1 :])

    @property
    def dtype(self) -> np.dtype:
        return self.array.dtype


def plain(value: Any) -> Any:
    """An option as a Python value, since PyTorch allows tensors."""
    if isinstance(value, tuple | list):
        return tuple(map(plain, value))
    if isinstance(value, torch.dtype):
        return DTYPES[value].name
    return value.item() if isinstance(value, Tensor | np.generic) else value


def unrounded(value: Any, *candidates: Any) -> float:
    """A scalar of Optax's state as a Python float. If a candidate rounds to it, that candidate."""
    value = np.asarray(value)
    exact = (x for x in candidates if x is not None and np.asarray(plain(x), value.dtype) == value)
    return float(next(exact, value))


def tensor_problem(tensor: Any) -> str | None:
    """Why this is not a tensor that can be read and written here, if it is not."""
    if type(tensor) not in (Tensor, torch.nn.Parameter):
        return f"is a {type(tensor).__name__}; load the run into plain tensors in one process"
    if tensor.is_meta:
        return "is on the meta device, and has no values"
    if tensor.layout != torch.strided or tensor.dtype not in DTYPES:
        found = tensor.dtype if tensor.layout == torch.strided else tensor.layout
        return f"is {found}; only dense float16, bfloat16, float32 and float64 can be moved"
    return None


def memory_problems(tensors: Mapping[str, Tensor]) -> Iterator[str]:
    """Where a write to one entry changes another, which no two entries of JAX's leaves can do."""
    spans = []
    for name, x in tensors.items():
        if not tensor_problem(x) and x.numel():
            if any(size > 1 and not step for size, step in zip(x.shape, x.stride(), strict=True)):
                yield f"{name} is expanded, so its entries share memory; clone it"
            addresses = _addresses(x)
            spans.append(
                (str(x.device), *np.lib.array_utils.byte_bounds(addresses), name, addresses)
            )
    reaching: list[Any] = []  # The earlier tensors that end after this one begins.
    for device, start, end, name, addresses in sorted(spans, key=lambda span: span[:2]):
        reaching = [other for other in reaching if other[0] == device and other[1] > start]
        for *_, first, theirs in reaching:
            if np.shares_memory(theirs, addresses):  # Two columns of a matrix do not.
                yield f"{first} and {name} share memory; tie them as one Parameter"
        reaching.append((device, end, name, addresses))


def _addresses(x: Tensor) -> np.ndarray:
    """An array that lies where the tensor does. That may be on a GPU, so it must not be read."""
    size = x.element_size()
    where = dict(data=(x.data_ptr(), True), strides=tuple(size * step for step in x.stride()))
    layout = dict(version=3, shape=tuple(x.shape), typestr=f"|V{size}", **where)
    return np.asarray(SimpleNamespace(__array_interface__=layout))


def array_problem(array: Any) -> str | None:
    """Why the values of this leaf cannot be read, if they cannot."""
    if isinstance(array, LayerOf):
        return array_problem(array.array)
    if not isinstance(array, jax.Array | np.ndarray | np.generic):
        return f"is a {type(array).__name__}, not an array"
    if isinstance(array, jax.Array):
        if array.is_deleted():
            return "has been deleted or donated"
        if not (array.is_fully_addressable or array.is_fully_replicated):
            return "is spread over several processes; gather it first"
    return None


def loses_bits(leaf: Any, dtype: torch.dtype) -> bool:
    """Whether a cast to this dtype would change a value of a tensor or an array."""
    if leaf.dtype is dtype or (not isinstance(leaf, Tensor) and leaf.dtype == _STORED[dtype]):
        return False
    values = as_numpy(leaf) if isinstance(leaf, Tensor) else fetch(leaf)
    with np.errstate(over="ignore", invalid="ignore"):
        return values.astype(_STORED[dtype]).astype(values.dtype).tobytes() != values.tobytes()


def fetch(array: Any) -> np.ndarray:
    """An array's values. JAX would keep the host's copy for as long as the array lives."""
    if isinstance(array, LayerOf):
        whole, axis = array.array, array.axis
        on_host = not isinstance(whole, jax.Array) or not whole.is_fully_addressable
        # JAX may refuse to slice an axis that is sharded.
        if on_host or whole.sharding.shard_shape(whole.shape)[axis] < whole.shape[axis]:
            return np.asarray(fetch(whole).take(array.index, axis))
        return np.asarray(jax.lax.dynamic_index_in_dim(whole, array.index, axis, keepdims=False))
    if not isinstance(array, jax.Array) or not array.is_fully_addressable:
        return np.asarray(array)
    return np.asarray(jax.device_put(array, may_alias=False))


def as_numpy(tensor: Tensor) -> np.ndarray:
    """The tensor's values. They may still be in its memory."""
    tensor = tensor.detach().cpu()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(jnp.bfloat16)
    return tensor.numpy()


def new_tensor(values: np.ndarray, dtype: torch.dtype) -> Tensor:
    """A tensor on the host with its own copy of the values."""
    tensor = torch.empty(values.shape, dtype=dtype, device="cpu")
    as_numpy(tensor)[...] = values
    return tensor


def new_array(
    values: Any, dtype: np.dtype, sharding: Sharding | None, *, copy: bool | None = True
) -> jax.Array:
    """An array with its own copy of the values. On a CPU `device_put` alone may make none."""
    # Without the wait, copies of many leaves could be in flight at once.
    values = np.array(values, dtype, order="C", copy=copy)
    return jax.device_put(values, sharding).block_until_ready()
