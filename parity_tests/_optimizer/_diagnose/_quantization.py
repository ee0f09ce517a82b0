"""Causes that lie in how the state is rounded to 8 bits. They are read off the state itself."""

from collections.abc import Iterable

import jax

from _optax_ext_common import some
from optax_ext._core import BLOCK
from parity_tests._report import Finding, Kind

from .._stepping import Runners, optax_codes, torch_codes, torchao_block_sizes


def _found(leaves: Iterable[str], evidence: str) -> list[Finding]:
    """`evidence` has {} where the leaves are to be named."""
    if not (names := sorted(leaves)):
        return []
    listed = some([repr(name) for name in names], most=4)
    return Kind.QUANTIZATION.found(evidence.format(listed), leaves=names)


def find_eight_bit_storage(runners: Runners) -> list[Finding]:
    """Name the leaves that only one side quantises, or that the two cut into different blocks."""
    torch, layout = runners.torch, runners.layout
    in_torch = {name for name, _ in torch_codes(torch.optimizers, torch.params)}
    in_optax = {name for name, _ in optax_codes(runners.optax.state)}
    sizes = dict(zip(layout.names, layout.sizes, strict=True))
    blocks = torchao_block_sizes(torch.optimizers)
    modules = {type(array).__module__ for array in jax.tree.leaves(torch.states)}
    if blocks and not in_torch and any(module.startswith("torchao.") for module in modules):
        return Kind.QUANTIZATION.found(
            "PyTorch keeps its state in a format that Optax lacks. Of torchao's low-bit "
            "optimizers, AdamW8bit and Adam8bit have twins, with state_dtype='8bit' and "
            "like_torchao=True."
        )
    if in_optax and (others := blocks - {BLOCK}):
        return Kind.QUANTIZATION.found(
            f"PyTorch quantises in blocks of {min(others)}, and Optax in blocks of {BLOCK}."
        )
    indivisible = {name for name in in_optax if blocks and sizes.get(name, 0) % BLOCK}
    return [
        *_found(
            indivisible,
            f"Optax keeps the state of {{}} in 8 bits, but torchao leaves a leaf in floats if its "
            f"size is no multiple of {BLOCK}. Give such leaves float32 state by optax.partition.",
        ),
        *_found(
            in_optax - in_torch - indivisible,
            "Optax keeps the state of {} in 8 bits, and PyTorch in floats. Leave out "
            "state_dtype='8bit', or compare with torchao.optim.AdamW8bit.",
        ),
        *_found(
            in_torch - in_optax,
            "PyTorch keeps the state of {} in 8 bits, and Optax in floats. Use adamw or adam from "
            "optax_ext.torch_optim, with state_dtype='8bit' and like_torchao=True.",
        ),
    ]


def other_codes(runners: Runners) -> list[Finding]:
    """Blame the rounding to codes, given that the formulas and the quantised leaves agree."""
    return _found(
        {name for name, _ in torch_codes(runners.torch.optimizers, runners.torch.params)},
        "the sides agree on leaves that are too small to quantise, but not on {}. adamw and adam "
        "from optax_ext.torch_optim round as torchao does only with like_torchao=True. Otherwise, "
        "compare the table of codes, the size of a block, and the order of its entries.",
    )
