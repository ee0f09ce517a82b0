"""A step on many small leaves, as LoRA has: ours with `pack=True`, beside stock Optax's."""

import math
from functools import cache
from pathlib import Path

import jax
import optax

from benchmarks._optimizers import Match, jit_step
from benchmarks.accelerators import _compilers
from benchmarks.accelerators._checks import Check
from benchmarks.accelerators._hlo import Module
from benchmarks.optimizer_table import TABLE

PACKED_FUSIONS = "packed fusions"
SHAPES = [(1024, 16), (16, 1024)] * 32
# Packing cannot save these kernels. An H100 adds each update to its parameter in one, and a TPU
# copies each gradient and each parameter into its stack in one.
_PER_LEAF = {"cuda": 1, "tpu": 2}
_OTHERS = 40  # For the arithmetic on the two stacks, and the scalars.
PACKED = {
    name: Match(row.factory(row.peer.rate, **row.peer.options, pack=True), row.peer.tx, "")
    for name, row in TABLE.items()
    if (row.packs and not row.is_twin) or name == "torch_optim.adamw"
}


@cache
def optimized(tx: optax.GradientTransformation, target: str) -> Module:
    """One donated step, compiled for one chip."""
    chip = jax.sharding.make_single_device_sharding(_compilers.devices(target)[0])
    params = [jax.ShapeDtypeStruct(shape, "float32") for shape in SHAPES]
    trees = params, jax.eval_shape(tx.init, params), params
    lowered = jit_step(tx).lower(*jax.tree.map(lambda x: x.update(sharding=chip), trees))
    return Module(lowered.compile(_compilers.OPTIONS[target]).as_text())


def packed_fusions(match: Match, target: str) -> Check:
    bound = _PER_LEAF[target] * len(SHAPES) + _OTHERS
    return Check(optimized(match.ours, target).fusions(), bound)


def packed_row(name: str, target: str, folder: Path) -> dict[str, Check]:
    """An optimizer's check, and stock's count, which has no bound. The program is saved."""
    match = PACKED[name]
    (folder / f"{name}.{target}.packed.hlo").write_text(optimized(match.ours, target).text)
    stock = Check(optimized(match.stock, target).fusions(), math.inf)
    return {PACKED_FUSIONS: packed_fusions(match, target), "stock's on those": stock}
