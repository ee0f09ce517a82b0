"""What would bite in a long run is a finding, and an equal pair has none."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from torch import optim
from torch.optim.lr_scheduler import CosineAnnealingLR, LambdaLR, MultiStepLR, OneCycleLR, StepLR

import optax_ext
import torch_ref
from optax_ext import torch_optim
from parity_tests import assert_parity, compare
from parity_tests._optimizer._stepping import Skipper
from parity_tests._optimizer._stepping._skipping import _own_length
from parity_tests.pairs import load_pairs
from tests.parity_tests.optimizer.faults import ADAM, CORRECT, scheduled, sgd

SGD, FEW = optax.sgd(0.1), {"w": (6, 4), "bias": (3,)}
# A vector needs one compile for its larger size, where a matrix needs four.
short = partial(compare, steps=4, leaves={"w": (8,), "bias": (3,)}, horizon=20_000)


def found(report):
    assert report.first_bad_step is None, report
    assert report.ok == (not report.findings)
    assert report.hints == [str(finding) for finding in report.findings]
    return [(finding.kind, finding.step) for finding in report.findings]


def drops(*steps):
    return optax.sgd(optax.piecewise_constant_schedule(0.1, dict.fromkeys(steps, 0.1)))


RATES = {
    "a drop": (scheduled(sgd, StepLR, 1000), SGD, 1001),
    "a drop in Optax": (sgd, drops(12_345), 12_346),
    "a drop one step late": (scheduled(sgd, MultiStepLR, [9000]), drops(9001), 9001),
    "no cosine after the warm-up": (
        scheduled(optim.Adam, LambdaLR, lambda t: min(1, t / 500)),
        optax.adam(optax.warmup_cosine_decay_schedule(0, 1e-3, 500, 10_000)),
        502,
    ),
}


@pytest.mark.parametrize("name", RATES)
def test_the_first_step_at_which_the_rates_differ(name):
    make_torch, tx, step = RATES[name]
    assert found(short(make_torch, tx)) == [("Schedule", step)]


def test_a_later_rate_is_a_mismatch():
    with pytest.raises(AssertionError, match="first differ at step 1001"):
        assert_parity(scheduled(sgd, StepLR, 1000), SGD, steps=2, leaves={"w": (2,)}, horizon=2000)
    report = short(sgd, drops(100_000), horizon=None)
    assert str(report).startswith("MISMATCH beyond 4 float64 steps that agree")
    assert "give its length as horizon" in report.hints[0]
    assert report.hints[0] in report._repr_html_().replace("&#x27;", "'")
    assert (report.to_dict()["ok"], report.to_dict()["findings"][0]["step"]) == (False, 100_001)


def test_the_horizon_is_kept_to_and_stated():
    assert short(sgd, drops(500), horizon=500).findings == []
    for options in ({"horizon": 0}, {"horizon": None, "diagnose": False}):
        report = short(sgd, drops(500), **options)
        assert (report.findings, report.horizon, "Not tried" in str(report)) == ([], 0, True)


def test_the_default_horizon_ends_with_the_schedule():
    cosine = scheduled(sgd, CosineAnnealingLR, 50), optax.sgd(optax.cosine_decay_schedule(0.1, 50))
    report = short(*cosine, horizon=None)
    assert (report.findings, report.horizon, len(report.not_reached)) == ([], 51, 1)
    assert found(short(*cosine, horizon=60)) == [("Schedule", 52)]
    one_cycle = scheduled(sgd, partial(OneCycleLR, cycle_momentum=False), 0.1, 300)
    report = short(one_cycle, optax.sgd(torch_optim.one_cycle_lr(0.1, 300)), horizon=None)
    assert (report.findings, report.horizon) == ([], 300)


FALL = 1 - np.arange(10) / 10
COSINE = (1 + np.cos(np.pi * np.arange(31) / 10)) / 2


@pytest.mark.parametrize(
    ("rates", "length"),
    [
        (np.r_[0.5, FALL, np.zeros(9)], 12),
        (np.r_[FALL, np.full(5, 0.1), FALL / 20, np.zeros(9)], 26),  # A pause is no end.
        (np.r_[FALL, 0, -0.1, -0.2], 11),
        (np.r_[0, 0.5, COSINE], 13),
        (np.r_[FALL[::-1], np.ones(9)], None),  # A warm-up.
        (np.r_[np.ones(9), np.full(9, 0.1)], None),  # A drop.
        (np.r_[FALL, 0, FALL[::-1], FALL], None),  # A triangle.
        (np.r_[COSINE[:10], COSINE[:10], COSINE[:10]], None),  # Restarts.
        (np.r_[COSINE[:15], np.ones(20)], None),  # Another stage follows.
    ],
)
def test_only_the_end_of_a_decay_is_a_schedules_own_length(rates, length):
    assert _own_length(rates) == length


@pytest.mark.slow
def test_the_default_horizon_reaches_the_end_of_a_long_schedule():
    report = short(scheduled(sgd, MultiStepLR, [130_000]), SGD, horizon=None)
    assert found(report) == [("Schedule", 130_001)]


def test_clipping_on_one_side():
    report = short(optim.Adam, optax.chain(optax.clip_by_global_norm(10), ADAM))
    assert found(report) == [("Clipping", None)]


def test_a_threshold_on_the_size_of_a_leaf():
    make_torch = partial(torch_ref.AdafactorBigVision, lr=1e-3, min_dim_size_to_factor=128)
    tx = optax_ext.adafactor_bv(1e-3, min_dim_size_to_factor=32)
    assert found(short(make_torch, tx, leaves=FEW, horizon=5)) == [("Leaf size", None)]


def test_a_cap_that_binds_late():
    make_torch = partial(torch_ref.AdafactorBigVision, lr=1e-3, beta2_cap=0.99, momentum=None)
    tx = optax_ext.adafactor_bv(1e-3, momentum=None)
    assert found(short(make_torch, tx)) == [("Late steps", 317)]  # 317^-0.8 < 0.01


@pytest.mark.parametrize(("rho", "findings"), [(4.0, [("Hessian", None)]), (0.04, [])])
def test_a_hessian_that_no_hook_updates(rho, findings):
    report = short(partial(torch_ref.SophiaG, rho=0.04), optax_ext.sophia_g(rho=rho), horizon=5)
    assert found(report) == findings
    assert "Not reached: the Hessian" in str(report)


ADAMW = partial(optim.AdamW, lr=1e-4), torch_optim.adamw(1e-4)
# Prodigy's steps grow only if the first ones are kept.
PRODIGY = partial(torch_ref.Prodigy, rounding="nearest"), optax_ext.prodigy(rounding="nearest")
at_random = partial(optax_ext.stochastic_rounding, key=jax.random.key(0))


@pytest.mark.parametrize(
    ("pair", "wrap", "findings"),
    [
        (ADAMW, at_random, [("Rounding", None)]),
        (ADAMW, optax_ext.master_weights, [("Rounding", None)]),
        (ADAMW, optax.chain, []),
        (PRODIGY, at_random, [("Rounding", None)]),
    ],
)
def test_small_steps_that_only_optax_keeps(pair, wrap, findings):
    report = short(pair[0], wrap(pair[1]), dtype="bfloat16", horizon=5)
    assert found(report) == findings
    assert all("Optax keeps steps too small" in hint for hint in report.hints)
    assert "steps too small for bfloat16 weights" in report.reached


def test_our_default_rounding_is_named_and_the_remedy_works():
    check = partial(short, tx=optax.lion(1e-4, weight_decay=0), dtype="bfloat16", horizon=5)
    report = check(partial(torch_ref.Lion, lr=1e-4, weight_decay=0))
    assert found(report) == [("Rounding", None)]
    assert report.hints[0].startswith("Rounding: PyTorch keeps")
    assert "rounding='nearest'" in report.hints[0]
    assert found(check(partial(torch_ref.Lion, lr=1e-4, weight_decay=0, rounding="nearest"))) == []


def test_rounding_on_one_side_is_named_after_a_mismatch_too():
    options = {"dtype": "bfloat16", "tolerance": 0.1, "leaves": {"w": (256,)}}
    report = short(torch_ref.Lion, optax_ext.lion(rounding="nearest"), **options)
    assert (report.ok, [finding.kind for finding in report.findings]) == (False, ["Rounding"])
    assert "rounding='nearest'" in report.hints[0]


def test_small_steps_are_said_to_be_out_of_reach():
    (part,) = short(ADAMW[0], at_random(ADAMW[1]), horizon=0).not_reached
    assert part == "stochastic rounding or master weights, since the weights are float64"
    decayed = partial(optim.AdamW, lr=0.1), torch_optim.adamw(0.1)  # By 1e-3 of a weight a step.
    (part,) = short(*decayed, dtype="bfloat16", horizon=5).not_reached
    assert part == "steps too small for bfloat16 weights, since no trial gave any"


def test_a_trial_that_cannot_run_is_stated():
    tied = optax.stateless(lambda grads, _: {**grads, "w": grads["w"] * jnp.ones(8)})
    report = short(sgd, optax.chain(tied, SGD), horizon=5)
    assert found(report) == []
    assert [part.partition(" (")[0] for part in report.not_reached] == ["larger leaves"]


def test_a_bug_in_looking_ahead_is_not_hidden(monkeypatch):
    monkeypatch.setattr(Skipper, "sample", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        short(sgd, SGD)


@pytest.mark.parametrize("betas", [0.9, ()])
def test_betas_that_are_no_pair_do_not_stop_the_search(betas):
    make_torch = scheduled(lambda params: sgd([{"params": params, "betas": betas}]), StepLR, 30)
    assert found(short(make_torch, SGD, horizon=50)) == [("Schedule", 31)]


def test_a_counter_that_cannot_hold_the_horizon_is_not_skipped():
    counter = optax.GradientTransformation(lambda _: jnp.int8(0), lambda g, n, _: (g, n + 1))
    report = short(sgd, optax.chain(counter, SGD), horizon=200)
    assert (found(report), report.horizon, report.not_reached) == ([], 200, [])


@pytest.mark.slow
def test_a_rate_that_skipping_would_miss_is_no_false_alarm():
    def cut(step, optimizer):
        optimizer.param_groups[0]["lr"] *= 0.1 if step == 4321 else 1

    def hide_the_scheduler(params):
        optimizer, scheduler = scheduled(sgd, MultiStepLR, [4321])(params)
        optimizer.register_step_post_hook(lambda *_: scheduler.step())
        return optimizer

    product = optax.GradientTransformation(
        lambda params: jnp.ones(()),
        lambda grads, rate, params: (optax.tree.scale(-0.1 * rate, grads), rate * 0.999),
    )
    for report in (
        short(sgd, drops(4321), torch_hook=cut),
        short(hide_the_scheduler, drops(4321)),
        short(scheduled(sgd, LambdaLR, lambda t: 0.999**t), product),
    ):
        assert (found(report), report.horizon, len(report.not_reached)) == ([], 2100, 1)


@pytest.mark.slow
@pytest.mark.parametrize("name", CORRECT)
def test_a_correct_pair_has_no_findings(name):
    report = CORRECT[name].compare(horizon=None, steps=10)
    assert found(report) == []
    assert len(report.reached) == 3


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in load_pairs() if "." not in name])
def test_our_own_pair_has_no_findings(name):
    pair = load_pairs()[name]
    report = pair.compare(pair.cases[0], steps=10, horizon=10_000)
    assert (found(report), report.not_reached) == ([], [])
