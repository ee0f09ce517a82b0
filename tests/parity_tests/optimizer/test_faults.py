"""Wrong ports fail with the right hint, and correct ones pass. faults.py runs the long table."""

import sys
from functools import partial

import jax.numpy as jnp
import numpy as np
import optax
import prodigyopt
import pytest
from lion_pytorch import Lion
from torch import optim
from torch.optim.lr_scheduler import LambdaLR

import optax_ext
from benchmarks.timm_files import from_timm
from optax_ext import torch_optim
from parity_tests import compare
from parity_tests._optimizer._diagnose._probes import Probes
from parity_tests._optimizer._stepping import Runners, Sides
from parity_tests._report import Kind
from parity_tests.suite.older_versions import MULTI_STEPS_TAKES_A_DTYPE
from tests.parity_tests.optimizer.faults import ADAM, CORRECT, FAULTS, Row, clip, labels, scheduled

FEW = {"tall": (6, 4), "square": (16, 16), "bias": (3,), "zero": (2,), "tiny": (2,)}


@pytest.mark.parametrize("name", FAULTS)
def test_fault_is_found_and_named(name):
    report = FAULTS[name].compare(steps=64 if "Drop" in name else 12, leaves=FEW)
    assert not report.ok
    assert labels(report) == FAULTS[name].labels
    assert report.hints == [str(finding) for finding in report.findings]


@pytest.mark.parametrize(("seed", "name"), list(enumerate(CORRECT)))
def test_correct_pair_passes_in_float32_and_float64(seed, name):
    """A float32 comparison holds the float64 one to 1e-6, so that gets its own short run."""
    assert CORRECT[name].compare(dtype="float32", seed=seed, steps=24, leaves=FEW)
    assert CORRECT[name].compare(seed=seed, steps=24, leaves=FEW).max_error < 1e-9


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_fault_smaller_than_the_rounding_is_found(dtype):
    report = FAULTS["AdamW, decay after the step"].compare(dtype=dtype, steps=5, leaves=FEW)
    assert (report.measured_in, labels(report)) == ("float64", "Decay order")


def test_lion_passes_in_bfloat16_despite_flipped_signs():
    report = CORRECT["Lion"].compare(dtype="bfloat16", steps=60)
    assert report.ok
    assert report.max_error > 0.01


def test_fault_that_only_float32_has_is_found():
    def halve_float32(updates, params):
        return {k: u / 2 if u.dtype == jnp.float32 else u for k, u in updates.items()}

    tx = optax.chain(ADAM, optax.stateless(halve_float32))
    report = compare(optim.Adam, tx, dtype="float32", steps=5, leaves=FEW)
    assert (report.first_bad_step, report.measured_in) == (1, "float32")


def test_first_bad_step_and_leaf():
    def nudge(step, grads, state, params):
        return {**grads, "bias": grads["bias"] + (step == 6)}, state

    report = compare(optim.Adam, ADAM, optax_hook=nudge, steps=9, leaves=FEW, diagnose=False)
    assert (report.first_bad_step, report.first_bad_leaf, report.hints) == (7, "bias", [])


sgd = partial(optim.SGD, lr=0.1)
OTHERS = {
    "a float32 rate": Row(optim.Adam, optax.adam(jnp.float32(1e-3)), "Rounding"),
    "too tight for float32": Row(
        optim.Adam, ADAM, "Rounding", {"dtype": "float32", "tolerance": 1e-12}
    ),
    "clipping's own eps is not rounding": Row(
        sgd,
        optax.chain(optax.clip_by_global_norm(1), optax.sgd(0.1)),
        "Clipping",
        {"torch_hook": clip},
    ),
    "Adadelta's eps is not a rate": Row(optim.Adadelta, optax.adadelta(1, eps=1e-8), "Threshold"),
    "a longer warm-up is not a rate": FAULTS["Warm-up a step early"]._replace(
        tx=optax.adamw(optax.linear_schedule(0, 1e-3, 40), weight_decay=0.1),
        labels="Step size",
        options={"steps": 30},
    ),
    "noise is not eps": Row(sgd, optax.noisy_sgd(0.1, key=0), "Unknown"),
    "accumulation is not momentum": Row(optim.Adam, optax.MultiSteps(ADAM, 2), "Accumulation"),
    "a warm-up of 1,000 against 2,000 is not a rate": Row(
        scheduled(sgd, LambdaLR, lambda t: min(1, t / 1000)),
        optax.sgd(optax.linear_schedule(0, 0.1, 2000)),
        "Schedule",
    ),
    "a slow decay is not rounding": Row(
        sgd, optax.sgd(optax.cosine_decay_schedule(0.1, 100_000)), "Schedule"
    ),
    "Prodigy's d0 is not a rate": Row(
        partial(prodigyopt.Prodigy, d0=1e-5), optax_ext.prodigy(), "Unknown"
    ),
    "Lion against Adam is not momentum": Row(partial(Lion, lr=1e-3), ADAM, "Different algorithms"),
    "AMSGrad in PyTorch alone": Row(partial(optim.Adam, amsgrad=True), ADAM, "Second moment"),
    "another rate and b1 are not decay": Row(
        optim.AdamW, optax.adamw(2e-3, b1=0.8, weight_decay=0.01), "Momentum"
    ),
    "the least scale of the weights is not a rate": Row(
        optim.Adafactor, torch_optim.adafactor(eps2=2e-3), "Weight size"
    ),
    "Lookahead is not momentum": Row(
        lambda params: from_timm("optim.lookahead", "Lookahead")(optim.Adam(params)),
        ADAM,
        "Unknown",
        {"steps": 13},
    ),
    "a rate inside the momentum is not the momentum": Row(
        partial(optim.SGD, lr=0.1, momentum=0.9),
        optax.chain(optax.scale_by_schedule(lambda t: -0.1 * 0.9**t), optax.trace(0.9)),
        "Unknown",
    ),
    "a clip after the second moment is not the second moment": Row(
        partial(from_timm("optim.adopt", "Adopt"), clip_exp=None),
        optax.contrib.adopt(1e-3),
        "Unknown",
    ),
    "one cause found, one not": Row(
        partial(optim.RMSprop, centered=True),
        optax.chain(optax.rmsprop(1e-2, 0.99, eps_in_sqrt=False), optax.add_decayed_weights(-1e-3)),
        "Weight decay + Unknown",
    ),
}


@pytest.mark.parametrize("name", OTHERS)
@pytest.mark.slow
def test_look_alikes_are_told_apart(name):
    row = OTHERS[name]
    assert labels(row.compare(**{"steps": 8, "leaves": FEW, **row.options})) == row.labels


def test_capturable_is_rounding_and_the_twin_in_use_is_not_suggested(monkeypatch):
    devices = "_get_capturable_supported_devices"  # PyTorch allows it on accelerators only.
    monkeypatch.setattr(sys.modules["torch.optim.adam"], devices, lambda *_, **__: ["cpu"])
    report = compare(partial(optim.Adam, capturable=True), torch_optim.adam(), steps=20, leaves=FEW)
    assert (labels(report), report.twin) == ("Rounding", None)


def test_accumulation_around_the_twin_does_not_suggest_the_twin():
    report = compare(optim.Adam, optax.MultiSteps(torch_optim.adam(), 4), steps=12, leaves=FEW)
    assert (labels(report), report.twin) == ("Accumulation", None)


class Accumulating(optim.Adam):
    """Steps once in `every` calls, on the clipped mean of their gradients."""

    def __init__(self, params, every):
        super().__init__(params)
        self.every, self.seen = every, []

    def step(self):
        params = self.param_groups[0]["params"]
        self.seen.append([param.grad for param in params])
        if len(self.seen) == self.every:
            for param, *grads in zip(params, *self.seen, strict=True):
                param.grad = sum(grads) / self.every
            self.seen = []
            clip(0, self)
            super().step()


@pytest.mark.parametrize(
    ("every", "threshold", "b2", "expected"),
    [
        (2, 1.0, 0.999, "Rounding" if MULTI_STEPS_TAKES_A_DTYPE else ""),  # It adds in float32.
        (2, 0.5, 0.999, "Clipping"),
        (1, 1.01, 0.999, "Clipping"),
        pytest.param(2, 1.01, 0.999, "Clipping", marks=pytest.mark.slow),
        pytest.param(16, 0.5, 0.999, "Clipping", marks=pytest.mark.slow),
        pytest.param(2, 1.0, 0.99, "Unknown", marks=pytest.mark.slow),
    ],
)
def test_a_fault_under_multi_steps_is_not_rounding(every, threshold, b2, expected):
    inner = optax.chain(torch_optim.clip_grad_norm(threshold), torch_optim.adam(b2=b2))
    row = Row(partial(Accumulating, every=every), optax.MultiSteps(inner, every))
    assert labels(row.compare(steps=6 * max(every, 2), leaves=FEW)) == expected


def test_master_weights_give_no_wrong_hint():
    report = compare(sgd, optax_ext.master_weights(optax.sgd(0.2)), steps=3, leaves=FEW)
    assert labels(report) in ("Unknown", "Learning rate")


def test_probe_that_raises_leaves_the_verdict():
    def refuse_huge(step, optimizer):
        if optimizer.param_groups[0]["params"][0].grad.abs().max() > 1e3:
            raise OverflowError("huge")

    report = compare(sgd, optax.sgd(0.2), torch_hook=refuse_huge, steps=2, leaves=FEW)
    assert report.hints == ["Unknown: a probe could not run (OverflowError: huge)."]


def test_a_bug_in_the_diagnosis_is_not_hidden(monkeypatch):
    monkeypatch.setattr(Probes, "are_parallel", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        compare(sgd, optax.sgd(0.2), steps=2, leaves={"w": (2,)})


def test_a_pair_that_rounds_and_stands_still_at_zero_weights_is_probed():
    class Multiplicative(optim.SGD):
        def step(self):
            (p,) = self.param_groups[0]["params"]
            p.data -= (0.1 * p.grad * p.data).bfloat16()

    def faster_near_zero(grads, params):
        g, p = grads["w"], params["w"]
        return {"w": (-0.1 * g * p * (1 + (abs(p) < 0.2))).astype("bfloat16").astype(float)}

    report = compare(Multiplicative, optax.stateless(faster_near_zero), steps=2, leaves={"w": (8,)})
    assert report.hints[0].startswith("Unknown: no known cause fits the probes.")


def test_a_finding_has_a_kind_and_a_place():
    def finding(name):
        (found,) = FAULTS[name].compare(steps=24, leaves=FEW).findings
        return found

    mask, late = finding("AdamW, mask left out"), finding("Cosine a step late")
    assert (mask.kind, mask.leaves) == (Kind.WEIGHT_DECAY, ["bias"])
    assert (late.kind, late.leaves, late.offset) == (Kind.SCHEDULE_OFFSET, [], -1)
    assert mask.kind == "Weight decay"


@pytest.mark.parametrize("probe", [{"gradient": "randon"}, {"gradient": "zero", "at": "hold"}])
def test_a_mistyped_probe_is_an_error(probe):
    runners = Runners.create(Sides(sgd, ADAM), {"w": (2,)}, "float64", "cpu")
    runners.reset(np.ones(2))
    for runner in runners:
        runner.step(1, np.ones(2), None)
    with pytest.raises(KeyError, match=r"randon|hold"):
        Probes(runners, 1, 1)(**probe)
