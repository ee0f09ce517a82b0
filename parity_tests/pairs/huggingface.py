"""The twins in optax_ext.huggingface, against transformers itself. Options are the twins'."""

from typing import Any

import torch

from optax_ext import huggingface, torch_optim
from parity_tests._optimizer import Case, Pair

from ._common import FEW_LEAVES, MASKED_DECAY, case, float32_state, packed, torch_factory
from ._trainer import LEAVES, missing_packages, trainer_objects


def _scheduled_sgd(params: Any, name: str, learning_rate: float, **options: Any) -> Any:
    import transformers

    optimizer = torch.optim.SGD(params, lr=learning_rate)
    return optimizer, transformers.get_scheduler(name, optimizer, **options)


def _schedule(name: str, **kwargs: Any) -> Case:
    options = dict(name=name, learning_rate=0.1, num_warmup_steps=11, num_training_steps=60)
    return case(name, **options, scheduler_specific_kwargs=kwargs)


def _arguments(description: str, total_steps: int | None = None, **args: Any) -> Case:
    args = dict(learning_rate=0.01, weight_decay=0.1) | args
    return Case(description, dict(args=args, total_steps=total_steps))


_PAIRS = {
    "adafactor": Pair(
        torch_factory("transformers.Adafactor"),
        huggingface.adafactor,
        cases=[
            Case("defaults"),
            case(
                "a given rate, momentum and masked decay",
                **dict(MASKED_DECAY, learning_rate=0.02, relative_step=False, b1=0.9),
                **dict(eps1=1e-4, eps2=0.2, clip_threshold=0.8, decay_rate=-0.5),
            ),
            case(
                "its own warm-up, unscaled",
                FEW_LEAVES,
                **dict(warmup_init=True, scale_parameter=False, weight_decay=0.1),
            ),
            float32_state(b1=0.5),
            packed(b1=0.9),
        ],
        settings={
            "named": True,
            "leaves": {"conv": (3, 2, 4, 5), "zero": (), "bias": (7,), "tiny": (3, 4)},
        },
    ),
    "get_scheduler": Pair(
        _scheduled_sgd,
        lambda **options: torch_optim.sgd(huggingface.get_scheduler(**options)),
        cases=[
            _schedule("cosine", num_cycles=0.7),
            _schedule("linear"),
            _schedule("cosine_with_restarts", num_cycles=3),
            _schedule("polynomial", lr_end=0.001, power=0.5),
            _schedule("constant"),
            _schedule("constant_with_warmup"),
            _schedule("inverse_sqrt", timescale=5),
            _schedule("cosine_with_min_lr", min_lr=0.01),
            _schedule("cosine_warmup_with_min_lr", min_lr_rate=0.1, warmup_lr_rate=0.2),
            _schedule("warmup_stable_decay", num_decay_steps=20, decay_type="1-sqrt"),
        ],
        settings={"leaves": {"tall": (6, 4)}},
    ),
    "get_optimizer": Pair(
        trainer_objects,
        huggingface.get_optimizer,
        cases=[
            _arguments(
                "adamw_torch_fused, by default, with a ratio of warm-up",
                total_steps=155,
                lr_scheduler_type="cosine",
                warmup_steps=0.1,
                adam_beta1=0.8,
                adam_beta2=0.95,
                adam_epsilon=1e-6,
            ),
            _arguments("adafactor", optim="adafactor", max_steps=150, warmup_steps=7),
            _arguments(
                "sgd, unclipped",
                optim="sgd",
                optim_args="momentum=0.9, nesterov=True",
                max_grad_norm=0,
                lr_scheduler_type="inverse_sqrt",
            ),
        ],
        settings={"named": True, "leaves": LEAVES},
    ),
}
NEEDS = missing_packages()
PAIRS = {f"huggingface.{name}": pair for name, pair in _PAIRS.items()}
