"""The twin in `optax_ext.torch_optim` that would mend a mismatch."""

import jax
import torch

from optax_ext import torch_optim

from ._stepping import Runners


def twin_to_suggest(runners: Runners) -> str | None:
    """Return the name of a stock PyTorch optimizer's twin, unless the Optax side uses it."""
    kind, *others = (type(optimizer) for optimizer in runners.torch.optimizers)
    name = kind.__name__.lower()
    is_stock = name in torch_optim.__all__ and kind is getattr(torch.optim, kind.__name__, None)
    if others or not is_stock:
        return None
    own = jax.eval_shape(getattr(torch_optim, name)().init, jax.ShapeDtypeStruct((2, 2), "float32"))
    nodes = jax.tree.leaves(runners.optax.state, is_leaf=lambda node: type(node) is type(own))
    return None if type(own) in map(type, nodes) else f"{torch_optim.__name__}.{name}"
