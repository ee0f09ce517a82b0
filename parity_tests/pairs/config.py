"""The config factory. A case's options are the config."""

import math
from collections.abc import Mapping
from typing import Any

import torch

import optax_ext
import torch_ref
from parity_tests._optimizer import Case, Pair

from . import _common as common

# One leaf decays. Of the others, one is exempt for its axes and two for their names.
_LEAVES = {"kernel": (6, 4), "gain": (5,), "bias_table": (2, 3), "LayerNorm": (3, 2)}
_RATE_AND_DECAY = dict(learning_rate=3e-3, weight_decay=0.1)
_BETAS = dict(_RATE_AND_DECAY, beta1=0.8, beta2=0.95)
_COMMON = dict(_BETAS, eps=1e-6)
_SPAN = dict(warmup_steps=10, total_steps=150)
_COSINE = dict(_SPAN, optimizer="adamw", lr_scheduler="cosine")
# The twins of torch.optim, each with other spellings of the keys.
_TWINS: dict[str, dict[str, Any]] = {
    "adam": dict(lr=3e-3, adam_beta1=0.8, adam_epsilon=1e-6, wd=0.1, amsgrad=True),
    "sgd": dict(lr=0.01, weight_decay=0.1, momentum=0.9, nesterov=True),
    "adamax": dict(base_lr=3e-3, betas="(0.8, 0.9)", weight_decay=0.1),
    "nadam": dict(lr=3e-3, lr_scheduler_type="linear", warmup_ratio=0.033, max_steps=150, wd=0.1),
    "radam": dict(peak_lr=3e-3, betas=[0.8, 0.9], weight_decay=0.1, grad_clip=0.5),
    "rmsprop": dict(lr=3e-3, momentum=0.5, weight_decay=0.1, optimizer_kwargs=dict(alpha=0.9)),
    "adagrad": dict(wd=0.1, scheduler="cosine", total_steps=150, min_lr=1e-3),
    "adadelta": dict(rho=0.8, weight_decay=0.1),
    "adafactor": dict(weight_decay=0.1, optimizer_kwargs=dict(eps=[1e-10, 0.01], d=2)),
}


def optimizer_and_scheduler(params: common.Params, config: Mapping[str, Any]) -> Any:
    """What torch_ref's factories build from a config."""
    optimizer = torch_ref.get_optimizer(torch.nn.ParameterDict(params), config)
    return optimizer, torch_ref.get_scheduler(optimizer, config)


PAIRS = {
    "config": Pair(
        lambda params, **config: optimizer_and_scheduler(params, config),
        lambda **config: optax_ext.get_optimizer(config),
        settings={"named": True, "leaves": _LEAVES},
        cases=[
            Case(
                "adamw, cosine", dict(_COMMON, **_COSINE, lr_scheduler_kwargs={"eta_min": "1e-4"})
            ),
            Case(
                "adamw_scale, linear",
                dict(_COMMON, **_SPAN, optimizer="adamw_scale", lr_scheduler="linear"),
            ),
            Case(
                "lion, as YAML reads it",
                dict(
                    Optimizer="Lion",
                    LEARNING_RATE="3e-3",
                    weight_decay="0.1",
                    beta1=None,
                    lr_scheduler="Cosine",
                    total_steps="1e3",
                    lr_scheduler_kwargs={"Eta_Min": 1e-4},
                    dataset="unrelated",
                ),
            ),
            Case(
                "sophia, at its defaults",
                dict(optimizer="sophia", lr_scheduler="none"),
                settings=common.hessian_every(10),
            ),
            Case(
                "sophia_g, constant after a warm-up",
                dict(_BETAS, optimizer="sophia_g", warmup_steps=10, optimizer_kwargs={"bs": "512"}),
                settings=common.hessian_every(10),
            ),
            Case(
                "sam_adamw, polynomial, clipped",
                dict(
                    _COMMON,
                    **_SPAN,
                    optimizer="sam_adamw",
                    max_grad_norm=0.5,
                    lr_scheduler="polynomial",
                    lr_scheduler_kwargs={"power": 2},
                    optimizer_kwargs={"rho": 0.5, "adaptive": "true", "betas": ["0.7", 0.9]},
                ),
                settings={"closure": True},
            ),
            Case(
                "prodigy, polynomial",
                dict(
                    _SPAN,
                    optimizer="prodigy",
                    weight_decay=0.1,
                    lr_scheduler="polynomial",
                    optimizer_kwargs={"beta3": 0.9, "slice_p": "2"},
                ),
            ),
            Case(
                "adafactor_bv, which has no betas",
                dict(
                    _RATE_AND_DECAY,
                    eps=1e-6,
                    optimizer="adafactor_bv",
                    optimizer_kwargs={"momentum": None, "min_dim_size_to_factor": 3},
                ),
            ),
            Case(
                "xadam, with PyTorch's spellings",
                dict(
                    _COMMON,
                    optimizer="xadam",
                    optimizer_kwargs={"e": 1e-3, "weight_decay_rate": 0.3, "opt_type": "AdMax"},
                ),
            ),
            *(Case(name, dict(config, optimizer=name)) for name, config in _TWINS.items()),
            Case(
                "muon, with AdamW for the other leaves",
                dict(_BETAS, optimizer="muon", momentum=0.9),
            ),
        ],
        bad_inputs=[
            *common.refused(
                _COSINE,
                optimizer=["lamb", None],
                lr_scheduler=["cosin"],
                learning_rate=[-0.1, math.nan, "fast"],
                beta1=[-0.1, 1.5, math.nan],
                beta2=[-0.1, 1.5, math.nan],
                eps=[-0.1],
                max_grad_norm=[math.nan, True],
                weight_decay=[-0.1],
                warmup_steps=[-1, 1.5],
                total_steps=[10],
                optimizer_kwargs=["amsgrad"],
            ),
            Case("total_steps", dict(_COSINE, total_steps=None)),
            Case("learning_rate.*xadam", dict(optimizer="xadam")),
            Case(
                "optimizer_kwargs.*amsgrad.*got.*nesterov",
                dict(_COSINE, optimizer_kwargs={"nesterov": True}),
            ),
            Case("optimizer_kwargs.*got.*lr", dict(_COSINE, optimizer_kwargs={"lr": 0.1})),
            Case("learning_rate once.*0.1 and 0.2", dict(_COSINE, learning_rate=0.1, lr=0.2)),
            Case("eta_min must be .*-1", dict(_COSINE, lr_scheduler_kwargs={"eta_min": -1})),
            Case("optimizer.*adamw.*lion", dict(_COSINE, OPTIMIZER="lion")),
        ],
    )
}
