"""timm's AdamW and Lion with caution and corrected decay, each as one optimizer for a moved run."""

from typing import Any

import optax
from jax.typing import DTypeLike

from optax_ext._core import (
    Leaves,
    Mask,
    PyTree,
    Rule,
    Scalar,
    Step,
    Storage,
    adam_step,
    counter,
    optimizer,
    with_caution,
)
from optax_ext._lion import lion_rule
from optax_ext.torch_optim import AdamState


def _timm_rule(rule: Rule, caution: bool, peak_rate: float | None) -> Rule:
    """The direction of `rule`, masked before the decay, which γ / peak_rate scales."""

    def update(step: Step, state: Any) -> tuple[Leaves, Any]:
        plain = step._replace(rate=-1.0, decays=[0.0] * len(step.decays))
        directions, state = rule.update(plain, state)
        if caution:
            directions = list(map(with_caution, directions, step.grads))
        factor = 1.0 if peak_rate is None else step.rate / peak_rate
        return step.descend(step.decayed(directions, factor)), state

    return Rule(rule.init, update, per_leaf=caution)


def timm_adamw(
    learning_rate: optax.ScalarOrSchedule,
    *,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    weight_decay: optax.ScalarOrSchedule = 1e-2,
    weight_decay_mask: Mask = None,
    amsgrad: bool = False,
    caution: bool = False,
    peak_rate: float | None = None,
    maximize: bool = False,
    state_dtype: DTypeLike | None = None,
    pack: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """`timm.optim.AdamWLegacy`."""
    storage = Storage.of(state_dtype)

    def init(params: PyTree) -> AdamState:
        nu_max = storage.unsigned(params) if amsgrad else None
        return AdamState(counter(), storage.signed(params), storage.unsigned(params), nu_max)

    rule = Rule(init, lambda step, state: adam_step(state, step.grads, step.n, b1, b2, eps))
    rule = _timm_rule(rule, caution, peak_rate)
    return optimizer(
        rule, learning_rate, weight_decay, weight_decay_mask, None, maximize, pack=pack
    )


def timm_lion(
    learning_rate: optax.ScalarOrSchedule,
    *,
    b1: Scalar = 0.9,
    b2: Scalar = 0.99,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    weight_decay_mask: Mask = None,
    caution: bool = False,
    peak_rate: float | None = None,
    maximize: bool = False,
    state_dtype: DTypeLike | None = None,
    pack: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """`timm.optim.Lion`."""
    rule = _timm_rule(lion_rule(b1, b2, state_dtype), caution, peak_rate)
    return optimizer(
        rule, learning_rate, weight_decay, weight_decay_mask, None, maximize, pack=pack
    )
