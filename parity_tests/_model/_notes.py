"""What is worth knowing about a port, but is no fault."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import torch

from _optax_ext_common import some

from ._record import ModelPair, ModelTrial, joined, norm


def _initialisation(models: ModelPair) -> Iterator[str]:
    """Say where the two models' own weights differ in size. The given weights must be loaded."""
    given = models.jax.model.params
    if not all(isinstance(x, jax.Array | np.ndarray) for x in jax.tree.leaves(given)):
        return  # An abstract model has no weights of its own.
    leaves, found = models.jax.leaves(jax.tree.map(np.asarray, given)), []
    for link in models.trained:
        both, root = (link.values(), joined(link, leaves)), np.sqrt(link.size or 1)
        in_torch, in_jax = (norm(x.astype(float, copy=False)) / root for x in both)
        ratio = max(in_torch, in_jax) / max(min(in_torch, in_jax), 1e-30)
        if ratio > 1.25 + 4 / root:
            is_zero_bias = not min(in_torch, in_jax) and len(link.shape) < 2  # Listed last.
            text = f"{link.name} ({in_torch:.3g} in PyTorch, {in_jax:.3g} in JAX)"
            found.append((is_zero_bias, -ratio, text))
    if found:
        yield (
            "Initialisation: the models' own weights differ in their root mean square, in "
            f"{some([text for *_, text in sorted(found)])}. That matters if you train from scratch."
        )


def _dropout(trial: ModelTrial) -> Iterator[str]:
    rates = trial.torch_run.recorder.dropout, trial.models.jax.model.dropout
    in_torch, in_jax = (", ".join(f"{p:g}" for p in sorted(x)) or "none" for x in rates)
    if any(rates) or trial.models.torch.drop_path:
        advice = "Since they differ, so will training."
        if in_torch == in_jax:
            advice = "Check that each layer is applied, and in the same place."
        yield (
            f"Dropout was switched off, and is not checked. Its rates were {in_torch} in PyTorch, "
            f"and {in_jax} in JAX. {advice}"
        )


def _not_compared(models: ModelPair, changed: set[Any], *, has_statistics: bool) -> Iterator[str]:
    links = models.params + models.buffers if has_statistics else models.params
    missed = changed - {link.tensor for link in links}
    if names := [name for name, x in models.torch.model.named_buffers() if x in missed]:
        yield (
            f"Not checked: PyTorch updates {some(names)}. For BatchNorm in Linen or Equinox, "
            "have jax_loss return (loss, new state)."
        )
    if names := models.jax.mapping.left_out():
        yield f"Not copied or checked: {some(names)}."
    if names := list(models.jax.constants):
        yield f"{some(names)}: a constant in PyTorch is a leaf in JAX. Keep the optimizer off it."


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


def notes_on(trial: ModelTrial) -> list[str]:
    """Return the notes, from a trial on the given weights that PyTorch has only just run."""
    changed = trial.models.torch.changed_buffers()  # Before JAX's run resets them.
    has_statistics = trial.jax_run.statistics is not None
    return [
        *_initialisation(trial.models),
        *_dropout(trial),
        *_not_compared(trial.models, changed, has_statistics=has_statistics),
        *trial.models.jax.model.notes,
        *matmul_precision(trial.models.torch.device, jax.default_backend()),
    ]
