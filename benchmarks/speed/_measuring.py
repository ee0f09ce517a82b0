"""The parts of a run. Each yields an optimizer's name, then its contenders' figures by name."""

from collections.abc import Iterator

import numpy as np

import optax_ext
from benchmarks._optimizers import MATCHES
from benchmarks.optimizer_table import TABLE
from benchmarks.speed import _sources
from benchmarks.timing import Figures, JaxSide, Model, Shape, Sides, measure, time_optimizer

Measured = Iterator[tuple[str, dict[str, Figures]]]

TIMED = [name for name, match in MATCHES.items() if match.ratio]
# Their products are slow, so they have a part and models of their own.
ON_MATRICES = list(_sources.FOR_MATRICES)
ON_LARGE_LEAVES = [name for name in TIMED if name not in ON_MATRICES]
ON_MANY_LEAVES = [
    n for n, row in TABLE.items() if (row.packs and not row.is_twin) or n == "torch_optim.adamw"
]
# Compiling 2,000 leaves is slow. These take sums over all leaves, but for Lion.
GROWING = ["lion", "prodigy", "xadam", "adamw_scale"]


IN_LESS_MEMORY = ["lion", "torch_optim.adamw", "sophia_g", "prodigy_slice_11"]


def large_leaves(model: Model, names: list[str], compiled: bool) -> Measured:
    """Ours beside stock Optax and an add. Muon's products are slow, so it gets four matrices."""
    matrices: list[Shape] = [shape for shape in model.shapes if len(shape) == 2]
    names = [name for name in ON_LARGE_LEAVES if name in names]
    for shapes, matrices_only in (model.shapes, False), (matrices[-4:], True):
        chosen = [n for n in names if MATCHES[n].matrices_only == matrices_only]
        if not chosen:
            continue
        sides = Sides(shapes)
        for name in chosen:
            in_torch = ["fused"] if name == "torch_optim.adamw" else []
            if compiled and MATCHES[name].reference:
                in_torch.append("torch.compile")
            yield name, time_optimizer(name, sides, in_torch, model.rounds)


def matrices(model: Model, names: list[str]) -> Measured:
    """Ours in both frameworks, the PyTorch source, and stock Optax's if it has one."""
    for name in (name for name in ON_MATRICES if name in names):
        match, side = MATCHES[name], JaxSide(model.shapes)
        txs = {"ours": match.ours} if name == "soap" else {"ours": match.ours, "stock": match.stock}
        contenders = side.contenders(**txs)
        # On a CPU that lacks bfloat16, PyTorch's Muons take 20 s for a step on large matrices.
        if name == "soap" or max(map(max, model.shapes)) < 1024:
            contenders |= _sources.on_matrices(name, model.shapes)
        # Each sample of SOAP's holds one refresh of its bases.
        yield name, measure(contenders, model.rounds, burst=10 if name == "soap" else 1)


def less_memory(model: Model, names: list[str]) -> Measured:
    """Ours in float32, with 8-bit state, and on bfloat16 weights with each kind of rounding."""
    side, half = JaxSide(model.shapes), JaxSide(model.shapes, "bfloat16")
    for name in (name for name in IN_LESS_MEMORY if name in names):
        match = MATCHES[name]
        if match.reference:
            rounded = {"nearest": match.with_options(rounding="nearest"), "stochastic": match.ours}
        else:  # A twin rounds as PyTorch does, unless it is wrapped.
            wrapped = optax_ext.stochastic_rounding(match.ours, np.zeros(2, np.uint32))
            rounded = {"nearest": match.ours, "stochastic": wrapped}
        txs = {"float32": match.ours, "8bit": match.with_options(state_dtype="8bit")}
        yield name, measure(side.contenders(**txs) | half.contenders(**rounded), model.rounds)


def many_leaves(model: Model, names: list[str]) -> Measured:
    """Ours, packed and not, beside stock Optax."""
    side = JaxSide(model.shapes)
    for name in (name for name in ON_MANY_LEAVES if name in names):
        match = MATCHES[name]
        txs = {
            "packed": match.with_options(pack=True),
            "unpacked": match.ours,
            "stock": match.stock,
        }
        yield name, measure(side.contenders(**txs), model.rounds)


def growth(few: Model, many: Model, names: list[str]) -> Measured:
    """The compile times of ours, unpacked, on two numbers of leaves."""
    sides = {"few": JaxSide(few.shapes), "many": JaxSide(many.shapes)}
    for name in names:
        times = {key: side.compile(MATCHES[name].ours)[1] for key, side in sides.items()}
        yield name, {key: Figures(compile_seconds=seconds) for key, seconds in times.items()}


def references(model: Model, names: list[str]) -> Measured:
    """Both paths of `torch_ref` beside the class that it replaces."""
    for name in (name for name in _sources.SOURCES if name in names):
        yield name, measure(_sources.contenders(name, model.shapes), model.rounds)


def roundings(model: Model, names: list[str]) -> Measured:
    """`torch_ref` on bfloat16 weights, rounding stochastically and to the nearest."""
    for name in (name for name in ON_LARGE_LEAVES if name in names and name in TABLE):
        if not TABLE[name].is_twin and "schedule_free" not in name:  # That rounds in another way.
            yield name, measure(_sources.roundings(name, model.shapes), model.rounds)


def temporaries(model: Model, dtype: str, names: list[str]) -> Measured:
    """The memory that those steps take, beyond the parameters, gradients and state."""
    for name in (name for name in _sources.WEIGHED if name in names):
        yield name, _sources.temporaries(name, model.shapes, dtype)
