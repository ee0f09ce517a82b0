"""What is worth knowing about a port, but is no fault."""

from collections.abc import Iterator

import jax
import numpy as np

from _optax_ext_common import some

from ._precision import half_weights
from ._runs import ModelPair, ModelTrial, joined, norm


def _initialisation(models: ModelPair) -> Iterator[str]:
    """Say where the two models' own weights differ in size. The given weights must be loaded."""
    if models.jax.mapping.placed:
        return  # A converter has overwritten JAX's own.
    given = models.jax.model.params
    if not all(isinstance(x, jax.Array | np.ndarray) for x in jax.tree.leaves(given)):
        return  # An abstract model has no weights of its own.
    leaves, found = models.jax.leaves(jax.tree.map(np.asarray, given)), []
    for link in models.trained:
        root, in_torch = np.sqrt(link.size or 1), models.torch.root_mean_square(link)
        in_jax = norm(joined(link, leaves).astype(float, copy=False)) / root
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


def half_precision(trial: ModelTrial) -> str | None:
    """Return a sentence on where each side first asks for it, if one does."""
    side = trial.models.jax
    in_torch = half_weights(x.dtype for x in trial.torch.tensors if not x.is_buffer)
    in_jax = half_weights(str(x.dtype) for x in jax.tree.leaves(side.model.params))
    in_torch = in_torch or trial.torch_run.half_precision
    in_jax = in_jax or next(iter(side.programs.values())).half_precision()
    if not (in_torch or in_jax):
        return None
    return f"PyTorch asks for {in_torch or 'none'}, and JAX for {in_jax or 'none'}."


def _rounded_constants(trial: ModelTrial, *, is_match: bool) -> Iterator[str]:
    program = next(iter(trial.models.jax.programs.values()))
    if not is_match and (constants := program.rounded_constants()):
        yield (
            f"JAX rounds constants to half precision: {some(constants)}. PyTorch does not, and "
            "that alone makes a difference. To rule it out, build the port in float32."
        )


def _not_compared(trial: ModelTrial) -> Iterator[str]:
    models = trial.models
    links = [*models.params, *(models.buffers if trial.jax_run.statistics is not None else ())]
    linked = {name for link in links for name in link.names}
    if names := [name for name in trial.torch_run.changed if name not in linked]:
        yield (
            f"Not checked: PyTorch updates {some(names)}, which can show only on a later batch. "
            "For the state of Linen or Equinox, have jax_loss return (loss, new state)."
        )


def left_out(models: ModelPair) -> Iterator[str]:
    """Say what no stage compares."""
    if paths := models.jax.filled:
        yield f"Abstract, so filled from PyTorch's buffers and not checked: {some(paths)}."
    if models.torch.drop_path:
        yield "Stochastic depth was switched off, and is not checked."
    if names := models.jax.left_out():
        yield f"Not copied or checked: {some(names)}."
    if names := list(models.jax.constants):
        yield f"{some(names)}: a constant in PyTorch is a leaf in JAX. Keep the optimizer off it."


def matmul_precision(tf32: list[str] | None, jax_platform: str) -> Iterator[str]:
    """Say which side multiplies float32 with fewer digits on its accelerator."""
    setting, sides = jax.config.values["jax_default_matmul_precision"], []
    if jax_platform != "cpu" and setting not in ("highest", "float32", "F32_F32_F32"):
        dtype = "bfloat16" if jax_platform == "tpu" else "TF32"
        sides.append(f"JAX uses {dtype} unless jax_default_matmul_precision is 'highest'")
    if tf32 is not None:
        sides.append(f"PyTorch uses TF32 for {' and '.join(tf32) or 'nothing'}")
    if sides and sides != ["PyTorch uses TF32 for nothing"]:
        yield (
            "Matmul precision: this check ran in float64, but training in float32 on an "
            f"accelerator may keep only 3 digits in products. {'; '.join(sides)}."
        )


def notes_on(trial: ModelTrial, *, is_match: bool) -> list[str]:
    """Return the notes, from a trial on the given weights."""
    trial.load()
    return [
        *_initialisation(trial.models),
        *_rounded_constants(trial, is_match=is_match),
        *_not_compared(trial),
        *left_out(trial.models),
        *trial.models.jax.model.notes,
        *matmul_precision(trial.torch.tf32, jax.default_backend()),
    ]
