"""`Run.opt_state`, in each shape of tree that `to_optax` gives it, after six steps in PyTorch."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import optim
from torch.optim import lr_scheduler

import torch_ref
from optax_ext import interop
from tests.checkpoints import FORMAT_1
from tests.checkpoints.flax_files import serialized
from tests.optax_ext.interop import small
from tests.torch_ref.problem import pattern

BEFORE, AFTER = range(6), range(6, 10)


class Case(NamedTuple):
    optimizer: Callable
    bias_group: dict | None = None  # The options of a second group, if the bias has one.
    scheduler: Callable = lambda optimizer: None
    frozen_bias: bool = False
    steps_per_epoch: int = 1

    def make(self):
        model = torch.nn.Linear(3, 4, dtype=torch.float64)
        model.weight.data, model.bias.data = pattern((4, 3), 0), pattern((4,), 1)
        model.bias.requires_grad_(not self.frozen_bias)
        groups = [{"params": [model.weight]}, {"params": [model.bias], **(self.bias_group or {})}]
        optimizer = self.optimizer(groups if self.bias_group else model.parameters(), lr=0.01)
        return model, optimizer, self.scheduler(optimizer)

    def train(self, objects, steps):
        model, optimizer, scheduler = objects
        stepped = None if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau) else scheduler
        small.train(model, optimizer, stepped, steps, every=self.steps_per_epoch)

    def to_optax(self, objects):
        model, optimizer, scheduler = objects
        timing = dict(scheduler=scheduler, steps_per_epoch=self.steps_per_epoch, trial=False)
        return interop.to_optax(model, optimizer, like=small.like(3, 4), **timing)


def _stalled(optimizer):
    """It has made a cut and is cooling down. No metric comes during the run."""
    scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, cooldown=3)
    for metric in (2.0, 2.5, 1.5):
        scheduler.step(metric)
    return scheduler


_sgd = partial(optim.SGD, momentum=0.9)
_decay = partial(lr_scheduler.ExponentialLR, gamma=0.9)

CASES = {
    "one_group": Case(optim.AdamW),
    "masked_groups": Case(optim.AdamW, {"weight_decay": 0.0}),
    "partitioned_groups": Case(optim.AdamW, {"lr": 0.02}),
    "frozen_parameter": Case(optim.AdamW, frozen_bias=True),
    "in_layout": Case(optim.Adafactor),
    "schedule_on_sgd": Case(_sgd, scheduler=_decay),
    "cycled_momentum_on_sgd": Case(
        _sgd, scheduler=partial(lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=20)
    ),
    "schedule_by_epoch": Case(optim.Adam, scheduler=_decay, steps_per_epoch=3),
    "plateau": Case(optim.Adam, {"lr": 0.02}, scheduler=_stalled),
    "xadam_groups_with_one_norm": Case(torch_ref.XAdam, {"lr": 0.02}),
}


def path(name):
    return FORMAT_1 / "moved" / f"{name}.msgpack"


def contents(name):
    case = CASES[name]
    objects = case.make()
    case.train(objects, BEFORE)
    run = case.to_optax(objects)
    return serialized(run.params, run.opt_state, small.go_on(run, AFTER)[0])
