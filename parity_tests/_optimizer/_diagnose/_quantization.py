"""Causes that lie in how the state is rounded to 8 bits. They are read off the state itself."""

from collections.abc import Iterable

import jax
import numpy as np

from optax_ext._blocks import BLOCK
from optax_ext._wording import some
from parity_tests._report import Finding, Kind

from .._stepping._eight_bit import is_torchaos, optax_slots, torch_slots
from .._stepping._runners import OptaxRunner, TorchRunner


def _found(leaves: Iterable[str], evidence: str) -> list[Finding]:
    """`evidence` has {} where the leaves are to be named."""
    if not (names := sorted(leaves)):
        return []
    listed = some([repr(name) for name in names], most=4)
    return Kind.QUANTIZATION.found(evidence.format(listed), leaves=names)


def _is_low_bit(slot: object) -> bool:
    return type(slot).__module__.startswith("torchao.")


def storage(torch: TorchRunner, optax: OptaxRunner) -> list[Finding]:
    """Name the leaves that only one side quantises, or that the two cut into other blocks."""
    theirs, ours = torch_slots(torch.optimizers, torch.params), optax_slots(optax.state)
    in_torch, in_optax = ({name for name, _ in slots} for slots in (theirs, ours))
    sizes = dict(zip(torch.layout.names, torch.layout.sizes, strict=True))
    blocks = {each.block_size for each in torch.optimizers if is_torchaos(each)} - {np.inf}
    states = (state for each in torch.optimizers for state in each.state.values())
    if blocks and not in_torch and any(map(_is_low_bit, jax.tree.leaves([*states]))):
        return Kind.QUANTIZATION.found(
            "PyTorch keeps its state in a format that Optax lacks. Of torchao's low-bit "
            "optimizers, AdamW8bit and Adam8bit have twins, with state_dtype='8bit'."
        )
    if in_optax and (others := blocks - {BLOCK}):
        return Kind.QUANTIZATION.found(
            f"PyTorch quantises in blocks of {min(others)}, and Optax in blocks of {BLOCK}."
        )
    ragged = {name for name in in_optax if blocks and sizes.get(name, 0) % BLOCK}
    return [
        *_found(
            ragged,
            f"Optax keeps the state of {{}} in 8 bits, but torchao leaves a leaf in floats if its "
            f"size is no multiple of {BLOCK}. Give such leaves float32 state by optax.partition.",
        ),
        *_found(
            in_optax - in_torch - ragged,
            "Optax keeps the state of {} in 8 bits, and PyTorch in floats. Leave out "
            "state_dtype='8bit', or compare with torchao.optim.AdamW8bit.",
        ),
        *_found(
            in_torch - in_optax,
            "PyTorch keeps the state of {} in 8 bits, and Optax in floats. Use adamw or adam from "
            "optax_ext.torch_optim, with state_dtype='8bit'.",
        ),
    ]


def codes(torch: TorchRunner, optax: OptaxRunner) -> list[Finding]:
    """What is left to say if both sides quantise, and their formulas agree."""
    return _found(
        {name for name, _ in torch_slots(torch.optimizers, torch.params)},
        "the sides agree on leaves that are too small to quantise, but not on {}. Compare the "
        "table of codes, the size of a block, and the order of the entries that make one.",
    )
