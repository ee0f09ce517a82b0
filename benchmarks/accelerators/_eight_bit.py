"""A step with 8-bit state, on enough matrices to tell a copy of one from a copy of all."""

import math
from functools import cache
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks._optimizers import jit_step
from benchmarks.accelerators import _compilers
from benchmarks.accelerators._checks import ON_MESH, Check
from benchmarks.accelerators._hlo import Module
from benchmarks.optimizer_table import TABLE
from optax_ext._core import scales_shape

MATRICES, MATRIX = (
    12,
    (5120, 8192),
)  # One is too large for a TPU's on-chip memory, and all fit its HBM.
# On the mesh: blocks that lie on one chip, blocks that cross chips, and rows of an odd length.
_LAYOUTS = {
    ON_MESH: P("chips", None),
    ON_MESH[::-1]: P(None, "chips"),
    (3584, 576): P(None, "chips"),
    (2048, 1001): P("chips", None),
}
EIGHT_BIT = {
    name: TABLE[name].factory(TABLE[name].peer.rate, state_dtype="8bit")
    for name in ("lion", "prodigy", "torch_optim.adamw")
}


@cache
def _compiled(tx: optax.GradientTransformation, target: str, chips: int) -> Any:
    mesh = Mesh(np.array(_compilers.devices(target)[:chips]), ("chips",))
    layouts = _LAYOUTS | {scales_shape(shape): _LAYOUTS[shape] for shape in [*_LAYOUTS][:2]}

    def placed(x: Any) -> jax.ShapeDtypeStruct:
        sharding = NamedSharding(mesh, layouts.get(x.shape, P()))
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    shapes = _LAYOUTS if chips > 1 else [MATRIX] * MATRICES
    params = [jax.ShapeDtypeStruct(shape, "float32") for shape in shapes]
    params, state = jax.tree.map(placed, (params, jax.eval_shape(tx.init, params)))
    shardings = jax.tree.map(lambda x: x.sharding, (params, state))
    lowered = jit_step(tx, out_shardings=shardings).lower(params, state, params)
    return lowered.compile(_compilers.OPTIONS[target])


def eight_bit_row(tx: optax.GradientTransformation, target: str) -> dict[str, Check]:
    """The checks of one transformation."""
    scratch = _compiled(tx, target, 1).memory_analysis().temp_size_in_bytes
    row = {"8-bit temporaries": Check(scratch / (4 * math.prod(MATRIX)), MATRICES * 2 / 3)}
    if target == "tpu":
        largest = Module(_compiled(tx, target, 4).as_text()).largest_exchange()
        row["8-bit exchange"] = Check(largest / math.prod(ON_MESH), 1 / 16)
    return row


def save_eight_bit(name: str, target: str, folder: Path) -> None:
    """Write an optimizer's optimized program for one chip."""
    (folder / f"{name}.{target}.8bit.hlo").write_text(
        _compiled(EIGHT_BIT[name], target, 1).as_text()
    )
