"""Train one network on scikit-learn's digits twice, in Flax and in PyTorch.

Both runs get the same initial weights, batches and optimizer config. This prints their held-out
accuracies and saves their loss curves in one plot.
"""

import functools
from pathlib import Path
from typing import Any, NamedTuple

from _cli import Parser, fail, needs_extra, reading_input

with needs_extra():
    import flax.linen as nn
    import jax
    import numpy as np
    import optax
    import torch
    from _digits import load_split
    from matplotlib.figure import Figure
    from torch.nn.functional import cross_entropy

    import optax_ext
    import torch_ref

BATCH, WIDTH, HESSIAN_EVERY = 64, 128, 10
OPTIMIZERS: dict[str, dict[str, Any]] = {
    "lion": {"learning_rate": 1e-2},
    "prodigy": {"learning_rate": 1.0},
    "adafactor_bv": {"learning_rate": 1e-2},
    "xadam": {"learning_rate": 5e-3},
    "sophia_g": {"learning_rate": 3e-3, "optimizer_kwargs": {"batch_size": BATCH}},
    "sam_adamw": {"learning_rate": 1e-2},
    "adamw": {"learning_rate": 1e-2},
    "adamw_scale": {"learning_rate": 1e-1},
    "sophia": {"learning_rate": 1e-1},
}
DEFAULT = list(OPTIMIZERS)[:6]
ALIASES = {"adafactor": "adafactor_bv", "sophiag": "sophia_g", "sam": "sam_adamw"}
NETWORK = nn.Sequential([nn.Dense(WIDTH), nn.tanh, nn.Dense(10)])


class Task(NamedTuple):
    """All that the two runs share."""

    weights: Any
    images: np.ndarray  # One batch for each step.
    labels: np.ndarray
    keys: np.ndarray  # One for each step, for the labels that Sophia samples.
    test_images: np.ndarray
    test_labels: np.ndarray


class Run(NamedTuple):
    losses: np.ndarray
    accuracy: float


def make_task(steps: int, seed: int) -> Task:
    x, x_test, y, y_test = load_split(seed)
    batches = np.random.default_rng(seed).integers(len(x), size=(steps, BATCH))
    keys = np.asarray(jax.random.split(jax.random.PRNGKey(seed), steps))
    weights = jax.device_get(NETWORK.init(jax.random.key(seed), x[:1]))
    return Task(weights, x[batches], y[batches], keys, x_test, y_test)


def train_flax(config: dict[str, Any], task: Task) -> Run:
    tx = optax_ext.get_optimizer(config)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params: Any, state: Any, x: jax.Array, y: jax.Array, key: jax.Array) -> Any:
        def logits_fn(params: Any) -> Any:
            return NETWORK.apply(params, x)

        def loss_fn(params: Any) -> jax.Array:
            return optax.softmax_cross_entropy_with_integer_labels(logits_fn(params), y).mean()

        if config["optimizer"].startswith("sophia"):
            estimate = functools.partial(optax_ext.gauss_newton_bartlett, logits_fn, params, key)
            state = optax_ext.update_hessian(state, estimate, every=HESSIAN_EVERY)
        loss, grads = jax.value_and_grad(loss_fn)(params)
        # SAM calls grad_fn for its second pass. The other optimizers ignore it.
        updates, state = tx.update(grads, state, params, grad_fn=jax.grad(loss_fn))
        return optax.apply_updates(params, updates), state, loss

    params = jax.tree.map(jax.numpy.array, task.weights)
    state, losses = tx.init(params), []
    for batch in zip(task.images, task.labels, task.keys, strict=True):
        params, state, loss = step(params, state, *batch)
        losses.append(loss)
    guesses = np.asarray(NETWORK.apply(params, task.test_images)).argmax(1)
    return Run(np.array(losses), np.mean(guesses == task.test_labels))


def train_torch(config: dict[str, Any], task: Task) -> Run:
    model = torch.nn.Sequential(
        torch.nn.Linear(64, WIDTH), torch.nn.Tanh(), torch.nn.Linear(WIDTH, 10)
    )
    model.load_state_dict(
        {
            f"{i}.{name}": torch.tensor(task.weights["params"][f"layers_{i}"][flax_name].T)
            for i in (0, 2)
            for name, flax_name in [("weight", "kernel"), ("bias", "bias")]
        }
    )
    optimizer: Any = torch_ref.get_optimizer(model, config)
    scheduler = torch_ref.get_scheduler(optimizer, config)

    def backward(x: np.ndarray, y: Any) -> torch.Tensor:
        loss = cross_entropy(model(torch.tensor(x)), torch.tensor(np.array(y, np.int64)))
        loss.backward()
        return loss.detach()

    losses = []
    for step, (x, y, key) in enumerate(zip(task.images, task.labels, task.keys, strict=True)):
        if config["optimizer"].startswith("sophia") and step % HESSIAN_EVERY == 0:
            # JAX draws these labels only so that both runs see the same ones.
            backward(x, jax.random.categorical(key, model(torch.tensor(x)).detach().numpy()))
            optimizer.update_hessian()
            optimizer.zero_grad()
        closure = functools.partial(backward, x, y)
        losses.append(closure().item())
        if isinstance(optimizer, torch_ref.SAM):
            optimizer.step(closure)
        else:
            optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    guesses = model(torch.tensor(task.test_images)).argmax(1).numpy()
    return Run(np.array(losses), np.mean(guesses == task.test_labels))


def plot(runs: dict[str, tuple[Run, Run]], path: Path) -> None:
    columns = min(len(runs), 3)
    rows = -(-len(runs) // columns)
    figure = Figure(figsize=(1 + 3.4 * columns, 0.4 + 2.7 * rows), layout="constrained")
    for index, (name, pair) in enumerate(runs.items(), 1):
        axes = figure.add_subplot(rows, columns, index, title=name, yscale="log")
        for run, label, width in zip(pair, ["Flax", "PyTorch"], [2.4, 0.7], strict=True):
            axes.plot(run.losses, linewidth=width, label=f"{label}, {run.accuracy:.1%} held out")
        axes.legend(loc="upper right", fontsize="small")
    figure.supxlabel("step")
    figure.supylabel("training loss")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument(
        "names",
        nargs="*",
        metavar="OPTIMIZER",
        help=f"any of {', '.join(OPTIMIZERS)} (the first {len(DEFAULT)})",
    )
    parser.number("--steps", 300, "optimizer steps")
    parser.number("--rate-scale", 1.0, "multiplies each optimizer's learning rate", least=0)
    parser.number("--seed", 0, "for the split, the weights and the batches", least=0)
    parser.add_argument("--plot", type=Path, default="out/digits.png", help="(%(default)s)")
    args = parser.parse_args()
    names = [ALIASES.get(name.lower(), name.lower()) for name in args.names] or DEFAULT
    if unknown := [name for name in names if name not in OPTIMIZERS]:
        fail(f"OPTIMIZER must be one of {', '.join(OPTIMIZERS)}, got {unknown[0]!r}")
    if args.plot.suffix.lower() not in (".png", ".svg", ".pdf") or args.plot.is_dir():
        fail(f"--plot must be a .png, .svg or .pdf file, got {args.plot}")
    with reading_input():
        args.plot.parent.mkdir(parents=True, exist_ok=True)

    torch.set_num_threads(1)  # More threads only slow a network this small.
    task = make_task(args.steps, args.seed)
    schedule = dict(lr_scheduler="cosine", warmup_steps=args.steps // 20, total_steps=args.steps)
    print(f"Accuracy on {len(task.test_labels)} held-out digits after {args.steps} steps")
    print(f"{'optimizer':<14}{'Flax':>8}{'PyTorch':>9}{'largest gap in loss':>21}")
    runs = {}
    for name in dict.fromkeys(names):
        config = {"optimizer": name, "weight_decay": 0.1, **schedule, **OPTIMIZERS[name]}
        config["learning_rate"] *= args.rate_scale
        a, b = runs[name] = train_flax(config, task), train_torch(config, task)
        gap = np.abs(a.losses - b.losses).max()
        print(f"{name:<14}{a.accuracy:>8.1%}{b.accuracy:>9.1%}{gap:>21.1e}", flush=True)
    with reading_input():
        plot(runs, args.plot)
    print(f"Loss curves: {args.plot}")


if __name__ == "__main__":
    main()
