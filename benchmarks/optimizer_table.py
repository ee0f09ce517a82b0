"""One row for each optimizer. The tests and the benchmarks all take their optimizers from here.

A PyTorch class is given by name, so that the JAX side can be tested with no PyTorch installed.
"""

import inspect
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import Any

import optax

import optax_ext
from optax_ext import huggingface, torch_optim

Options = Mapping[str, Any]
BENCHMARK_RATE = 1e-4


@dataclass(frozen=True)
class Move:
    """How interop's tests train the PyTorch optimizer before they move the run."""

    options: Options = field(default_factory=dict)  # Over a rate of 0.01 and a decay of 0.05.
    second_group: Options = field(default_factory=lambda: {"weight_decay": 0.0, "lr": 0.004})
    in_layout: bool = False  # Whether the moved optimizer must see PyTorch's layout.


@dataclass(frozen=True)
class Peer:
    """What the benchmarks set beside an optimizer, from stock Optax."""

    tx: optax.GradientTransformation
    name: str
    ratio: float  # The target: our step time over the peer's, at most.
    traffic: int | None  # The fewest bytes that a step can move, per float32 parameter.
    options: Options = field(default_factory=dict)  # Make ours, on both sides, like the peer.
    rate: float = BENCHMARK_RATE


@dataclass(frozen=True)
class Bounds:
    """What `make accelerators` allows. Sizes are shares of one matrix, in float32."""

    temporaries: float = 0.05  # A copy of one matrix in bfloat16 is 0.5, and a mask 0.25.
    tpu_temporaries: float = 0.0  # Beyond those.
    exchange: float = 0.01  # Row and column statistics may travel. A shard is 0.25.
    gpu_fusions: int = 0  # Beyond stock Optax's.
    tpu_fusions: int = 0  # Likewise.
    reason: str = ""


@dataclass(frozen=True)
class Row:
    factory: Callable[..., Any]
    torch_name: str
    peer: Peer
    _: KW_ONLY
    # Each side's contract tests and checkpoints use these. They bring all the state into play.
    optax_options: Options = field(default_factory=dict)
    torch_options: Options = field(default_factory=dict)
    move: Move = Move()
    bounds: Bounds = Bounds()
    whole_leaves: bool = False  # It reduces along a leaf's axes, which a shard cannot do alone.
    matrices_only: bool = False
    tolerance: float = 1e-9  # In float64, where sums may be taken in another order.

    @property
    def torch_class(self) -> Any:
        return pkgutil.resolve_name(self.torch_name)

    @property
    def packs(self) -> bool:
        return "pack" in inspect.signature(self.factory).parameters

    @property
    def is_twin(self) -> bool:
        return not self.torch_name.startswith("torch_ref.")


def in_train_mode(optimizer: Any) -> Any:
    """A PyTorch optimizer, ready to step. A schedule-free one starts in eval mode."""
    if hasattr(optimizer, "train"):
        optimizer.train()
    return optimizer


def _schedule_free(name: str, torch_name: str, traffic: int) -> Row:
    stock = getattr(optax.contrib, name)(BENCHMARK_RATE, **_DECAY)
    return Row(
        getattr(optax_ext, name),
        torch_name,
        Peer(stock, f"contrib.{name}", 0.8, traffic, _DECAY),
        torch_options=dict(lr=0.1, weight_decay=0.1, warmup_steps=2, foreach=False),
        move=Move(dict(warmup_steps=40, r=0.5)),
        bounds=Bounds(
            gpu_fusions=1,
            reason="It keeps the rounding error of its sum of weights, and stock does not.",
        ),
    )


def _twin(name: str, traffic: int, options: Options | None = None, **fields: Any) -> Row:
    """A twin of `torch.optim`, whose peer is its namesake in Optax."""
    key, options = name.lower(), options or {}
    peer = Peer(getattr(optax, key)(BENCHMARK_RATE, **options), key, 1.1, traffic, options)
    return Row(getattr(torch_optim, key), f"torch.optim.{name}", peer, **fields)


_DECAY, _NO_DECAY = {"weight_decay": 0.01}, {"weight_decay": 0.0}
ADAMW = optax.adamw(BENCHMARK_RATE, **_DECAY)
_beside_adamw = partial(Peer, ADAMW, "adamw")
_beside_clipped_adamw = partial(
    Peer, optax.chain(optax.clip_by_global_norm(1.0), ADAMW), "clip_by_global_norm + adamw"
)
_STOCK_ADAFACTOR = optax.chain(
    optax.scale_by_factored_rms(min_dim_size_to_factor=16),
    optax.ema(0.9, debias=False, accumulator_dtype="bfloat16"),
    optax.scale(-BENCHMARK_RATE),
)
_STOCK_MUON = optax.contrib.muon(BENCHMARK_RATE, weight_decay=0.1)
_UNROUNDED: dict[str, Any] = dict(layouts="oi...", ns_dtype="float32")
_COUNTER = Bounds(gpu_fusions=1, reason="It counts its steps, for schedules, and stock does not.")

TABLE: dict[str, Row] = {
    "lion": Row(
        optax_ext.lion,
        "torch_ref.Lion",
        Peer(optax.lion(BENCHMARK_RATE, weight_decay=0.01), "lion", 0.6, 20, _DECAY),
        torch_options=dict(lr=0.02, weight_decay=0.1),
    ),
    "adafactor_bv": Row(
        optax_ext.adafactor_bv,
        "torch_ref.AdafactorBigVision",
        Peer(_STOCK_ADAFACTOR, "scale_by_factored_rms + ema + scale", 0.6, 20),
        torch_options=dict(lr=0.1, min_dim_size_to_factor=3),
        move=Move(dict(min_dim_size_to_factor=2, clipping_threshold=0.8), in_layout=True),
        whole_leaves=True,
    ),
    "prodigy": Row(
        optax_ext.prodigy,
        "torch_ref.Prodigy",
        Peer(optax.contrib.prodigy(1.0), "contrib.prodigy", 0.9, 48, rate=1.0),
        optax_options=dict(d0=0.1),
        torch_options=dict(lr=1.0, d0=0.01, weight_decay=0.1, slice_p=2),
        move=Move(dict(lr=1.0, slice_p=3, d0=1e-3, use_bias_correction=True), _NO_DECAY, True),
        bounds=Bounds(
            gpu_fusions=2,
            reason="It has more scalars to compute than stock, and on a GPU they take two more "
            "kernels of a few threads, however many leaves there are.",
        ),
    ),
    "sophia": Row(
        optax_ext.sophia,
        "torch_ref.Sophia",
        _beside_adamw(1.0, 24),
        torch_options=dict(lr=0.02, rho=3.0),
        move=Move(dict(rho=2.0)),
    ),
    "sophia_g": Row(
        optax_ext.sophia_g,
        "torch_ref.SophiaG",
        _beside_adamw(1.0, 24),
        torch_options=dict(lr=0.02, bs=500),
        move=Move(dict(rho=50.0, bs=24)),
    ),
    "xadam": Row(
        optax_ext.xadam,
        "torch_ref.XAdam",
        _beside_clipped_adamw(1.0, 32),
        torch_options=dict(lr=0.02, t_total=40),
        move=Move(
            dict(warmup=0.1, t_total=80, max_grad_norm=0.1),
            dict(weight_decay_rate=0.0, lr=0.004, max_grad_norm=0.05),
        ),
    ),
    "adamw_scale": Row(
        optax_ext.adamw_scale,
        "torch_ref.AdamWScale",
        _beside_clipped_adamw(1.0, 32),
        torch_options=dict(lr=0.1, amsgrad=True),
        move=Move(dict(amsgrad=True), _NO_DECAY),
    ),
    "schedule_free_adamw": _schedule_free("schedule_free_adamw", "torch_ref.AdamWScheduleFree", 28),
    "schedule_free_sgd": _schedule_free("schedule_free_sgd", "torch_ref.SGDScheduleFree", 20),
    "muon": Row(
        optax_ext.muon,
        "torch_ref.Muon",
        # Stock Optax iterates in the parameters' dtype.
        Peer(_STOCK_MUON, "contrib.muon", 0.9, None, _UNROUNDED | dict(weight_decay=0.1)),
        optax_options=_UNROUNDED,
        torch_options=_UNROUNDED | dict(lr=0.02, adam_lr_scale=0.5, normuon_beta=0.9),
        move=Move(_UNROUNDED | dict(adam_lr_scale=0.5, normuon_beta=0.9), in_layout=True),
        bounds=Bounds(
            temporaries=2.05,
            exchange=1.0,
            gpu_fusions=48,
            reason="Its products need buffers and whole matrices, as the twin's do. In float32 "
            "its five iterations are written out, whereas stock's loop is counted once.",
        ),
        whole_leaves=True,
        matrices_only=True,
    ),
    "soap": Row(
        optax_ext.soap,
        "torch_ref.SOAP",
        _beside_adamw(0.8, None),  # Stock has no SOAP, so the target is over pytorch_optimizer's.
        # The first call moves nothing, so a test's second gradient is often its first again. In
        # that one's own basis most entries are rounding error, which a small eps would magnify.
        optax_options=dict(eps=0.1, precondition_frequency=2),
        torch_options=dict(lr=0.02, eps=0.1, precondition_frequency=4),
        move=Move(dict(precondition_frequency=7), in_layout=True),
        bounds=Bounds(
            temporaries=5.05,
            exchange=2.0,
            gpu_fusions=45,
            reason="Its products need whole matrices and buffers of their own. Its fusions include "
            "those of the first call and of a refresh, and are counted beside AdamW's.",
        ),
        whole_leaves=True,
        matrices_only=True,
    ),
    "torch_optim.sgd": _twin(
        "SGD",
        20,
        dict(momentum=0.9),
        optax_options=dict(momentum=0.9),
        move=Move(dict(momentum=0.8, dampening=0.3)),
        bounds=_COUNTER,
    ),
    "torch_optim.adam": _twin("Adam", 28, move=Move(dict(amsgrad=True))),
    "torch_optim.adamw": _twin("AdamW", 28, _DECAY, move=Move(second_group=_NO_DECAY)),
    "torch_optim.adamax": _twin("Adamax", 28),
    "torch_optim.nadam": _twin("NAdam", 28),
    "torch_optim.radam": _twin("RAdam", 28),
    "torch_optim.rmsprop": _twin(
        "RMSprop", 20, move=Move(dict(lr=0.003, momentum=0.5, centered=True)), bounds=_COUNTER
    ),
    "torch_optim.adagrad": _twin(
        "Adagrad",
        20,
        move=Move(dict(lr_decay=0.01, initial_accumulator_value=0.1)),
        bounds=_COUNTER,
    ),
    "torch_optim.adadelta": _twin("Adadelta", 28, move=Move(dict(lr=1.0)), bounds=_COUNTER),
    # Gradients are read for the statistics, the update's norm and the step; parameters for their
    # norm and the step.
    "torch_optim.adafactor": _twin("Adafactor", 24, move=Move(in_layout=True), whole_leaves=True),
    "torch_optim.muon": Row(
        torch_optim.muon,
        "torch.optim.Muon",
        # It is bound by arithmetic, so its traffic gives no floor.
        Peer(_STOCK_MUON, "contrib.muon", 1.1, None, dict(weight_decay=0.1)),
        move=Move(in_layout=True),
        bounds=Bounds(
            temporaries=2.05,
            exchange=1.0,
            reason="Its products need two bfloat16 buffers for each matrix, one to read and one "
            "to write. A product over a split axis needs the whole direction.",
        ),
        whole_leaves=True,
        matrices_only=True,
        tolerance=2e-2,  # It rounds its sums to bfloat16.
    ),
    "huggingface.adafactor": Row(
        huggingface.adafactor,
        "transformers.Adafactor",
        Peer(optax.adafactor(BENCHMARK_RATE), "adafactor", 1.1, 24, dict(relative_step=False)),
        optax_options=dict(b1=0.9),
        move=Move(dict(lr=0.05, relative_step=False, beta1=0.9), in_layout=True),
        whole_leaves=True,
    ),
}
