"""Planted faults with the hint that each deserves, and correct pairs that must never be flagged.

The whole table, in float64 and float32, with the correct pairs on 20 seeds:

    python -m tests.parity_tests.optimizer.faults
"""

import argparse
import sys
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
import prodigyopt
import torch
from lion_pytorch import Lion
from torch import optim
from torch.optim.lr_scheduler import CosineAnnealingLR, ExponentialLR, LambdaLR, StepLR

from parity_tests import compare


class Row(NamedTuple):
    make_torch: object
    tx: object
    labels: str = ""  # Those of the right hints, in order, joined by " + ".
    options: dict = {}  # noqa: RUF012

    def compare(self, **options):
        return compare(self.make_torch, self.tx, **{"horizon": 0, **self.options, **options})


def labels(report):
    return " + ".join(hint.partition(":")[0] for hint in report.hints)


def scheduled(make_optimizer, scheduler, *args):
    def make(params):
        optimizer = make_optimizer(params)
        return optimizer, scheduler(optimizer, *args)

    return make


def each_leaf(function):
    """A transformation that maps each (update, weight) through `function`."""
    return optax.stateless(lambda updates, params: jax.tree.map(function, updates, params))


def adam_by_hand(*, first=lambda t: t, second=lambda t: t, folded=False):
    """Adam at 1e-3. `first` and `second` give the counts in its two bias corrections."""

    def update(grads, state, params):
        t, m, v = state
        t, m = t + 1, optax.tree.update_moment(grads, m, 0.9, 1)
        v = optax.tree.update_moment(grads, v, 0.999, 2)
        c1, c2 = 1 - 0.9 ** first(t), jnp.sqrt(1 - 0.999 ** second(t))
        eps = 1e-8 / c2 if folded else 1e-8
        steps = jax.tree.map(lambda m, v: -1e-3 * m / c1 / (jnp.sqrt(v) / c2 + eps), m, v)
        return steps, (t, m, v)

    def init(params):
        return jnp.zeros((), int), optax.tree.zeros_like(params), optax.tree.zeros_like(params)

    return optax.GradientTransformation(init, update)


def centre(axis):
    return each_leaf(lambda g, _: g - g.mean(axis, keepdims=True) if g.ndim == 2 else g)


def centre_rows(step, optimizer):
    for p in optimizer.param_groups[0]["params"]:
        if p.ndim == 2:
            p.grad -= p.grad.mean(1, keepdim=True)


def clip(step, optimizer):
    torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)


def clip_like_torch(grads, params):
    return optax.tree.scale(jnp.minimum(1, 1 / (optax.tree.norm(grads) + 1e-6)), grads)


class LookAheadSGD(optim.SGD):
    """SGD on the gradient at θ + 0.05·g, as in SAM without its norm."""

    @torch.no_grad()
    def step(self, closure):
        params = self.param_groups[0]["params"]
        saved = [p.clone() for p in params]
        for p in params:
            p += 0.05 * p.grad
        closure()
        for p, value in zip(params, saved, strict=True):
            p.copy_(value)
        super().step()


def look_ahead_sgd(rho):
    def update(grads, state, params, *, grad_fn):
        return optax.tree.scale(-0.1, grad_fn(optax.tree.add_scale(params, rho, grads))), state

    return optax.GradientTransformationExtraArgs(lambda params: (), update)


def never(t):
    return jnp.inf


def ramp(t):
    return jnp.minimum(1, t / 20)


def all_but_bias(params):
    return {name: name != "bias" for name in params}


adam, adamw = optim.Adam, partial(optim.AdamW, weight_decay=0.1)
sgd, momentum = partial(optim.SGD, lr=0.1), partial(optim.SGD, lr=0.05, momentum=0.9)
lion = partial(Lion, lr=1e-3, weight_decay=0.1)
rmsprop = partial(optim.RMSprop, lr=1e-3)
warm_adamw = scheduled(adamw, LambdaLR, lambda t: min(1, t / 20))
cosine_sgd = scheduled(momentum, CosineAnnealingLR, 200)
cosine = optax.cosine_decay_schedule(0.05, 200)
chain, ADAM = optax.chain, optax.adam(1e-3)
NO_BIAS_DECAY = {"groups": {"bias": {"weight_decay": 0.0}}}

CORRECT = {
    "Adam": Row(adam, ADAM),
    "SGD with momentum": Row(momentum, optax.sgd(0.05, 0.9)),
    "Adamax": Row(optim.Adamax, optax.adamax(2e-3)),
    "Adadelta": Row(optim.Adadelta, optax.adadelta(1.0)),
    "Lion": Row(lion, optax.lion(1e-3, weight_decay=0.1)),
    "RMSprop": Row(rmsprop, optax.rmsprop(1e-3, 0.99, eps_in_sqrt=False)),
    "AdamW with warm-up and groups": Row(
        warm_adamw,
        optax.adamw(lambda t: 1e-3 * ramp(t), weight_decay=0.1, mask=all_but_bias),
        options=NO_BIAS_DECAY,
    ),
    "Adam with L2": Row(
        partial(adam, weight_decay=0.1), chain(optax.add_decayed_weights(0.1), ADAM)
    ),
    "SGD with a cosine and clipping": Row(
        cosine_sgd,
        chain(optax.stateless(clip_like_torch), optax.sgd(cosine, 0.9)),
        options={"torch_hook": clip},
    ),
    "SGD with a closure": Row(
        partial(LookAheadSGD, lr=0.1), look_ahead_sgd(0.05), options={"closure": True}
    ),
}

STOCK = {
    "AdamW at both defaults": Row(optim.AdamW, optax.adamw(1e-3), "Weight decay"),
    "RMSprop with the same decay": Row(rmsprop, optax.rmsprop(1e-3, 0.99), "Eps"),
    "Adam's decay against adamw": Row(
        partial(adam, weight_decay=0.01), optax.adamw(1e-3, weight_decay=0.01), "Coupled decay"
    ),
    "prodigyopt against contrib": Row(
        prodigyopt.Prodigy, optax.contrib.prodigy(), "Bias correction"
    ),
    "AMSGrad": Row(partial(adam, amsgrad=True), optax.amsgrad(1e-3), "Second moment"),
    "NAdam": Row(optim.NAdam, optax.nadam(2e-3), "Momentum"),
}

FAULTS = {
    **STOCK,
    "Adam, rate doubled": Row(adam, optax.adam(2e-3), "Learning rate"),
    "AdamW, rate 0.1% off": Row(adamw, optax.adamw(1.001e-3, weight_decay=0.1), "Learning rate"),
    "Lion, rate times 0.3": Row(lion, optax.lion(3e-4, weight_decay=0.1), "Learning rate"),
    "SGD, average for a sum": Row(
        momentum, chain(optax.ema(0.9, debias=False), optax.scale(-0.05)), "Learning rate"
    ),
    "Adam, a group's rate lost": Row(
        adam, ADAM, "Learning rate", {"groups": {"bias": {"lr": 2e-3}}}
    ),
    "AdamW, decay left out": Row(adamw, ADAM, "Weight decay"),
    "Lion, Optax's default decay": Row(lion, optax.lion(1e-3), "Weight decay"),
    "AdamW, mask left out": Row(
        adamw, optax.adamw(1e-3, weight_decay=0.1), "Weight decay", NO_BIAS_DECAY
    ),
    "AdamW, decay not scheduled": Row(
        warm_adamw,
        chain(optax.adam(lambda t: 1e-3 * ramp(t)), optax.add_decayed_weights(-1e-4)),
        "Weight decay",
    ),
    "SGD, L2 halved": Row(
        partial(momentum, weight_decay=0.02),
        chain(optax.add_decayed_weights(0.01), optax.sgd(0.05, 0.9)),
        "Weight decay",
    ),
    "AdamW, decay before Adam": Row(
        adamw, chain(optax.add_decayed_weights(0.1), ADAM), "Coupled decay"
    ),
    "SGD, decay after momentum": Row(
        partial(momentum, weight_decay=0.01),
        chain(optax.trace(0.9), optax.add_decayed_weights(0.01), optax.scale(-0.05)),
        "Coupled decay",
    ),
    "AdamW, decay after the step": Row(
        adamw, chain(ADAM, each_leaf(lambda u, p: u - 1e-4 * (p + u))), "Decay order"
    ),
    "Adam, uncorrected": Row(adam, adam_by_hand(first=never, second=never), "Bias correction"),
    "Adam, v uncorrected": Row(adam, adam_by_hand(second=never), "Bias correction"),
    "Adam, counted from 2": Row(
        adam, adam_by_hand(first=lambda t: t + 1, second=lambda t: t + 1), "Bias correction"
    ),
    "RMSprop, corrected": Row(
        rmsprop,
        optax.rmsprop(1e-3, 0.99, eps_in_sqrt=False, bias_correction=True),
        "Bias correction",
    ),
    "Adam, eps in the root": Row(adam, optax.adam(1e-3, eps=0, eps_root=1e-8), "Eps"),
    "Adam, eps of 1e-7": Row(adam, optax.adam(1e-3, eps=1e-7), "Eps"),
    "Adam, eps before correction": Row(adam, adam_by_hand(folded=True), "Eps"),
    "Adagrad at both defaults": Row(optim.Adagrad, optax.adagrad(1e-2), "Eps"),
    "Warm-up a step early": Row(
        warm_adamw,
        optax.adamw(lambda t: 1e-3 * ramp(t + 1), weight_decay=0.1),
        "Schedule off by one",
    ),
    "Cosine a step late": Row(
        cosine_sgd, optax.sgd(lambda t: cosine(jnp.maximum(t - 1, 0)), 0.9), "Schedule off by one"
    ),
    "Exponential a step early": Row(
        scheduled(adam, ExponentialLR, 0.99),
        optax.adam(lambda t: 1e-3 * 0.99 ** (t + 1)),
        "Schedule off by one",
    ),
    "Drop at step 61 for 60": Row(
        scheduled(sgd, StepLR, 60),
        optax.sgd(optax.piecewise_constant_schedule(0.1, {61: 0.1})),
        "Schedule off by one",
    ),
    "Cosine too short": Row(
        cosine_sgd, optax.sgd(optax.cosine_decay_schedule(0.05, 180), 0.9), "Step size"
    ),
    "Adam, rate not negated": Row(
        adam, chain(optax.scale_by_adam(), optax.scale(1e-3)), "Flipped sign"
    ),
    "AdamW, maximize lost": Row(
        partial(adamw, maximize=True), optax.adamw(1e-3, weight_decay=0.1), "Flipped sign"
    ),
    "Centred on the wrong axis": Row(
        sgd, chain(centre(0), optax.sgd(0.1)), "Layout", {"torch_hook": centre_rows}
    ),
    "Scaled by the first axis": Row(
        adam,
        chain(ADAM, each_leaf(lambda u, _: u * len(u) ** -0.5 if u.ndim == 2 else u)),
        "Learning rate",
    ),
    "Square gradient transposed": Row(
        adam, chain(each_leaf(lambda g, _: g.T if g.shape == (16, 16) else g), ADAM), "Layout"
    ),
    "Adam, state in bfloat16": Row(adam, optax.adam(1e-3, mu_dtype=jnp.bfloat16), "Rounding"),
    "Adam, b1 of 0.85": Row(adam, optax.adam(1e-3, b1=0.85), "Momentum"),
    "Lion, betas swapped": Row(lion, optax.lion(1e-3, 0.99, 0.9, weight_decay=0.1), "Momentum"),
    "SGD, Nesterov": Row(momentum, optax.sgd(0.05, 0.9, nesterov=True), "Momentum"),
    "Adam, b2 of 0.99": Row(adam, optax.adam(1e-3, b2=0.99), "Second moment"),
    "Clipping left out": Row(adam, ADAM, "Clipping", {"torch_hook": clip}),
    "Clipping by value": Row(
        sgd, chain(optax.clip(0.1), optax.sgd(0.1)), "Clipping", {"torch_hook": clip}
    ),
    "SAM's rho doubled": Row(
        partial(LookAheadSGD, lr=0.1), look_ahead_sgd(0.1), "Closure", {"closure": True}
    ),
    "LAMB for AdamW": Row(adamw, optax.lamb(1e-3, eps=1e-8, weight_decay=0.1), "Weight size"),
    "Rate and decay both wrong": Row(adamw, optax.adamw(2e-3), "Learning rate + Weight decay"),
    "Eps and coupling both wrong": Row(
        partial(adam, weight_decay=0.1),
        optax.adamw(1e-3, eps=1e-6, weight_decay=0.1),
        "Eps + Coupled decay",
    ),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--dtype", nargs="+", default=["float64", "float32"])
    args = parser.parse_args()
    is_good = True
    for dtype in args.dtype:
        found = right = flagged = 0
        for name, row in FAULTS.items():
            report = row.compare(dtype=dtype)
            found, right = found + (not report.ok), right + (labels(report) == row.labels)
            note = "" if labels(report) == row.labels else f"  (expected: {row.labels})"
            print(f"{dtype} {name:30} {labels(report) or 'MISSED'}{note}", flush=True)
        for name, row in CORRECT.items():
            bad = [seed for seed in range(args.seeds) if not row.compare(dtype=dtype, seed=seed)]
            flagged += len(bad)
            print(f"{dtype} {name:30} flagged on seeds: {bad or 'none'}", flush=True)
        print(
            f"{dtype}: {found} of {len(FAULTS)} faults found, {right} with the right hint; "
            f"{flagged} of {len(CORRECT) * args.seeds} correct runs flagged"
        )
        is_good &= found == len(FAULTS) and right >= 0.8 * len(FAULTS) and not flagged
    return 0 if is_good else 1


if __name__ == "__main__":
    sys.exit(main())
