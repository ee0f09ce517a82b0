"""Running one side alone."""

import torch

from parity_tests._optimizer import FlatLayout, TorchRunner, gradient_at, jax_device


def trajectory(runner_class, sides, start, gradients, steps, device="cpu"):
    """Yield the float64 parameters after each step, on gradients at those same parameters."""
    layout = FlatLayout(start)
    place = device if runner_class is TorchRunner else jax_device(torch.device(device))
    runner = runner_class(sides, layout, "float64", place)
    runner.reset(layout.flatten(start))
    for step in range(steps):
        evaluate = gradient_at(gradients, layout, step)
        runner.step(step, evaluate(runner.values()), evaluate)
        yield layout.split(runner.values())
