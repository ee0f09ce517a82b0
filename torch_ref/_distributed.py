"""Sums over ranks, and what the optimizers need to know about ``DTensor``."""

import math
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeGuard

import torch
import torch.distributed as dist
from torch import Tensor

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def is_dtensor(tensor: Tensor) -> "TypeGuard[DTensor]":
    return hasattr(tensor, "device_mesh")  # Importing the class would slow every start-up.


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a ``DTensor``; any other tensor as it is."""
    return tensor.to_local() if is_dtensor(tensor) else tensor


def gathered(tensor: Tensor) -> Tensor:
    """The whole value of a ``DTensor``; any other tensor as it is."""
    return tensor.full_tensor() if is_dtensor(tensor) else tensor


def sharded_like(whole: Tensor, like: "DTensor") -> Tensor:
    """Split a tensor that every rank holds, with no communication."""
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None)


def sharded_vector(whole: Tensor, like: "DTensor") -> Tensor:
    """Split a vector that every rank holds, over the ranks that ``like`` is split over."""
    from torch.distributed.tensor import Shard, distribute_tensor

    placements = [how if how.is_replicate() else Shard(0) for how in like.placements]
    return distribute_tensor(whole, like.device_mesh, placements, src_data_rank=None).clone()


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def has_flat_shards(groups: Iterable[Mapping[str, Any]]) -> bool:
    """Whether FSDP1 has flattened the parameters. Its shards are plain tensors."""
    params = (param for group in groups for param in group["params"])
    return world_size() > 1 and any(hasattr(param, "_fsdp_flattened") for param in params)


def refuse_flat_shards(what: str, groups: Iterable[Mapping[str, Any]]) -> None:
    if has_flat_shards(groups):
        raise TypeError(
            f"params must not be the flat shards of FullyShardedDataParallel, since {what} would "
            "cover one shard only. Shard the model with torch.distributed.fsdp.fully_shard"
        )


def copies(tensor: Tensor) -> float:
    """How many ranks hold each entry, taking a plain tensor to be replicated."""
    if not is_dtensor(tensor):
        return world_size()
    axes = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
    return world_size() / math.prod(size for size, how in axes if not how.is_replicate())


def sum_over_ranks(values: Tensor) -> Tensor:
    """Add each value over all ranks in float64, on a device that the backend serves."""
    if world_size() == 1:
        return values
    devices = [entry.partition(":")[0] for entry in dist.get_backend_config().split(",")]
    sums = values.to("cpu" if "cpu" in devices else devices[0], torch.float64, copy=True)
    dist.all_reduce(sums)
    return sums
