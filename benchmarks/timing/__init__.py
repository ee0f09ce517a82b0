"""Timing optimizers' steps, in the same way on a CPU and on a GPU.

A **contender** is one implementation of a step, such as ours, stock Optax's or a PyTorch kernel.
`JaxSide` and `TorchSide` make contenders on one model, and `measure` lets them take turns.
`time_optimizer` does all of that for one optimizer.
"""

from ._clock import ADD_TRAFFIC, Contender, Figures, measure
from ._driver import Sides, time_optimizer
from ._jax_side import JaxSide
from ._kernels import installed, kernels
from ._models import GROWTH, MATRICES, MODELS, OTHERS, QUICK, Model, Shape
from ._torch_side import TorchSide, eager, wait

__all__ = [
    "ADD_TRAFFIC",
    "GROWTH",
    "MATRICES",
    "MODELS",
    "OTHERS",
    "QUICK",
    "Contender",
    "Figures",
    "JaxSide",
    "Model",
    "Shape",
    "Sides",
    "TorchSide",
    "eager",
    "installed",
    "kernels",
    "measure",
    "time_optimizer",
    "wait",
]
