"""Running one side alone."""

import torch

from parity_tests._optimizer._lanes import jax_device
from parity_tests._optimizer._problem import Packing
from parity_tests._optimizer._runners import TorchRunner, gradient_at


def trajectory(runner_class, sides, start, gradients, steps, device="cpu"):
    """Yield the float64 parameters after each step, on gradients at those same parameters."""
    packing = Packing(start)
    place = device if runner_class is TorchRunner else jax_device(torch.device(device))
    runner = runner_class(sides, packing, "float64", place)
    runner.reset(packing.flatten(start))
    for step in range(steps):
        evaluate = gradient_at(gradients, packing, step)
        runner.step(step, evaluate(runner.values()), evaluate)
        yield packing.split(runner.values())
