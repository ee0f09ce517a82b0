"""Running one side alone."""

from parity_tests._optimizer._problem import Packing
from parity_tests._optimizer._runners import gradient_at


def trajectory(runner_class, sides, start, gradients, steps):
    """Yield the float64 parameters after each step, on gradients at those same parameters."""
    packing = Packing(start)
    runner = runner_class(sides, packing, "float64")
    runner.reset(packing.flatten(start))
    for step in range(steps):
        evaluate = gradient_at(gradients, packing, step)
        runner.step(step, evaluate(runner.values()), evaluate)
        yield packing.split(runner.values())
