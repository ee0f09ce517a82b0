"""Every supported optimizer, each with two groups and a scheduler."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import lion_pytorch
import muon
import prodigyopt
import schedulefree
from torch import optim
from torch.optim import lr_scheduler as lr

import torch_ref
from benchmarks.optimizer_table import TABLE, Move, in_train_mode
from benchmarks.timm_files import from_timm
from tests.optax_ext.interop.network import TorchNet, two_groups


def warm_cosine(optimizer):
    stages = [lr.LinearLR(optimizer, 0.1, total_iters=5), lr.CosineAnnealingLR(optimizer, 70, 1e-5)]
    return lr.SequentialLR(optimizer, stages, [5])


def from_config(optimizer):
    config = {"lr_scheduler": "cosine", "warmup_steps": 4, "total_steps": 80}
    return torch_ref.get_scheduler(optimizer, config)


def muon_with_adam(groups, **options):
    """muon-optimizer's class for a whole model, which takes its options in its groups."""
    params = [p for group in groups for p in group["params"] if p.requires_grad]
    matrices, rest = ([p for p in params if (p.ndim == 2) == wanted] for wanted in (True, False))
    groups = [dict(params=matrices, use_muon=True, **options), dict(params=rest, use_muon=False)]
    return muon.SingleDeviceMuonWithAuxAdam(groups)


cosine = partial(lr.CosineAnnealingLR, T_max=80)
one_cycle = partial(lr.OneCycleLR, max_lr=[0.02, 0.01], total_steps=120)
cyclic = partial(lr.CyclicLR, base_lr=1e-3, max_lr=[0.02, 0.01], step_size_up=7, step_size_down=10)
NO_DECAY = {"weight_decay": 0.0}
# Each scheduler is given to some optimizer of the table. The other optimizers get the cosine.
SCHEDULERS = {
    "torch_optim.sgd": warm_cosine,
    "torch_optim.adam": one_cycle,
    "torch_optim.adamw": warm_cosine,
    "torch_optim.adamax": partial(lr.StepLR, step_size=7, gamma=0.8),
    "torch_optim.nadam": partial(lr.MultiStepLR, milestones=[9, 40, 40]),
    "torch_optim.radam": partial(lr.ConstantLR, total_iters=45),
    "torch_optim.rmsprop": partial(lr.ExponentialLR, gamma=0.98),
    "torch_optim.adagrad": partial(lr.PolynomialLR, total_iters=70, power=2.0),
    "torch_optim.adadelta": partial(lr.CosineAnnealingWarmRestarts, T_0=6, T_mult=2),
    "lion": one_cycle,
    "sophia_g": from_config,
    "prodigy": from_config,
}


class Setup(NamedTuple):
    optimizer: type
    move: Move
    scheduler: Callable = cosine
    matrices_only: bool = False
    bound: float = 1e-9

    def make(self, seed=0):
        model = TorchNet(seed)
        groups = two_groups(model, matrices_only=self.matrices_only, **self.move.second_group)
        optimizer = self.optimizer_for(groups)
        return model, optimizer, self.scheduler(optimizer)

    def optimizer_for(self, groups):
        has_own_name = "weight_decay_rate" in inspect.signature(self.optimizer).parameters
        usual = {"lr": 0.01} if has_own_name else {"lr": 0.01, "weight_decay": 0.05}
        return in_train_mode(self.optimizer(groups, **usual | self.move.options))


SETUPS = {
    name: Setup(
        row.torch_class, row.move, SCHEDULERS.get(name, cosine), row.matrices_only, row.tolerance
    )
    for name, row in TABLE.items()
} | {
    "sgd_cycled": Setup(optim.SGD, Move(dict(momentum=0.9, nesterov=True)), cyclic),
    "lion_pytorch": Setup(lion_pytorch.Lion, Move(dict(decoupled_weight_decay=True)), from_config),
    "muon_whole_model": Setup(torch_ref.Muon, TABLE["muon"].move),
    # These round to bfloat16, and in other places than we do. See parity_tests/suite/test_muon.py.
    "muon_optimizer": Setup(muon_with_adam, Move(in_layout=True), bound=0.1),
    "timm_muon": Setup(from_timm("optim.muon", "Muon"), Move(in_layout=True), bound=0.1),
    "prodigy_frozen_group": Setup(
        torch_ref.Prodigy, Move(dict(lr=1.0, d0=1e-3, d_coef=0.2), {"lr": 0.0})
    ),
    "prodigyopt": Setup(prodigyopt.Prodigy, Move(dict(lr=1.0, d_coef=0.5), NO_DECAY)),
    "prodigyopt_two_decays": Setup(
        prodigyopt.Prodigy, Move(dict(lr=1.0, d_coef=0.5), {"weight_decay": 0.2})
    ),
    "prodigy_two_coupled_decays": Setup(
        torch_ref.Prodigy,
        Move(dict(lr=1.0, d_coef=0.5, decouple=False, slice_p=2), {"weight_decay": 0.2}, True),
    ),
    "adafactor_bv_legacy": Setup(
        torch_ref.AdafactorBigVision,
        Move(dict(min_dim_size_to_factor=2, legacy=True, momentum=None), in_layout=True),
    ),
    "xadam_one_part": Setup(
        torch_ref.XAdam, Move(dict(with_radam=True, max_grad_norm=0.1), {"weight_decay_rate": 0.0})
    ),
    "schedulefree_adamw": Setup(
        schedulefree.AdamWScheduleFree, Move(dict(warmup_steps=5), NO_DECAY)
    ),
    "timm_cautious_adamw": Setup(
        from_timm("optim.adamw", "AdamWLegacy"),
        Move(dict(caution=True, amsgrad=True, corrected_weight_decay=True), in_layout=True),
    ),
    "sam": Setup(torch_ref.SAM, Move(dict(base_optimizer=optim.AdamW, adaptive=True))),
}
# These share their adapter with one above, so only their steps are tested.
SIBLINGS = {
    "schedulefree_sgd": Setup(
        schedulefree.SGDScheduleFree, Move(dict(lr=0.1, foreach=False)), cyclic
    ),
    "timm_cautious_lion": Setup(
        from_timm("optim.lion", "Lion"), Move(dict(caution=True), NO_DECAY, in_layout=True)
    ),
}
