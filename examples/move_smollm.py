"""Fine-tune SmolLM2 with the Hugging Face Trainer, and move the run to scanned Flax half way.

One process trains under the Trainer, which saves a checkpoint half way and trains on. A second
moves that folder to Flax NNX and trains the second half again: once with the moved optimizer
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
    import accelerate  # noqa: F401  The Trainer needs it.
    import jax
    import numpy as np
    import optax
    import torch
    import transformers
    from _llama import Llama
    from flax import nnx
    from matplotlib.figure import Figure

    from optax_ext import interop
except ModuleNotFoundError as error:
    fail(f"needs {str(error.name).partition('.')[0]}: pip install 'optax-ext[hub]'")

ACCUMULATION, LENGTH = 2, 32  # A batch is one sequence.


def abstract_llama(name: str | Path) -> tuple[Any, Any]:
    """The NNX model's graph, and the shapes of its parameters."""
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    return nnx.split(nnx.eval_shape(lambda: Llama(config, nnx.Rngs(0))))


class SaveOnce(transformers.TrainerCallback):
    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_save = state.global_step == state.max_steps // 2


def in_pytorch(args: argparse.Namespace) -> None:
    with reading_input():
        args.out.mkdir(parents=True, exist_ok=True)
        abstract_llama(args.model)  # Refuses a model that the second half could not follow.
        tokenizer = transformers.AutoTokenizer.from_pretrained(args.model, trust_remote_code=False)
        model = transformers.LlamaForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    text = np.array(tokenizer(" ".join(" ".join(topics.values()).split()), verbose=False).input_ids)
    shape = 2 * args.steps, ACCUMULATION, 1
    starts = np.random.default_rng(0).integers(len(text) - LENGTH, size=shape)
    batches = text[starts + np.arange(LENGTH)]

    recipe = transformers.TrainingArguments(
        str(args.out),
        max_steps=2 * args.steps,
        learning_rate=2e-4,
        lr_scheduler_type="cosine",
        warmup_steps=0.25,
        weight_decay=0.1,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=ACCUMULATION,
        train_sampling_strategy="sequential",
        logging_steps=1,
        use_cpu=True,
    )
    rows = [{"input_ids": row, "labels": row} for row in batches.reshape(-1, LENGTH)]
    trainer = transformers.Trainer(model, recipe, train_dataset=rows, callbacks=[SaveOnce()])
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    np.savez(args.out / "pytorch.npz", batches=batches, losses=losses)


def in_flax(args: argparse.Namespace) -> None:
    with reading_input(), np.load(args.out / "pytorch.npz") as file:
        saved = dict(file)
        half = len(saved["losses"]) // 2
        folder = args.out / f"checkpoint-{half}"
        graph, like = abstract_llama(folder)
        start = time.process_time()
        run = interop.from_trainer(folder, like=like, stack={"layers": 0})
    size = sum(x.nbytes for x in jax.tree.leaves((run.params, run.opt_state))) / 1e9
    print(f"from_trainer: {time.process_time() - start:.1f} CPU seconds for {size:.2f} GB")
    (args.out / "mapping.txt").write_text(f"{run}\n", encoding="utf-8")

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params: Any, state: Any, tokens: jax.Array) -> tuple[Any, Any, jax.Array]:
        """Here the accumulated batches fit in memory together, so they are taken as one."""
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
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M", help="a Llama's name or folder"
    )
    parser.number("--steps", 8, "steps before the move, and as many after it")
    parser.add_argument(
        "--out", type=Path, default=Path("out/move_smollm"), help="needs about 2 GB"
    )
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
