"""The twins in optax_ext.torch_optim, against torch.optim itself. Options are the twins'."""

import math
import re
from collections.abc import Callable
from typing import Any

import jax
import optax
import torch
from torch.optim import lr_scheduler

from optax_ext import torch_optim
from parity_tests._optimizer import Case, Pair

from ._common import MASKED_DECAY, Params, case, defaults, float32_state, packed, torch_factory

# The option `cycle=True` lets CyclicLR drive the rate and the momentum, which reaches zero.
_RATE_CYCLE: dict[str, Any] = dict(base_lr=1e-3, max_lr=1e-2, step_size_up=8)
_MOMENTUM_CYCLE: dict[str, Any] = dict(base_momentum=0.0, max_momentum=0.9, step_size_up=8)
_MATRICES = {"tall": (24, 17), "zero": (5, 5), "tiny": (3, 4)}
_SMALL = {"leaves": {"tall": (6, 4), "zero": (), "tiny": (2, 3)}}
# Decay that is added to a gradient of 1e-7 drowns it. An adaptive optimizer then jitters around
# zero, chaotically: PyTorch parts from its own run after a change of one bit. So such cases have
# no tiny leaf.
_NOT_TINY = {"leaves": {"tall": (6, 4), "zero": (5,)}}


def _ascent(**options: Any) -> Case:
    description = f"ascent with masked decay{', cycled' if 'cycle' in options else ''}"
    return case(description, _NOT_TINY, **options, **MASKED_DECAY, maximize=True)


def _optimizer(name: str, *cases: Case, **settings: Any) -> Pair:
    twin = getattr(torch_optim, name.lower())

    def make_torch(params: Params, cycle: bool = False, **options: Any) -> Any:
        optimizer = torch_factory(f"torch.optim.{name}")(params, **options)
        if cycle:
            return optimizer, lr_scheduler.CyclicLR(optimizer, **_RATE_CYCLE | _MOMENTUM_CYCLE)
        return optimizer

    def make_optax(cycle: bool = False, **options: Any) -> Any:
        if cycle:
            options["learning_rate"] = torch_optim.cyclic_lr(**_RATE_CYCLE)
            key = "b1" if "b1" in defaults(twin) else "momentum"
            options[key] = torch_optim.cyclic_momentum(**_MOMENTUM_CYCLE)
        return twin(**options)

    cases = (Case("defaults"), *cases)
    return Pair(make_torch, make_optax, cases=cases, settings={"named": True, **_SMALL, **settings})


class _HeldOneCycleLR(lr_scheduler.OneCycleLR):
    """Goes back to its last step where its parent would raise, so that a run can be any length."""

    over = False

    def step(self, epoch: int | None = None) -> None:
        self.over = self.over or self.last_epoch == self.total_steps
        if self.over:
            self.last_epoch = self.total_steps - 2
        super().step(epoch)


def _rate(kind: type, *cases: Case, **fixed: Any) -> dict[str, Pair]:
    """A schedule for the rate of plain SGD. The twin of `StepLR` is `step_lr`, and so on."""
    name = re.sub("(?<=[a-z])(?=[A-Z])", "_", kind.__name__.removeprefix("_Held")).lower()

    def make_torch(params: Any, learning_rate: float = 0.0, **options: Any) -> Any:
        optimizer = torch.optim.SGD(params, lr=learning_rate)
        return optimizer, kind(optimizer, **fixed, **options)

    def make_optax(**options: Any) -> Any:
        return torch_optim.sgd(getattr(torch_optim, name)(**options))

    return {name: Pair(make_torch, make_optax, cases=cases, settings=_SMALL)}


def _momentum(name: str, kind: Callable[..., Any], *cases: Case, **flat: Any) -> dict[str, Pair]:
    """A schedule for the momentum of SGD. The options `flat` hold the rate at 0.01."""

    def make_torch(params: Any, **options: Any) -> Any:
        optimizer = torch.optim.SGD(params, momentum=0.5)
        return optimizer, kind(optimizer, max_lr=0.01, **flat, **options)

    def make_optax(**options: Any) -> Any:
        return torch_optim.sgd(0.01, momentum=getattr(torch_optim, name)(**options))

    return {name: Pair(make_torch, make_optax, cases=cases, settings=_SMALL)}


def _from_a_tenth(description: str, **options: Any) -> Case:
    return case(description, learning_rate=0.1, **options)


def _sequential() -> Pair:
    """Its `schedulers` are (PyTorch's class, the twin, their options)."""

    def make_torch(params: Any, schedulers: Any, milestones: list[int]) -> Any:
        optimizer = torch.optim.SGD(params, lr=0.1)
        parts = [kind(optimizer, **options) for kind, _, options in schedulers]
        return optimizer, lr_scheduler.SequentialLR(optimizer, parts, milestones)

    def make_optax(schedulers: Any, milestones: list[int]) -> Any:
        parts = [twin(0.1, **options) for _, twin, options in schedulers]
        return torch_optim.sgd(torch_optim.sequential_lr(parts, milestones))

    schedulers = [
        (lr_scheduler.LinearLR, torch_optim.linear_lr, dict(start_factor=0.01, total_iters=10)),
        (lr_scheduler.CosineAnnealingLR, torch_optim.cosine_annealing_lr, dict(T_max=80)),
        (lr_scheduler.ExponentialLR, torch_optim.exponential_lr, dict(gamma=0.99)),
    ]
    only = case("warm-up, cosine, restart", _SMALL, schedulers=schedulers, milestones=[10, 70])
    return Pair(make_torch, make_optax, cases=[only])


def _plateau() -> Pair:
    """`compare` can give only a constant metric, so hooks report one that changes, by epochs."""

    def make_torch(
        params: Any, optimizer: str, learning_rate: float, by_hooks: bool = False, **options: Any
    ) -> Any:
        made = getattr(torch.optim, optimizer)(params, lr=learning_rate)
        made.plateau = lr_scheduler.ReduceLROnPlateau(made, **options)
        return made if by_hooks else (made, made.plateau)

    def make_optax(optimizer: str, by_hooks: bool = False, **options: Any) -> Any:
        return torch_optim.reduce_lr_on_plateau(getattr(torch_optim, optimizer.lower()), **options)

    def by_epochs(description: str, sign: int, **options: Any) -> Case:
        def metric(step: int) -> float:
            return sign * (2 + math.exp(-step / 40) + 0.1 * math.sin(step))

        def torch_hook(step: int, optimizer: Any) -> None:
            if step % 3 == 2:
                optimizer.plateau.step(metric(step))

        def optax_hook(step: int, grads: Any, state: Any, params: Any) -> tuple[Any, Any]:
            return grads, report(state, metric(step)) if step % 3 == 2 else state

        hooks = {"torch_hook": torch_hook, "optax_hook": optax_hook}
        return case(description, hooks, **options, by_hooks=True)

    report = jax.jit(torch_optim.report_metric)
    halving: dict[str, Any] = dict(factor=0.5, patience=2)
    cases = [
        Case(
            "defaults, with a metric that stands still at every step",
            dict(optimizer="AdamW", learning_rate=0.01),
            settings={"update_args": {"value": 1.0}},
        ),
        by_epochs(
            "Adafactor, whose rate is capped by 1/√n, down to min_lr",
            sign=1,
            **dict(halving, optimizer="Adafactor", learning_rate=0.5, threshold=0.03, min_lr=0.02),
        ),
        by_epochs(
            "a rising metric, a cooldown, and cuts that are smaller than eps",
            sign=-1,
            **dict(halving, optimizer="SGD", learning_rate=0.1, cooldown=3, eps=0.01),
            **dict(mode="max", threshold_mode="abs", threshold=0.1),
        ),
    ]
    return Pair(make_torch, make_optax, cases=cases, settings=_SMALL)


def _clipping(name: str, *cases: Case) -> Pair:
    clip, twin = getattr(torch.nn.utils, f"{name}_"), getattr(torch_optim, name)

    def make_torch(params: Any, **options: Any) -> Any:
        def before_step(*_: Any) -> None:
            clip(params, **options)

        optimizer = torch.optim.SGD(params, lr=0.01)
        optimizer.register_step_pre_hook(before_step)
        return optimizer

    def make_optax(**options: Any) -> Any:
        return optax.chain(twin(**options), torch_optim.sgd(0.01))

    return Pair(make_torch, make_optax, cases=cases, settings=_SMALL)


_ADAM: dict[str, Any] = dict(learning_rate=0.01, b1=0.8, b2=0.95, eps=1e-6)
# Float state ignores the second.
_AMSGRAD: dict[str, Any] = dict(amsgrad=True, like_torchao=True)
_DECOUPLED: dict[str, Any] = dict(_ADAM, weight_decay=0.1, decoupled_weight_decay=True)
_STORAGE = (float32_state(_NOT_TINY), packed())
_CYCLED = (_ascent(cycle=True), *_STORAGE)
_TRIANGLES: dict[str, dict[str, Any]] = {
    "defaults": {},
    "halving, asymmetric": dict(step_size_up=7, step_size_down=12, mode="triangular2"),
    "shrinking, in half steps": dict(step_size_up=7.5, mode="exp_range", gamma=0.99),
    "a scale of one's own": dict(
        step_size_up=10, scale_fn=lambda t: 1 / (1 + t / 50), scale_mode="iterations"
    ),
}
_THREE_LINES: dict[str, Any] = dict(
    total_steps=103, pct_start=0.25, anneal_strategy="linear", three_phase=True
)

_PAIRS = {
    "sgd": _optimizer(
        "SGD",
        case("dampened", learning_rate=0.05, momentum=0.9, dampening=0.3, weight_decay=0.1),
        case("cycled", cycle=True, dampening=0.3, weight_decay=0.1),
        _ascent(learning_rate=1e-4, momentum=0.9, nesterov=True),
        float32_state(_NOT_TINY, momentum=0.9),
        packed(momentum=0.9),
    ),
    "adam": _optimizer("Adam", case("AMSGrad, decoupled", **_DECOUPLED, **_AMSGRAD), *_CYCLED),
    "adamw": _optimizer("AdamW", case("AMSGrad", **_ADAM, **_AMSGRAD), *_CYCLED),
    "adamax": _optimizer("Adamax", case("other numbers", **_ADAM), *_CYCLED),
    "nadam": _optimizer("NAdam", case("decoupled", **_DECOUPLED, momentum_decay=0.1), *_CYCLED),
    "radam": _optimizer("RAdam", case("decoupled", **_DECOUPLED), *_CYCLED),
    "rmsprop": _optimizer(
        "RMSprop",
        case("centered", learning_rate=1e-3, alpha=0.9, eps=1e-6, momentum=0.8, centered=True),
        *_CYCLED,
    ),
    "adagrad": _optimizer(
        "Adagrad",
        case("slowing", learning_rate=0.1, lr_decay=0.01, initial_accumulator_value=0.1, eps=1e-3),
        _ascent(),
        *_STORAGE,
    ),
    "adadelta": _optimizer(
        "Adadelta",
        case("other numbers", learning_rate=0.5, rho=0.99, eps=1e-4),
        _ascent(rho=0.0),
        *_STORAGE,
    ),
    "adafactor": _optimizer(
        "Adafactor",
        case("capped by 1/√n", learning_rate=0.1, beta2_decay=-0.5, eps2=0.1, d=1.2),
        _ascent(learning_rate=1e-3, eps1=0.1),
        *_STORAGE,
        leaves={"conv": (3, 2, 4, 5), "zero": (), "bias": (7,), "tiny": (3, 4)},
    ),
    "muon": _optimizer(
        "Muon",
        Case(
            "plain momentum and another iteration",
            dict(
                learning_rate=0.01,
                momentum=0.8,
                nesterov=False,
                ns_coefficients=(1.875, -1.25, 0.375),
                ns_steps=3,
                eps=1e-5,
                adjust_lr_fn="match_rms_adamw",
            ),
        ),
        Case(
            "cycled, with masked decay and float32 state",
            dict(
                cycle=True,
                weight_decay=1.0,
                weight_decay_mask=lambda params: {name: name == "tall" for name in params},
                state_dtype="float32",
            ),
        ),
        packed(_MATRICES | {"tall too": _MATRICES["tall"]}),
        leaves=_MATRICES,
    ),
    **_rate(lr_scheduler.StepLR, _from_a_tenth("halving", step_size=49, gamma=0.5)),
    **_rate(
        lr_scheduler.MultiStepLR,
        _from_a_tenth("out of order, repeated", milestones=[90, 0, 30, 30], gamma=0.5),
    ),
    **_rate(lr_scheduler.ConstantLR, _from_a_tenth("a tenth at first", factor=0.1, total_iters=49)),
    **_rate(
        lr_scheduler.LinearLR,
        _from_a_tenth("falling", start_factor=0.9, end_factor=0.1, total_iters=49),
    ),
    **_rate(lr_scheduler.ExponentialLR, _from_a_tenth("slow", gamma=0.99)),
    **_rate(lr_scheduler.PolynomialLR, _from_a_tenth("a root", total_iters=98, power=0.5)),
    **_rate(
        lr_scheduler.CosineAnnealingLR, _from_a_tenth("down and up again", T_max=49, eta_min=0.001)
    ),
    **_rate(
        lr_scheduler.CosineAnnealingWarmRestarts,
        _from_a_tenth("even", T_0=49),
        _from_a_tenth("tripling", T_0=3, T_mult=3, eta_min=0.001),
    ),
    **_rate(
        lr_scheduler.CyclicLR,
        *(case(text, base_lr=0.01, max_lr=0.1, **shape) for text, shape in _TRIANGLES.items()),
        cycle_momentum=False,
    ),
    **_momentum(
        "cyclic_momentum",
        lr_scheduler.CyclicLR,
        *(case(text, **shape) for text, shape in _TRIANGLES.items()),
        case("other ends", base_momentum=0.3, max_momentum=0.7, step_size_up=10),
        base_lr=0.01,
    ),
    **_rate(
        _HeldOneCycleLR,
        case("defaults", max_lr=0.1, total_steps=150),
        case("three lines", max_lr=0.1, div_factor=5, final_div_factor=10, **_THREE_LINES),
        cycle_momentum=False,
    ),
    **_momentum(
        "one_cycle_momentum",
        _HeldOneCycleLR,
        case("defaults", total_steps=150),
        case("three lines", base_momentum=0.3, max_momentum=0.7, **_THREE_LINES),
        div_factor=1,
        final_div_factor=1,
    ),
    "sequential_lr": _sequential(),
    "reduce_lr_on_plateau": _plateau(),
    "clip_grad_norm": _clipping(
        "clip_grad_norm",
        case("clipping about half of the steps", max_norm=0.5),
        case("the largest entry", max_norm=0.2, norm_type=math.inf),
        case("another norm", max_norm=0.5, norm_type=1.5),
    ),
    "clip_grad_value": _clipping("clip_grad_value", case("some entries", clip_value=0.1)),
}
PAIRS = {f"torch_optim.{name}": pair for name, pair in _PAIRS.items()}
