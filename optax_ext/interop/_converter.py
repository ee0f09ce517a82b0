"""Running a port's own converter on copies of a PyTorch model."""

import copy
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor, nn

from optax_ext._core import PyTree, by_path, dotted, unbox
from optax_ext._mapping import Fill, Trace, Tracer
from optax_ext._runs import is_weight, only_weights

from ._arrays import tensor_problem
from ._describe import check_module, describe

Split = Callable[[Any], tuple[PyTree, PyTree]]  # A JAX model's parameters and running statistics.


def is_converter(x: Any) -> bool:
    """Whether this is a function. Models can be called too."""
    packages = {cls.__module__.partition(".")[0] for cls in type(x).__mro__}
    return callable(x) and packages.isdisjoint(("flax", "torch")) and jax.tree_util.all_leaves([x])


def trees_of(model: Any) -> tuple[PyTree, PyTree]:
    """What a move takes as `like` and as `buffers`."""
    if (nnx := sys.modules.get("flax.nnx")) and isinstance(model, nnx.Module):
        return nnx.state(model, nnx.Param), nnx.state(model, nnx.BatchStat) or None
    return jax.tree.map(lambda x: x if is_weight(x) else None, only_weights(model)), None


def run_converter(convert: Any, model: nn.Module, split: Split = trees_of) -> tuple[Any, Trace]:
    """The converted model, and where the converter puts each weight."""
    check_module(model)
    tensors: dict[str, Tensor] = dict([*model.named_parameters(), *model.named_buffers()])
    for name, x in model.named_parameters():
        if fault := tensor_problem(x):
            raise ValueError(f"the converter cannot be given {name}, which {fault}")
    specs = [x for x in describe(model, run_norms=False) if x.name == x.first_name]

    def converted(fill: Fill) -> Any:
        # `deepcopy` takes these in place of the originals. It refuses the result of an operation.
        held = (x for module in model.modules() for x in vars(module).values())
        memo = {id(x): x.detach().clone() for x in held if isinstance(x, Tensor)}
        for spec in specs:
            x = tensors[spec.name]
            new = x.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
            if (values := fill(spec)) is not None:
                new.view(-1).copy_(torch.as_tensor(values, device="cpu"))
            memo[id(x)] = new if spec.is_buffer else nn.Parameter(new, x.requires_grad)
        return convert(copy.deepcopy(model, memo))

    def arrays(fill: Fill) -> dict[str, np.ndarray]:
        try:
            result = converted(fill)
        except Exception as error:
            error.add_note("The converter was run on made-up weights, to see where each goes.")
            raise
        if not any(map(is_weight, jax.tree.leaves(result))):
            found = type(result).__name__
            raise TypeError(
                f"the converter must return a JAX model or a tree of arrays, got {found}"
            )
        params, statistics = split(result)
        leaves = by_path(params) | by_path(statistics)
        known = set(map(id, leaves.values()))
        leaves = {k: x for k, x in by_path(result).items() if id(x) not in known} | leaves
        return {path: np.array(x) for path, x in leaves.items() if _has_values(x)}

    found = Tracer(specs, arrays).trace()
    result = converted(lambda _: None)  # Last, since a converter may refill one model.
    for path, leaf in jax.tree.leaves_with_path(unbox(split(result)[0])):
        # Modules of Equinox and penzai keep numbers, such as attention's scale, among the weights.
        if not leaf.shape and path and not isinstance(path[-1], jax.tree_util.DictKey):
            found.constants.append(dotted(path))
    return result, found


def _has_values(leaf: Any) -> bool:
    is_array = isinstance(leaf, jax.Array | np.ndarray | np.generic)
    kinds = (jnp.floating, jnp.integer)
    return type(leaf) is float or (is_array and any(jnp.issubdtype(leaf.dtype, x) for x in kinds))
