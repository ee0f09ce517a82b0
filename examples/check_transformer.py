"""Check a fine-tuning recipe on the real gradients of a pretrained transformer.

The model learns to embed two halves of a sentence close together, with AdamW, a warm-up, no
decay on biases and norms, and dropout on. Exits 1 if the Optax port differs. Needs the `hub` extra.
"""

import pydoc_data.topics
import re
import sys
import time
from pathlib import Path
from typing import Any

from _cli import Parser, fail, reading_input

try:
    import optax
    import torch
    import transformers
except ModuleNotFoundError as error:
    fail(f"needs {error.name}: pip install 'optax-ext[hub]'")

from parity_tests import compare

RATE, DECAY, WARMUP, BATCH_SIZE = 2e-5, 0.01, 3, 8


def sentence_halves(path: Path | None) -> list[tuple[str, str]]:
    """Cut up a text file, or else the language reference that comes with Python."""
    text = path.read_text("utf-8-sig") if path else " ".join(pydoc_data.topics.topics.values())
    sentences = [sentence.split() for sentence in re.split(r"(?<=[.?!])\s", text)]
    halves = [
        (" ".join(words[: len(words) // 2]), " ".join(words[len(words) // 2 :]))
        for words in sentences
        if len(words) >= 8
    ]
    if len(halves) < BATCH_SIZE:
        raise ValueError(f"{path} needs at least {BATCH_SIZE} sentences of 8 words or more")
    return halves


def contrastive_loss(model: Any, batch: Any) -> torch.Tensor:
    """Each first half has to pick its second half out of the batch."""
    hidden = model(**batch).last_hidden_state
    pooled = (hidden * batch["attention_mask"].unsqueeze(-1)).sum(1)
    embeddings = torch.nn.functional.normalize(pooled)
    scores = 20 * embeddings[0::2] @ embeddings[1::2].T
    return torch.nn.functional.cross_entropy(scores, torch.arange(len(scores)))


def decays(params: dict[str, Any]) -> dict[str, bool]:
    return {name: leaf.ndim >= 2 for name, leaf in params.items()}


def recipe(params: dict[str, torch.nn.Parameter]) -> tuple[torch.optim.Optimizer, object]:
    mask = decays(params)
    groups = [
        {"params": [p for name, p in params.items() if mask[name]], "weight_decay": DECAY},
        {"params": [p for name, p in params.items() if not mask[name]], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=RATE)
    return optimizer, torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=WARMUP)


def main() -> int:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a hub name or a folder")
    add("--text", type=Path, help="a UTF-8 file (default: Python's language reference)")
    parser.number("--steps", 5, "training steps")
    add("--mistake", action="store_true", help="leave the decay mask out of the port")
    add("--plot", type=Path, default=Path("out/check_transformer.png"))
    args = parser.parse_args()

    with reading_input():
        halves = sentence_halves(args.text)
        tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
        model = transformers.AutoModel.from_pretrained(args.model).train()
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    texts = (
        [half for i in range(BATCH_SIZE) for half in halves[(step * BATCH_SIZE + i) % len(halves)]]
        for step in range(args.steps)
    )
    batches = (
        tokenizer(text, padding=True, truncation=True, max_length=24, return_tensors="pt")
        for text in texts
    )

    schedule = optax.linear_schedule(0.1 * RATE, RATE, WARMUP)
    port = optax.adamw(schedule, weight_decay=DECAY, mask=None if args.mistake else decays)
    began = time.perf_counter()
    report = compare(
        recipe, port, model=model, loss=contrastive_loss, batches=batches, steps=args.steps,
        named=True, horizon=0,
    )  # fmt: skip
    weights, seconds = sum(p.numel() for p in model.parameters()), time.perf_counter() - began
    print(f"{args.model}: {weights:,} weights in {len(report.errors)} leaves, {seconds:.0f} s")
    print(report)
    with reading_input():
        report.save_plot(args.plot)
    print(f"The plot is in {args.plot}")
    return 0 if report.ok else 1


if __name__ == "__main__":
    sys.exit(main())
