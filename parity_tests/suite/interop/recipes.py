"""Every supported optimizer, each with two groups and a scheduler."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import lion_pytorch
import prodigyopt
from torch import optim
from torch.optim import lr_scheduler as lr

import torch_ref
from parity_tests.suite.interop.network import TorchNet, two_groups


def warm_cosine(optimizer):
    stages = [lr.LinearLR(optimizer, 0.1, total_iters=5), lr.CosineAnnealingLR(optimizer, 70, 1e-5)]
    return lr.SequentialLR(optimizer, stages, [5])


def from_config(optimizer):
    config = {"lr_scheduler": "cosine", "warmup_steps": 4, "total_steps": 80}
    return torch_ref.get_scheduler(optimizer, config)


cosine = partial(lr.CosineAnnealingLR, T_max=80)
one_cycle = partial(lr.OneCycleLR, max_lr=[0.02, 0.01], total_steps=120)
cyclic = partial(lr.CyclicLR, base_lr=1e-3, max_lr=[0.02, 0.01], step_size_up=7, step_size_down=10)
NO_DECAY = {"weight_decay": 0.0}
SLOWER = {"weight_decay": 0.0, "lr": 0.004}


class Recipe(NamedTuple):
    optimizer: Callable
    scheduler: Callable
    second: dict = SLOWER
    in_layout: bool = False
    bound: float = 1e-9

    def make(self, seed=0):
        model = TorchNet(seed)
        optimizer = self.optimizer(two_groups(model, **self.second))
        return model, optimizer, self.scheduler(optimizer)


def decaying(cls, **options):
    return partial(cls, **{"lr": 0.01, "weight_decay": 0.05} | options)


_adafactor = partial(decaying, torch_ref.AdafactorBigVision, min_dim_size_to_factor=2)

RECIPES = {
    "sgd": Recipe(decaying(optim.SGD, momentum=0.8, dampening=0.3), warm_cosine),
    "sgd_cycled": Recipe(decaying(optim.SGD, momentum=0.9, nesterov=True), cyclic),
    "adam": Recipe(decaying(optim.Adam, amsgrad=True), one_cycle),
    "adamw": Recipe(decaying(optim.AdamW), warm_cosine, NO_DECAY),
    "adamax": Recipe(decaying(optim.Adamax), partial(lr.StepLR, step_size=7, gamma=0.8)),
    "nadam": Recipe(decaying(optim.NAdam), partial(lr.MultiStepLR, milestones=[9, 40, 40])),
    "radam": Recipe(decaying(optim.RAdam), partial(lr.ConstantLR, total_iters=45)),
    "rmsprop": Recipe(
        decaying(optim.RMSprop, lr=0.003, momentum=0.5, centered=True),
        partial(lr.ExponentialLR, gamma=0.98),
    ),
    "adagrad": Recipe(
        decaying(optim.Adagrad, lr_decay=0.01, initial_accumulator_value=0.1),
        partial(lr.PolynomialLR, total_iters=70, power=2.0),
    ),
    "adadelta": Recipe(
        decaying(optim.Adadelta, lr=1.0), partial(lr.CosineAnnealingWarmRestarts, T_0=6, T_mult=2)
    ),
    "adafactor": Recipe(decaying(optim.Adafactor), cosine, in_layout=True),
    # The twin's bound: its bfloat16 iteration may round another way.
    "muon": Recipe(decaying(optim.Muon), cosine, SLOWER | {"matrices_only": True}, True, 2e-2),
    "lion": Recipe(decaying(torch_ref.Lion), one_cycle),
    "lion_pytorch": Recipe(decaying(lion_pytorch.Lion, decoupled_weight_decay=True), from_config),
    "sophia": Recipe(decaying(torch_ref.Sophia, rho=2.0), cosine),
    "sophia_g": Recipe(decaying(torch_ref.SophiaG, rho=50.0, bs=24), from_config),
    "prodigy": Recipe(
        decaying(torch_ref.Prodigy, lr=1.0, slice_p=3, d0=1e-3, use_bias_correction=True),
        from_config,
        NO_DECAY,
        in_layout=True,
    ),
    "prodigy_frozen_group": Recipe(
        decaying(torch_ref.Prodigy, lr=1.0, d0=1e-3, d_coef=0.2), cosine, {"lr": 0.0}
    ),
    "prodigyopt": Recipe(decaying(prodigyopt.Prodigy, lr=1.0, d_coef=0.5), cosine, NO_DECAY),
    "adafactor_bv": Recipe(_adafactor(clipping_threshold=0.8), cosine, in_layout=True),
    "adafactor_bv_legacy": Recipe(_adafactor(legacy=True, momentum=None), cosine, in_layout=True),
    "xadam": Recipe(
        partial(torch_ref.XAdam, lr=0.01, warmup=0.1, t_total=80, max_grad_norm=0.1),
        cosine,
        {"weight_decay_rate": 0.0, "lr": 0.004, "max_grad_norm": 0.05},
    ),
    "xadam_one_part": Recipe(
        partial(torch_ref.XAdam, lr=0.01, with_radam=True, max_grad_norm=0.1),
        cosine,
        {"weight_decay_rate": 0.0},
    ),
    "adamw_scale": Recipe(decaying(torch_ref.AdamWScale, amsgrad=True), cosine, NO_DECAY),
    "sam": Recipe(decaying(torch_ref.SAM, base_optimizer=optim.AdamW, adaptive=True), cosine),
}
