"""Running one side alone."""

from parity_tests._optimizer._flat import FlatLayout
from parity_tests._optimizer._stepping import gradient_at


def trajectory(runner_class, sides, start, gradients, steps, device="cpu"):
    """Yield the float64 parameters after each step, on gradients at those same parameters."""
    layout = FlatLayout({name: leaf.shape for name, leaf in start.items()})
    runner = runner_class(sides, layout, "float64", device)
    runner.reset(layout.flatten(start))
    for step in range(1, steps + 1):
        evaluate = gradient_at(gradients, layout, step)
        runner.step(step, evaluate(runner.values()), evaluate)
        yield layout.split(runner.values())
