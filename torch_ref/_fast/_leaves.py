"""A group's leaves, in the pieces that are quickest to step.

A large leaf is cut into blocks, and with ``foreach`` small ones are gathered into batches of
bounded size, so that no temporary grows with the model.
"""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_ref._distributed import is_dtensor, local
from torch_ref._fast._arithmetic import WIDE, Scalar, wide
from torch_ref._fast._lists import TensorList
from torch_ref._rounding import is_stochastic, round_

Leaf = tuple[Any, ...]

# Entries in a block. On a CPU it is this many for each thread, and stays in the cache from one
# operation to the next. On an accelerator each kernel outlasts the launch of the next.
CPU_BLOCK, ACCELERATOR_BLOCK = 2**18, 2**24
# No more are counted, or the allocator would map each temporary afresh. PyTorch gives a thread at
# least 2¹⁵ entries, so the largest block still has work for 64.
MOST_THREADS = 8
FOREACH_DEVICES = ("cuda", "xpu", "mtia")
_ORDINARY = (Tensor, torch.nn.Parameter)


@dataclass
class Leaves:
    """It yields pieces of leaves, with g in at least float32 and a narrower θ as ``HalfWeights``.

    Attributes:
        leaves: The whole leaves. Entries that are not tensors are passed on as they are.
        group: Its ``params``, ``foreach`` and ``rounding`` are read.
        step: The step's number, which seeds the rounding. None takes each leaf's last entry.
        by_shard: The step may be given this rank's part of a ``DTensor``.
        whole: The step takes means over a leaf. So none is cut, a batch is stacked along a new
            first axis, and g keeps its dtype, since a copy of it could be large.
    """

    leaves: Iterable[Leaf]
    group: Mapping[str, Any]
    step: Scalar | None = None
    by_shard: bool = True
    whole: bool = False

    def __iter__(self) -> Iterator[Leaf]:
        for leaf in regrouped(self.leaves, self.group, self.by_shard, self.whole):
            theta, g = leaf[:2]
            if theta.dtype not in WIDE:
                n = leaf[-1] if self.step is None else self.step
                theta = HalfWeights(theta, g, n if is_stochastic(theta.dtype, self.group) else None)
            yield theta, g if self.whole else wide(g), *leaf[2:]


class HalfWeights:
    """A θ in half precision, with what seeds its rounding. With no n, it rounds to the nearest."""

    def __init__(self, weights: Any, grad: Any, n: Any) -> None:
        self.weights, self.grad, self.n, self.dtype = weights, grad, n, weights.dtype

    def float(self) -> Tensor:
        return self.weights.float()

    def store_(self, target: Any, spare: Tensor) -> None:
        """θ ← target. It overwrites the target, and a spare tensor like it."""
        weights, n = self.weights, self.n
        if n is None:
            weights.copy_(target)
        elif not isinstance(weights, TensorList):
            round_(weights, target, self.grad, n, spare)
        else:  # No foreach kernel works on bits.
            sizes = [x.numel() for x in weights.tensors]
            if isinstance(n, TensorList):
                n = list(zip(n.tensors, sizes, strict=True))
            joined, target = weights.joined(), target.joined()
            round_(joined, target, self.grad.joined(), n, torch.empty_like(target))
            weights.copy_(list(map(Tensor.view_as, joined.split(sizes), weights.tensors)))


def without_autograd(groups: Sequence[Mapping[str, Any]]) -> AbstractContextManager[Any]:
    """Inference mode, which takes a tenth off each operation on a small tensor.

    It is kept from subclasses, ``torch.func``'s tensors and other devices, which may not bear it,
    and from a capturable step, which keeps a tensor that it makes.
    """
    if torch.is_grad_enabled() or torch.compiler.is_compiling():
        return nullcontext()
    is_plain = all(type(x) is torch.nn.Parameter and x.is_cpu for g in groups for x in g["params"])
    keeps = any(group.get("capturable") for group in groups)
    return torch.inference_mode() if is_plain and not keeps else nullcontext()


def regrouped(
    leaves: Iterable[Leaf], group: Mapping[str, Any], by_shard: bool, whole: bool = False
) -> Iterator[Leaf]:
    """The blocks and batches. Autograd and ``torch.compile`` are given the leaves as they are."""
    if torch.is_grad_enabled() or torch.compiler.is_compiling():
        yield from leaves
        return
    leaves = leaves if whole else _blocks(leaves)
    if not _uses_foreach(group):
        yield from leaves
        return
    for batch in _batches(leaves, by_shard and not whole):
        if len(batch) == 1 or (whole and batch[0][0].ndim == 0):
            yield from batch
            continue
        columns = list(zip(*batch, strict=True))
        gather = torch.stack if whole else TensorList
        leaf: Leaf = tuple(gather(xs) if isinstance(xs[0], Tensor) else xs[0] for xs in columns)
        yield leaf
        if whole:  # The step has changed the stacks, which are copies. It never changes g.
            for xs, stack in zip(columns[:1] + columns[2:], leaf[:1] + leaf[2:], strict=True):
                if isinstance(stack, Tensor):
                    torch._foreach_copy_(xs, stack.unbind())


def _uses_foreach(group: Mapping[str, Any]) -> bool:
    """The group's ``foreach``, or ``torch.optim``'s choice if that is None."""
    if (chosen := group.get("foreach")) is not None:
        return chosen
    return all(
        param.device.type in FOREACH_DEVICES and (type(param) in _ORDINARY or is_dtensor(param))
        for param in group["params"]
    )


def _blocks(leaves: Iterable[Leaf]) -> Iterator[Leaf]:
    """The leaves, with the large ones cut along their first axis. Scalars go with every block."""
    threads = min(torch.get_num_threads(), MOST_THREADS)
    for leaf in leaves:
        first = leaf[0]
        size, most = first.numel(), CPU_BLOCK if first.is_cpu else ACCELERATOR_BLOCK
        if size <= most or type(first) not in _ORDINARY:
            yield leaf
            continue
        if first.is_cpu:  # With four blocks or more, the temporaries stay smaller than the leaf.
            most = min(most * threads, max(most, size // 4))
        length = max(1, most * len(first) // size)
        for start in range(0, len(first), length):
            block = slice(start, start + length)
            yield tuple(x[block] if isinstance(x, Tensor) and x.ndim else x for x in leaf)


def _batches(leaves: Iterable[Leaf], by_shard: bool) -> Iterator[list[Leaf]]:
    """Leaves that agree in their device, their dtypes and every entry that is not a tensor."""
    batches: dict[Hashable, list[Leaf]] = {}
    sizes: dict[Hashable, int] = {}
    for leaf in leaves:
        if is_dtensor(leaf[0]):
            if not (by_shard and _sharded_alike(leaf)):
                yield [leaf]
                continue
            leaf = tuple(map(local, leaf))
        first = leaf[0]
        size, most = first.numel(), _batch_size(first)
        if size > most:
            yield [leaf]
            continue
        key = first.device, *[x.dtype if isinstance(x, Tensor) else x for x in leaf]
        if sizes.get(key, 0) + size > most:
            yield batches.pop(key)
            del sizes[key]
        batches.setdefault(key, []).append(leaf)
        sizes[key] = sizes.get(key, 0) + size
    yield from batches.values()


def _batch_size(tensor: Tensor) -> int:
    """Smaller on a CPU, whose allocator would hand a large batch's memory back each time."""
    return CPU_BLOCK // 4 if tensor.is_cpu else ACCELERATOR_BLOCK


def _sharded_alike(leaf: Leaf) -> bool:
    """Whether this rank holds the same entries of each tensor, and their whole values."""
    layouts = {(x.device_mesh, x.placements) for x in leaf if is_dtensor(x)}
    return len(layouts) == 1 and not any(how.is_partial() for how in leaf[0].placements)
