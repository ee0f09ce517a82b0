"""A step on many small leaves, as LoRA has: ours with `pack=True`, beside stock Optax's."""

from functools import cache

import jax
import optax
from jax.sharding import SingleDeviceSharding

from benchmarks._optimizers import Match, jit_step
from benchmarks.accelerators import _compilers
from benchmarks.accelerators._checks import Check
from benchmarks.accelerators._hlo import Module
from tests.optimizer_table import TABLE

PACKED_FUSIONS = "packed fusions"
SHAPES = [(1024, 16), (16, 1024)] * 32
PACKED = {
    name: Match(row.factory(row.peer.rate, **row.peer.options, pack=True), row.peer.tx, "")
    for name, row in TABLE.items()
    if not row.is_twin or name == "torch_optim.adamw"
}


@cache
def optimized(tx: optax.GradientTransformation, target: str) -> Module:
    """One donated step, compiled for one chip."""
    chip = SingleDeviceSharding(_compilers.devices(target)[0])
    params = [jax.ShapeDtypeStruct(shape, "float32") for shape in SHAPES]
    trees = params, jax.eval_shape(tx.init, params), params
    lowered = jit_step(tx).lower(*jax.tree.map(lambda x: x.update(sharding=chip), trees))
    return Module(lowered.compile(_compilers.OPTIONS[target]).as_text())


def packed_fusions(match: Match, target: str) -> Check:
    return Check(*(optimized(tx, target).fusions() for tx in (match.ours, match.stock)))
