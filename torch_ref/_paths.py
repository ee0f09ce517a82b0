"""The two ways to run a step: one tensor at a time, or on lists of tensors with foreach kernels.

A row holds one parameter, then its gradient and state. A large row is cut into blocks, and small
ones are gathered into batches of bounded size, so that no temporary grows with the model.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_ref._distributed import is_dtensor, local

Row = tuple[Any, ...]

# Entries in a block. On a CPU it is this many for each thread, and stays in the cache from one
# operation to the next. On an accelerator each kernel outlasts the launch of the next.
CPU_BLOCK, ACCELERATOR_BLOCK = 2**18, 2**24
# No more are counted, or the allocator would map each temporary afresh. PyTorch gives a thread at
# least 2¹⁵ entries, so the largest block still has work for 64.
MOST_THREADS = 8
FOREACH_DEVICES = ("cuda", "xpu", "mtia")
_ORDINARY = (Tensor, torch.nn.Parameter)


def uses_foreach(group: Mapping[str, Any]) -> bool:
    """The group's ``foreach``, or ``torch.optim``'s choice if that is None."""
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
        """Call the group's function on all the rows, followed by ``args``. Return each result.

        Autograd and ``torch.compile`` are always given the per-tensor function, on whole rows.
        """
        if torch.is_grad_enabled() or torch.compiler.is_compiling():
            return [self.per_tensor(*row, *args) for row in rows]
        rows = rows if self.alike else _blocks(rows)
        with _past_autograd(group):
            if uses_foreach(group):
                return list(self._in_batches(rows, args))
            return [self.per_tensor(*row, *args) for row in rows]

    def _in_batches(self, rows: Iterable[Row], args: Row) -> Iterator[Any]:
        batches: dict[Hashable, list[Row]] = {}
        sizes: dict[Hashable, int] = {}
        for row in rows:
            if is_dtensor(row[0]):
                if not (self.by_shard and _sharded_alike(row)):
                    yield self.per_tensor(*row, *args)
                    continue
                row = tuple(map(local, row))
            first = row[0]
            if first.numel() > _batch_size(first):  # Alone in a batch, it would gain nothing.
                yield self.per_tensor(*row, *args)
                continue
            key = first.device, first.dtype, self.alike and self.alike(row)
            size = sizes.get(key, 0) + first.numel()
            if size > _batch_size(first):
                yield self.foreach(*_columns(batches.pop(key)), *args)
                size = first.numel()
            batches.setdefault(key, []).append(row)
            sizes[key] = size
        for batch in batches.values():
            yield self.foreach(*_columns(batch), *args)


def _past_autograd(group: Mapping[str, Any]) -> AbstractContextManager[Any]:
    """Inference mode, which takes a tenth off each operation on a small tensor.

    It is kept from subclasses, ``torch.func``'s tensors and other devices, which may not bear it.
    """
    is_plain = all(type(x) is torch.nn.Parameter and x.is_cpu for x in group["params"])
    return torch.inference_mode() if is_plain else nullcontext()


def _batch_size(tensor: Tensor) -> int:
    """Smaller on a CPU, whose allocator would hand a large batch's memory back each time."""
    return CPU_BLOCK // 4 if tensor.is_cpu else ACCELERATOR_BLOCK


def _blocks(rows: Iterable[Row]) -> Iterator[Row]:
    """The rows, with the large ones cut along their first axis. Scalars go with every block."""
    cpu_block = CPU_BLOCK * min(torch.get_num_threads(), MOST_THREADS)
    for row in rows:
        first = row[0]
        size = cpu_block if first.is_cpu else ACCELERATOR_BLOCK
        if first.numel() <= size or type(first) not in _ORDINARY:
            yield row
            continue
        length = max(1, size * len(first) // first.numel())
        for start in range(0, len(first), length):
            block = slice(start, start + length)
            yield tuple(x[block] if isinstance(x, Tensor) and x.ndim else x for x in row)


def _sharded_alike(row: Row) -> bool:
    """Whether this rank holds the same entries of each tensor, and their whole values."""
    layouts = {(x.device_mesh, x.placements) for x in row if is_dtensor(x)}
    return len(layouts) == 1 and not any(how.is_partial() for how in row[0].placements)


def _columns(rows: Sequence[Row]) -> Iterator[list[Any]]:
    return map(list, zip(*rows, strict=True))
