"""What a compiled step must satisfy. Each check is a figure and its upper bound."""

import math
import re
import warnings
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks._optimizers import Match, jit_step
from benchmarks.accelerators import _compilers
from benchmarks.accelerators._hlo import Module

# A step has a matrix of one of these shapes, its transpose and a bias. The large ones have 256 MiB
# even in bfloat16, twice the on-chip memory of a TPU v5e, where a temporary would not be counted.
LARGE = (8192, 16384)
THIN = (256, 524288)  # For Muon: products of LARGE take a minute to compile.
ON_MESH = (1024, 2048)  # What travels shows at any size, and large gathers compile slowly.


class Check(NamedTuple):
    value: float
    bound: float

    @property
    def ok(self) -> bool:
        return self.value <= self.bound


class Program(NamedTuple):
    """One donated step, compiled."""

    written: Module
    optimized: Module
    leaves: int
    donated: int
    temporary_bytes: int


@cache
def build(
    tx: optax.GradientTransformation, dtype: str, matrices_only: bool, target: str, chips: int
) -> Program:
    """Compile a step. State is sharded like its parameter if it has that shape."""
    mesh = Mesh(np.array(_compilers.devices(target)[:chips]), ("chips",))
    wide = ON_MESH if chips > 1 else THIN if matrices_only else LARGE
    layouts: dict[tuple[int, ...], P] = {wide: P("chips", None), wide[::-1]: P(None, "chips")}

    def placed(shape: tuple[int, ...], dtype: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(
            shape, dtype, sharding=NamedSharding(mesh, layouts.get(shape, P()))
        )

    params = {"wide": placed(wide, dtype), "tall": placed(wide[::-1], dtype)}
    if not matrices_only:
        params["bias"] = placed(wide[:1], dtype)
    state = jax.tree.map(lambda x: placed(x.shape, x.dtype), jax.eval_shape(tx.init, params))
    shardings = jax.tree.map(lambda x: x.sharding, (params, state))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Some donated buffers")  # A check reports it.
        step = jit_step(tx, keep_unused=True, out_shardings=shardings)
        lowered = step.lower(params, state, params)
    compiled = lowered.compile(_compilers.OPTIONS[target])
    return Program(
        written=Module(lowered.as_text(dialect="hlo")),
        optimized=Module(compiled.as_text()),
        leaves=len(params),
        donated=len(jax.tree.leaves((params, state))),
        temporary_bytes=compiled.memory_analysis().temp_size_in_bytes,
    )


def _callbacks(match: Match) -> int:
    params = jax.ShapeDtypeStruct((16, 16), match.dtype)
    traced = jit_step(match.ours).trace(params, jax.eval_shape(match.ours.init, params), params)
    return len(re.findall(r"(?:_callback|debug_print)\[", str(traced.jaxpr)))


def measure(check: str, match: Match, target: str) -> Check:
    """One check of one optimizer."""
    setting, bounds = (match.dtype, match.matrices_only, target), match.bounds
    if check == "exchange":
        largest = build(match.ours, *setting, 4).optimized.largest_exchange()
        return Check(largest / math.prod(ON_MESH), bounds.exchange)
    if check == "host calls" and target == "cuda" and (traced := _callbacks(match)):
        return Check(traced, 0)  # JAX cannot lower a callback for a GPU that is not there.
    written, optimized, leaves, donated, temporary_bytes = build(match.ours, *setting, 1)
    if check == "undonated":
        return Check(donated - optimized.aliased(), 0)
    if check == "host calls":
        return Check(optimized.host_calls(), 0)
    if check == "temporaries":
        bound = bounds.temporaries + (bounds.tpu_temporaries if target == "tpu" else 0)
        return Check(temporary_bytes / (4 * math.prod(LARGE)), bound)
    if check == "lost roundings":
        return Check(max(written.roundings(leaves) - optimized.roundings(leaves), 0), 0)
    stock = build(match.stock, *setting, 1).optimized
    allowed = bounds.gpu_fusions if target == "cuda" else bounds.tpu_fusions
    return Check(optimized.fusions(), stock.fusions() + allowed)


def checks_for(target: str) -> list[str]:
    """The names of the checks. Only the TPU has a mesh."""
    names = ["undonated", "host calls", "temporaries", "lost roundings", "fusions"]
    return [*names, "exchange"] if target == "tpu" else names


def save_programs(name: str, match: Match, target: str, folder: Path) -> None:
    """Write the optimized programs behind an optimizer's checks."""
    programs = {"": (match.ours, 1), ".stock": (match.stock, 1)}
    if "exchange" in checks_for(target):
        programs[".mesh"] = (match.ours, 4)
    for suffix, (tx, chips) in programs.items():
        program = build(tx, match.dtype, match.matrices_only, target, chips)
        (folder / f"{name}.{target}{suffix}.hlo").write_text(program.optimized.text)
