"""Check a port of a PyTorch recipe to Optax: first with a mistake in it, then mended.

python examples/check_your_pair.py
optax-parity check examples/check_your_pair.py:mended
"""

from pathlib import Path

from _cli import Parser, needs_extra, reading_input

with needs_extra():
    import optax
    import torch

from parity_tests import Pair, compare

RATE, WARMUP = 1e-3, 20


def recipe(params: list[torch.nn.Parameter]) -> tuple[torch.optim.Optimizer, object]:
    optimizer = torch.optim.AdamW(params, lr=RATE, weight_decay=0.1)
    return optimizer, torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda t: min(1, (t + 1) / WARMUP)
    )


# The mistake: this warm-up starts at zero, and PyTorch's is one step further on.
first_try = optax.adamw(optax.linear_schedule(0, RATE, WARMUP), weight_decay=0.1)
second_try = optax.adamw(optax.linear_schedule(RATE / WARMUP, RATE, WARMUP - 1), weight_decay=0.1)

mistaken, mended = Pair(recipe, first_try), Pair(recipe, second_try)


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("--plot", type=Path, default=Path("out/check_your_pair.png"))
    plot = parser.parse_args().plot

    report = compare(recipe, first_try)
    print(f"First try:\n{report}\n")
    with needs_extra(), reading_input():
        report.save_plot(plot)
    print(f"Mended:\n{compare(recipe, second_try)}\n\nThe plot of the first try is in {plot}")


if __name__ == "__main__":
    main()
