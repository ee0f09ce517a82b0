"""The two ways to run a step: one tensor at a time, or on lists of tensors with foreach kernels.

A row holds one parameter, then its gradient and state. A large row is cut into blocks, and small
ones are gathered into batches of bounded size, so that no temporary grows with the model.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_ref._distributed import is_dtensor, local

Row = tuple[Any, ...]

# Entries in a block. On a CPU it stays in the cache from one operation to the next, and on an
# accelerator each kernel outlasts the launch of the next.
CPU_BLOCK, ACCELERATOR_BLOCK = 2**18, 2**24
FOREACH_DEVICES = ("cuda", "xpu", "mtia")
_ORDINARY = (Tensor, torch.nn.Parameter)


def uses_foreach(group: Mapping[str, Any]) -> bool:
    """The group's ``foreach``, or ``torch.optim``'s choice if that is None.

    Autograd and ``torch.compile`` are always given the per-tensor function.
    """
    if group.get("differentiable") or torch.compiler.is_compiling():
        return False
    if (chosen := group.get("foreach")) is not None:
        return chosen
    return all(
        param.device.type in FOREACH_DEVICES and (type(param) in _ORDINARY or is_dtensor(param))
        for param in group["params"]
    )


@dataclass(frozen=True)
class Paths:
    """One computation, written twice.

    Attributes:
        per_tensor: Takes a row's entries.
        foreach: Takes a list for each entry, from rows of one device and dtype.
        by_shard: ``foreach`` may be given this rank's part of a ``DTensor``.
        alike: If given, no row is cut, and those of a batch agree in this function of a row.
    """

    per_tensor: Callable[..., Any]
    foreach: Callable[..., Any]
    by_shard: bool = True
    alike: Callable[[Row], Hashable] | None = None

    def run(self, rows: Iterable[Row], group: Mapping[str, Any], *args: Any) -> list[Any]:
        """Call the group's function on all the rows, followed by ``args``. Return each result."""
        if uses_foreach(group):
            return list(self._in_batches(rows, args))
        whole = self.alike or torch.is_grad_enabled() or torch.compiler.is_compiling()
        return [self.per_tensor(*row, *args) for row in (rows if whole else _blocks(rows))]

    def _in_batches(self, rows: Iterable[Row], args: Row) -> Iterator[Any]:
        batches: dict[Hashable, list[Row]] = {}
        sizes: dict[Hashable, int] = {}
        for row in rows if self.alike else _blocks(rows):
            if is_dtensor(row[0]):
                if not (self.by_shard and _sharded_alike(row)):
                    yield self.per_tensor(*row, *args)
                    continue
                row = tuple(map(local, row))
            first = row[0]
            key = first.device, first.dtype, self.alike and self.alike(row)
            size = sizes.get(key, 0) + first.numel()
            if size > _batch_size(first) and key in batches:
                yield self.foreach(*_columns(batches.pop(key)), *args)
                size = first.numel()
            batches.setdefault(key, []).append(row)
            sizes[key] = size
        for batch in batches.values():
            yield self.foreach(*_columns(batch), *args)


def _block_size(tensor: Tensor) -> int:
    return CPU_BLOCK if tensor.is_cpu else ACCELERATOR_BLOCK


def _batch_size(tensor: Tensor) -> int:
    """Smaller on a CPU, whose allocator would hand a large batch's memory back each time."""
    return CPU_BLOCK // 4 if tensor.is_cpu else ACCELERATOR_BLOCK


def _blocks(rows: Iterable[Row]) -> Iterator[Row]:
    """The rows, with the large ones cut along their first axis. Scalars go with every block."""
    for row in rows:
        first = row[0]
        if first.numel() <= _block_size(first) or type(first) not in _ORDINARY:
            yield row
            continue
        length = max(1, _block_size(first) * len(first) // first.numel())
        for start in range(0, len(first), length):
            block = slice(start, start + length)
            yield tuple(x[block] if isinstance(x, Tensor) and x.ndim else x for x in row)


def _sharded_alike(row: Row) -> bool:
    """Whether this rank holds the same entries of each tensor, and their whole values."""
    layouts = {(x.device_mesh, x.placements) for x in row if is_dtensor(x)}
    return len(layouts) == 1 and not any(how.is_partial() for how in row[0].placements)


def _columns(rows: Sequence[Row]) -> Iterator[list[Any]]:
    return map(list, zip(*rows, strict=True))
