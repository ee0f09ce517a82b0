"""Our own optimizers: each one of `optax_ext` against its class in `torch_ref`."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np

import optax_ext
import torch_ref
from parity_tests._optimizer import Arrays, Case, Pair
from torch_ref._schedules import XADAM_SCHEDULES

from . import _common as common
from ._common import FEW_LEAVES, MASKED_DECAY, Params, case, float32_state, packed, refused

_NEGATIVE = [-0.1, math.nan, math.inf, "0.1"]
# Every optimizer that has an option of one of these names must refuse these values.
_BAD_VALUES: dict[str, list[Any]] = {
    **dict.fromkeys(("learning_rate", "weight_decay", "eps", "rho"), _NEGATIVE),
    **dict.fromkeys(("warmup_steps", "r", "weight_lr_power"), _NEGATIVE),
    **{name: [0.0, *_NEGATIVE] for name in ("d0", "d_coef", "decay_rate")},
    **{name: [-0.1, 1.0, math.nan] for name in ("b1", "b2", "b3", "momentum")},
    **{name: [0, -1, 1.5] for name in ("slice_p", "min_dim_size_to_factor")},
    **{name: [0, -1, 1.5] for name in ("precondition_frequency", "max_precond_dim")},
    **{name: [0.0, *_NEGATIVE] for name in ("ns_eps", "safety_factor")},
    "adam_lr_scale": _NEGATIVE,
    "adjust_lr_fn": ["kimi"],
    "batch_size": [0, -1],
    "beta2_cap": [-0.1, 1.5, math.nan],
    "clipping_threshold": [0.0, -1.0, math.nan],
    "data_format": ["NHWC"],
    "decay_offset": [-1, math.nan],
    "growth_rate": [0.5, math.nan],
    "max_grad_norm": [math.nan],
    "momentum_dtype": ["int8", "bfloat"],
    "normuon_beta": [-0.1, 1.0, math.nan],
    "ns_coefficients": ["cubic", (1.0, 2.0)],
    "ns_dtype": ["float16"],
    "ns_steps": [-1, 1.5, 100],
    "opt_type": ["sgd"],
    "radam_th": [3.9, math.nan],
    "rounding": ["up"],
    "shampoo_beta": [1.0, math.nan],
}


def _bad_inputs(factory: Callable[..., Any], **base: Any) -> list[Case]:
    """Those of `_BAD_VALUES`, and text for each flag that both sides have."""
    options = common.defaults(factory)
    flags = {key: ["false"] for key, x in options.items() if isinstance(x, bool) and key != "pack"}
    return refused(base, **flags, **{key: x for key, x in _BAD_VALUES.items() if key in options})


def _taken(options: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: options.pop(key) for key in keys if key in options}


def _make_optax(
    name: str, ramp_steps: int = 0, foreach: bool = False, schedule: Any = None, **options: Any
) -> Any:
    """`ramp_steps` is as in `torch_factory`, `foreach` is PyTorch's, and `schedule` is XAdam's."""
    factory = getattr(optax_ext, name)
    peak = options.get("learning_rate", common.defaults(factory)["learning_rate"])
    if ramp_steps:
        options["learning_rate"] = lambda t: peak * jnp.minimum(1, t.astype(float) / ramp_steps)
    if schedule is not None:
        shape = _taken(options, "total_steps", "warmup", "ends")
        options["learning_rate"] = optax_ext.xadam_schedule(schedule, peak, **shape)
    return factory(**options)


_CLASSES = {
    "adafactor_bv": "AdafactorBigVision",
    "adamw_scale": "AdamWScale",
    "lion": "Lion",
    "muon": "Muon",
    "prodigy": "Prodigy",
    "schedule_free_adamw": "AdamWScheduleFree",
    "schedule_free_sgd": "SGDScheduleFree",
    "soap": "SOAP",
    "sophia": "Sophia",
    "sophia_g": "SophiaG",
    "xadam": "XAdam",
}


def _pair(name: str, *cases: Case, bad: Sequence[Case] = (), **settings: Any) -> dict[str, Pair]:
    sides = common.torch_factory(f"torch_ref.{_CLASSES[name]}"), partial(_make_optax, name)
    bad = [*_bad_inputs(getattr(optax_ext, name), **cases[0].options), *bad]
    return {name: Pair(*sides, cases=cases, settings={"named": True, **settings}, bad_inputs=bad)}


def _sam_in_torch(params: Params, base: str = "adamw_scale", mask: Any = None, **given: Any) -> Any:
    """`base` names the optimizer inside, which gets the options that SAM lacks."""
    own = _taken(given, "rho", "adaptive")
    kind = getattr(torch_ref, _CLASSES[base])
    groups, options = common.torch_arguments(kind, params, **given)
    optimizer = torch_ref.SAM(groups, partial(kind, **options), **own)

    def hide_first_gradients(*_: Any) -> None:
        """PyTorch has no mask, but a leaf whose first gradient is zero is not perturbed."""
        for name, perturbed in mask(params).items():
            if not perturbed:
                params[name].grad.zero_()  # type: ignore[union-attr]

    if mask is not None:
        optimizer.register_step_pre_hook(hide_first_gradients)
    return optimizer


def _sam_in_optax(base: str = "adamw_scale", **given: Any) -> Any:
    own = _taken(given, "rho", "adaptive", "mask")
    return optax_ext.sam(_make_optax(base, **given), **own)


def _vanishing(params: Arrays, step: int) -> Arrays:
    return {name: 1e-14 * np.cos(step + np.indices(p.shape).sum(0)) for name, p in params.items()}


def _warmed_up(description: str, **options: Any) -> Case:
    description = f"{description}, masked decay and a warm-up from zero"
    return case(description, FEW_LEAVES, **MASKED_DECAY | options, ramp_steps=10)


def _foreach(**options: Any) -> Case:
    return case("foreach kernels", **options, foreach=True)


_Options = Mapping[str, Any]
_BETAS: _Options = dict(b1=0.8, b2=0.95)
_RATE: _Options = dict(learning_rate=3e-3)
_UNCLIPPED: _Options = dict(_RATE, rho=3.0)  # Sophia's default ρ clips nearly every coordinate.
_ADAFACTOR: _Options = dict(_RATE, momentum_dtype="float64", min_dim_size_to_factor=3)
_CAUTIOUS: _Options = dict(_ADAFACTOR, clipping_threshold=0.8, caution=True)
_FACTORED = {"leaves": {"tall": (6, 4), "conv": (3, 5, 1, 3), "zero": (2, 5), "tiny": (3, 3)}}
_XADAM: _Options = dict(learning_rate=1e-3)
_SCHEDULED: _Options = dict(_XADAM, schedule="warmup_linear", total_steps=90, warmup=0.1, ends=0.2)
_WEIGHTED: _Options = dict(warmup_steps=14.5, r=0.5, weight_lr_power=1.0, foreach=False)
_SCALES = dict(grad_scale=8.0, lr_scale=0.5)
_MUON: _Options = dict(layouts="oi...", ns_dtype="float32")
_NANOCHAT: _Options = dict(
    dict(ns_coefficients="polar_express", safety_factor=1.01, ns_eps=1e-6, normuon_beta=0.9),
    **dict(equal_rows=True, exact_norm=True, cautious_decay=True, adjust_decay=True),
)

PAIRS = {
    **_pair(
        "adafactor_bv",
        case("float64 momentum", **_RATE, momentum_dtype="float64"),
        case("bfloat16 momentum", **_RATE),
        _warmed_up("clipping, caution", **_CAUTIOUS, momentum=0.8),
        case(
            "an early cap, an offset and unscaled decay, with no momentum",
            _FACTORED,
            **dict(_ADAFACTOR, beta2_cap=0.8, decay_rate=0.7, decay_offset=5, eps=1e-12),
            **dict(weight_decay=1e-3, unscaled_wd=True, momentum=None),
        ),
        case(
            "legacy", _FACTORED, **_ADAFACTOR, legacy=True, clipping_threshold=1.5, decay_offset=5
        ),
        float32_state(**dict(_ADAFACTOR, momentum_dtype="float32")),
        packed(**_CAUTIOUS),
        _foreach(**_CAUTIOUS, weight_decay=0.1),
    ),
    **_pair(
        "adamw_scale",
        case("defaults"),
        case(
            "AMSGrad and a warm-up from zero, with a norm that crosses 1",
            {"leaves": {"zero": (6, 4), "tiny": ()}},
            **dict(_BETAS, learning_rate=0.03, eps=1e-6, weight_decay=0.1),
            **dict(amsgrad=True, ramp_steps=10),
        ),
        # A mask makes two groups in PyTorch, each with its own norm, so this one is unscaled.
        case("unscaled, masked ascent", FEW_LEAVES, **MASKED_DECAY, scale_lr=False, maximize=True),
        case("compounding", FEW_LEAVES, learning_rate=0.1, compound=True),
        float32_state(),
        packed(amsgrad=True, weight_decay_mask=None),
        _foreach(learning_rate=0.03, amsgrad=True),
    ),
    **_pair(
        "lion",
        case("defaults"),
        _warmed_up("other betas", **_RATE, **_BETAS),
        case("ascent, with no memory", FEW_LEAVES, learning_rate=1e-3, b2=0.0, maximize=True),
        float32_state(learning_rate=1e-3),
        packed(learning_rate=1e-3),
        _foreach(**_RATE, weight_decay=0.1),
    ),
    **_pair(
        "muon",
        case("defaults, in float32", {"leaves": {"tall": (24, 17), "bias": (7,)}}, **_MUON),
        case("defaults, rounded", {"leaves": {"conv": (5, 2, 1, 3)}}, layouts="oi..."),
        case(
            "nanochat's options, on stacks of kernels, with foreach kernels",
            {"leaves": {"experts": (2, 3, 5), "experts too": (2, 3, 5), "zero": (5, 3), "b": (3,)}},
            **dict(_MUON, **_NANOCHAT, layouts="b...io", weight_decay=0.2, foreach=True),
        ),
        _warmed_up(
            "timm's options",
            **dict(_MUON, **_RATE, nesterov=False, momentum=0.8, ns_coefficients="quintic"),
            **dict(ns_steps=6, clamp_norm=True, adjust_lr_fn="match_rms_adamw", eps=1e-7),
            **dict(adam_lr_scale=0.5, b1=0.8, b2=0.9),
        ),
        float32_state({"leaves": {"tall": (6, 4)}}, **_MUON, adjust_lr_fn=None),
        bad=refused({}, layouts=["ix", "oo"]),
    ),
    **_pair(
        "prodigy",
        case("defaults"),
        _warmed_up("bias correction", **_BETAS, use_bias_correction=True),
        case(
            "coupled decay with no momentum",
            FEW_LEAVES,
            **dict(MASKED_DECAY, decouple=False, b1=0.0, b3=0.9, eps=1e-4, d_coef=0.5),
        ),
        case(
            "sliced, with safeguarded and limited growth",
            FEW_LEAVES,
            **dict(learning_rate=0.7, slice_p=5, d0=1e-4, growth_rate=1.1),
            **dict(safeguard_warmup=True, ramp_steps=10),
        ),
        float32_state(),
        packed(slice_p=5),
        _foreach(**MASKED_DECAY, eps=1e-4, slice_p=2),
        bad=refused({}, eps=[0.0]),
    ),
    "sam": Pair(
        _sam_in_torch,
        _sam_in_optax,
        cases=[
            case("defaults, over AdamW", scale_lr=False),
            case(
                "adaptive and masked",
                FEW_LEAVES,
                **dict(_RATE, rho=2.0, adaptive=True, mask=common.matrices),
            ),
            case(
                "over SophiaG, which has its own rho",
                {**FEW_LEAVES, **common.hessian_every(10)},
                **dict(base="sophia_g", rho=0.5, learning_rate=1e-3),
            ),
            packed(scale_lr=False),
            _foreach(**_RATE, rho=2.0, adaptive=True),
        ],
        settings={"named": True, "closure": True},
        bad_inputs=_bad_inputs(optax_ext.sam),
    ),
    **_pair(
        "schedule_free_adamw",
        case("defaults, which have foreach kernels"),
        packed(**_RATE, **_BETAS, **_WEIGHTED, eps=1e-4),
        float32_state(),
        bad=refused({}, b1=[0.0]),
    ),
    **_pair(
        "schedule_free_sgd",
        case("defaults, which have foreach kernels"),
        packed(**_RATE, **_WEIGHTED, momentum=0.8, ramp_steps=10),
        float32_state(learning_rate=0.1),
        bad=refused({}, momentum=[0.0]),
    ),
    **_pair(
        "soap",
        case("defaults", {"leaves": {"tall": (12, 5), "conv": (3, 2, 1, 4), "tiny": ()}}),
        _warmed_up(
            "frequent refreshes, rotated vectors",
            **dict(_BETAS, learning_rate=0.01, b2=0.9, shampoo_beta=0.8, eps=1e-6),
            **dict(precondition_frequency=3, precondition_1d=True, max_precond_dim=5),
        ),
        case(
            "merged axes and normalized steps, with foreach kernels and float32 state",
            {"leaves": dict.fromkeys(("conv", "zero"), (2, 3, 2, 3)), "min_tolerance": 1e-5},
            **dict(merge_dims=True, data_format="channels_last", max_precond_dim=6, foreach=True),
            **dict(normalize_grads=True, correct_bias=False, precision="high"),
            state_dtype="float32",
        ),
    ),
    **_pair(
        "sophia",
        case("defaults"),
        _warmed_up("unclipped", **_UNCLIPPED, **_BETAS, batch_size=7, weight_decay=0.2),
        float32_state(**_UNCLIPPED, maximize=True),
        packed(**_UNCLIPPED),
        _foreach(**_UNCLIPPED),
        **common.hessian_every(10),
    ),
    **_pair(
        "sophia_g",
        case("defaults"),
        _warmed_up("a small batch", **_RATE, **_BETAS, rho=0.05, batch_size=512, weight_decay=0.2),
        float32_state(**_RATE, maximize=True),
        case(
            "vanishing gradients, where the 1e-15 matters",
            {"leaves": {"zero": (6, 4)}, "gradients": _vanishing},
        ),
        packed(**_RATE, batch_size=512),
        _foreach(**_RATE, batch_size=512),
        **common.hessian_every(10),
    ),
    **_pair(
        "xadam",
        case("defaults", **_XADAM),
        case(
            "unclipped RAdam with masked decay",
            FEW_LEAVES,
            **dict(_XADAM, **_BETAS, **MASKED_DECAY, eps=1e-6, max_grad_norm=-1),
            **dict(with_radam=True, radam_th=6),
        ),
        case(
            "admax, with both scales",
            {**FEW_LEAVES, "step_args": _SCALES, "update_args": _SCALES},
            **dict(_XADAM, opt_type="adamax", max_grad_norm=0.1),
        ),
        float32_state(**_XADAM),
        *(
            case(name, {"leaves": {"tall": (6, 4)}}, **dict(_SCHEDULED, schedule=name))
            for name in XADAM_SCHEDULES
        ),
        packed(**_XADAM, max_grad_norm=0.1),
        _foreach(**_XADAM, max_grad_norm=0.1),
        bad=[
            *refused(_SCHEDULED, warmup=[1.0, -0.5, math.nan], ends=[-0.1, 1.5]),
            *refused(_SCHEDULED, total_steps=[-2, math.nan]),
            Case(
                r"must be one of warmup_constant, .*'linear'", dict(_SCHEDULED, schedule="linear")
            ),
            case(r"b2 .*above 0\.6.* got 0\.5", **_XADAM, with_radam=True, b2=0.5),
            Case(
                r"4 steps after .*warm-up, got .*3",
                dict(_SCHEDULED, schedule="warmup_cyclic_linear_cosine", total_steps=3),
            ),
        ],
    ),
}
