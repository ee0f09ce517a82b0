"""Fine-tune GPT-2 in PyTorch, and move the run to Flax half way.

One process trains in PyTorch, saves a checkpoint half way, and trains on. A second loads the
checkpoint, moves it to Flax NNX and trains the second half again: once with the moved optimizer
state, and once with the weights alone. The text is Python's language reference.
"""

import argparse
import functools
import resource
import subprocess
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from _cli import Parser, fail, reading_input

try:
    import jax
    import numpy as np
    import optax
    import torch
    from _gpt2 import GPT2
    from flax import nnx
    from matplotlib.figure import Figure
    from transformers import AutoConfig, AutoTokenizer, GPT2LMHeadModel
    from transformers.pytorch_utils import Conv1D

    from optax_ext import interop
except ModuleNotFoundError as error:
    fail(f"needs {str(error.name).partition('.')[0]}: pip install 'optax-ext[hub]'")

BATCH, LENGTH = 2, 48
RENAME = {
    "transformer": "",
    "c_attn": ("query", "key", "value"),
    "attn.c_proj": "attn.out",
    "mlp.c_fc": "up",
    "mlp.c_proj": "down",
}
LAYOUTS = {Conv1D: (0, 1)}  # Unlike Linear's, its weight is (in, out) already.


def make_optimizer(model: torch.nn.Module, steps: int) -> tuple[Any, Any]:
    matrices = [p for p in model.parameters() if p.ndim > 1]
    vectors = [p for p in model.parameters() if p.ndim == 1]
    groups: list[dict[str, Any]] = [{"params": matrices}, {"params": vectors, "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(groups, 2e-4, weight_decay=0.1)
    return optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 3 * steps)


def in_pytorch(args: argparse.Namespace) -> None:
    with reading_input():
        args.out.mkdir(parents=True, exist_ok=True)
        if (kind := AutoConfig.from_pretrained(args.model).model_type) != "gpt2":
            raise ValueError(f"--model must be a GPT-2, got a {kind}")
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        model = GPT2LMHeadModel.from_pretrained(args.model).eval()  # No dropout: it is random.
    text = np.array(tokenizer(" ".join(" ".join(topics.values()).split()), verbose=False).input_ids)
    starts = np.random.default_rng(0).integers(len(text) - LENGTH, size=(2 * args.steps, BATCH, 1))
    batches = text[starts + np.arange(LENGTH + 1)]

    optimizer, scheduler = make_optimizer(model, args.steps)
    losses = []
    for step, tokens in enumerate(torch.from_numpy(batches)):
        if step == args.steps:
            states = [x.state_dict() for x in (model, optimizer, scheduler)]
            torch.save(states, args.out / "checkpoint.pt")
        logits = model(tokens[:, :-1]).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    np.savez(args.out / "pytorch.npz", batches=batches, losses=losses)


def move(args: argparse.Namespace, half: int) -> tuple[Any, interop.Run]:
    """Load the checkpoint as PyTorch would, and move it. PyTorch's objects are freed on return."""
    config = AutoConfig.from_pretrained(args.model)
    model = GPT2LMHeadModel(config)
    optimizer, scheduler = make_optimizer(model, half)
    states = torch.load(args.out / "checkpoint.pt")
    for target in (model, optimizer, scheduler):
        target.load_state_dict(states.pop(0))

    sizes = config.vocab_size, config.n_positions, config.n_embd, config.n_head, config.n_layer
    graph, like = nnx.split(nnx.eval_shape(lambda: GPT2(*sizes, nnx.Rngs(0))))
    start = time.process_time()
    run = interop.to_optax(
        model, optimizer, scheduler=scheduler, like=like, rename=RENAME, layouts=LAYOUTS
    )
    size = sum(x.nbytes for x in jax.tree.leaves((run.params, run.opt_state))) / 1e9
    print(f"to_optax: {time.process_time() - start:.1f} CPU seconds for {size:.2f} GB")
    (args.out / "mapping.txt").write_text(f"{run}\n", encoding="utf-8")
    return graph, run


def in_flax(args: argparse.Namespace) -> None:
    with reading_input():
        saved = np.load(args.out / "pytorch.npz")
        half = len(saved["losses"]) // 2
        graph, run = move(args, half)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params: Any, state: Any, tokens: jax.Array) -> tuple[Any, Any, jax.Array]:
        loss, grads = jax.value_and_grad(lambda p: nnx.merge(graph, p).loss(tokens))(params)
        updates, state = run.tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    def train(params: Any, state: Any) -> np.ndarray:
        losses = []
        for tokens in saved["batches"][half:]:
            params, state, loss = step(params, state, tokens)
            losses.append(float(loss))
        return np.array(losses)

    weights = jax.tree.map(jax.numpy.copy, run.params)
    moved = train(run.params, run.opt_state)
    runs = {"Flax, moved": moved, "Flax, weights only": train(weights, run.tx.init(weights))}
    for name, losses in runs.items():
        gap = np.abs(losses - saved["losses"][half:]).max()
        print(f"{name}: the loss is within {gap:.1e} of PyTorch's")
    plot(saved["losses"], runs, args.out / "loss.png")


def plot(stayed: np.ndarray, runs: dict[str, np.ndarray], path: Path) -> None:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2)
    later = np.arange(len(stayed) // 2, len(stayed))
    left.plot(stayed, color="black", label="PyTorch")
    for (name, losses), style in zip(runs.items(), ("C0o", "C1x"), strict=True):
        left.plot(later, losses, style, fillstyle="none", label=name)
        right.plot(later, np.abs(losses - stayed[later]), f"{style}-", fillstyle="none")
    left.axvline(later[0], color="grey", linestyle=":", label="checkpoint")
    left.set(xlabel="step", ylabel="training loss")
    right.set_yscale("symlog", linthresh=1e-6)
    right.set(xlabel="step", ylabel="distance from PyTorch's loss", ylim=(0, 1))
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path, dpi=110)
    print(f"Wrote {path}")


def peak_memory() -> float:
    """Of this process, in GB."""
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


def main() -> None:
    stages = {"pytorch": in_pytorch, "flax": in_flax}
    parser = Parser(__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.number("--steps", 12, "steps before the move, and as many after it")
    parser.add_argument("--out", type=Path, default=Path("out/move_gpt2"), help="needs about 1 GB")
    parser.add_argument("--stage", choices=stages, help="run only one of the two processes")
    args = parser.parse_args()
    if args.stage is None:
        for stage in stages:
            if status := subprocess.call([sys.executable, *sys.argv, "--stage", stage]):
                raise SystemExit(status)
        return
    stages[args.stage](args)
    print(f"{args.stage}: {time.process_time():.0f} CPU seconds, {peak_memory():.2f} GB at peak")


if __name__ == "__main__":
    main()
