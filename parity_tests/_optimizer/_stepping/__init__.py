"""Step a PyTorch optimizer and an Optax transformation."""

from ._devices import jax_device
from ._runners import OptaxRunner, Sides, TorchRunner, gradient_at
from ._torch_objects import optimizers_and_schedulers, step_scheduler

__all__ = [
    "OptaxRunner",
    "Sides",
    "TorchRunner",
    "gradient_at",
    "jax_device",
    "optimizers_and_schedulers",
    "step_scheduler",
]
