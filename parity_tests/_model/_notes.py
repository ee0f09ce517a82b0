"""What is worth knowing about a port, but is no fault."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
import torch

from optax_ext._wording import some

from ._torch_tape import Tape
from ._trials import Bench

_SAMPLE = 20_000


def _spread(leaves: Sequence[Any]) -> float:
    """Return the root mean square of some arrays, from a sample."""
    flat = [np.ravel(leaf) for leaf in leaves]
    sample = np.concatenate([x[:: len(x) // _SAMPLE + 1] for x in flat]).astype(np.float64)
    return float(np.sqrt(np.mean(sample**2)))


def initialisation(bench: Bench) -> Iterator[str]:
    """Say where the two models' own weights differ in size. The given weights must be loaded."""
    given = bench.jax.model.params
    if not all(isinstance(x, jax.Array | np.ndarray) for x in jax.tree.leaves(given)):
        return
    leaves, found = bench.jax.leaves(jax.tree.map(np.asarray, given)), []
    for link in bench.trained:
        ours, theirs = _spread([link.values()]), _spread([leaves[path] for path in link.leaves])
        ratio = max(ours, theirs) / max(min(ours, theirs), 1e-30)
        if ratio > 1.25 + 4 / np.sqrt(link.size or 1):
            is_bias = not min(ours, theirs) and len(link.shape) < 2  # The least telling.
            found.append(
                (is_bias, -ratio, f"{link.name} ({ours:.3g} in PyTorch, {theirs:.3g} in JAX)")
            )
    if found:
        yield (
            "Initialisation: the models' own weights differ in their root mean square, in "
            f"{some([text for *_, text in sorted(found)])}. That matters if you train from scratch."
        )


def dropout(bench: Bench, tape: Tape) -> Iterator[str]:
    """Say what was switched off."""
    ours, theirs = (
        ", ".join(f"{p:g}" for p in sorted(x)) for x in (tape.dropout, bench.jax.model.dropout)
    )
    if ours or theirs or bench.torch.stochastic:
        yield (
            f"Dropout was switched off, and is not checked. Its rates were {ours or 'none'} "
            f"in PyTorch, and {theirs or 'none'} in JAX. "
            + (
                "Check that each layer is applied, and in the same place."
                if ours == theirs
                else "Since they differ, so will training."
            )
        )


def left_out(bench: Bench, updated: list[Any], *, has_statistics: bool) -> Iterator[str]:
    """Name the tensors that were not compared. `updated` are the buffers that a step changes."""
    model, links = bench.torch.model, [*bench.links, *bench.buffers * has_statistics]
    compared = {id(x) for link in links for x in (link.tensor, link.second)}
    changed = set(map(id, updated)) - compared
    if names := [name for name, x in model.named_buffers() if id(x) in changed]:
        yield (
            f"Not checked: PyTorch updates {some(names)}. For BatchNorm in Linen or Equinox, "
            "have jax_loss return (loss, new state)."
        )
    if names := [name for name, p in model.named_parameters() if id(p) not in compared]:
        yield f"Not copied or checked: {some(names)}."
    if names := list(bench.jax.tables):
        yield f"{some(names)}: a constant in PyTorch is a leaf in JAX. Keep the optimizer off it."


def biased_variance(modules: Sequence[str]) -> Iterator[str]:
    """Say where the running variance differs as Flax's always does."""
    if modules:
        yield (
            f"Running variance: JAX averages the biased variance in {some(modules)}, as Flax "
            "always does, and PyTorch the unbiased one. That shows only in evaluation."
        )


def matmul_precision(torch_device: torch.device, jax_platform: str) -> Iterator[str]:
    """Say which side multiplies float32 with fewer digits on its accelerator."""
    setting, sides = jax.config.values["jax_default_matmul_precision"], []
    if jax_platform != "cpu" and setting not in ("highest", "float32", "F32_F32_F32"):
        dtype = "bfloat16" if jax_platform == "tpu" else "TF32"
        sides.append(f"JAX uses {dtype} unless jax_default_matmul_precision is 'highest'")
    if torch_device.type == "cuda":
        backends: Any = torch.backends
        kinds = {"matrix products": backends.cuda.matmul, "convolutions": backends.cudnn.conv}
        uses = " and ".join(name for name, x in kinds.items() if x.fp32_precision == "tf32")
        sides.append(f"PyTorch uses TF32 for {uses or 'nothing'}")
    if sides and sides != ["PyTorch uses TF32 for nothing"]:
        yield (
            "Matmul precision: this check ran in float64, but training in float32 on an "
            f"accelerator may keep only 3 digits in products. {'; '.join(sides)}."
        )
