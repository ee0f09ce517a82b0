"""What the checker and the config readers make of 8-bit state."""

import functools

import jax
import numpy as np
import optax
import pytest
import torch

import optax_ext
from optax_ext import torch_optim
from parity_tests import compare
from parity_tests._optimizer._stepping import _eight_bit

torchao_optim = pytest.importorskip("torchao.optim")
AdamW8bit = torchao_optim.AdamW8bit
adamw_8bit = functools.partial(torch_optim.adamw, state_dtype="8bit", like_torchao=True)
LEAVES = {"tall": (80, 64), "bias": (7,)}
slow = pytest.mark.slow


@slow
def test_a_twin_agrees_and_is_told_of_the_leaves_that_torchao_does_not_quantise():
    report = compare(AdamW8bit, adamw_8bit())
    assert report.first_bad_step is None
    assert report.max_error < 1e-4
    (finding,) = report.findings
    assert finding.kind == "8-bit state"
    assert "larger leaves, of shape" in finding.evidence
    assert "no multiple of 256" in finding.evidence


@slow
@pytest.mark.parametrize("both", [False, True])
def test_torchaos_stochastic_rounding_is_looked_for_on_the_other_side(both):
    make_torch = functools.partial(torchao_optim._AdamW, lr=1e-4, bf16_stochastic_round=True)
    tx = torch_optim.adamw(1e-4)
    tx = optax_ext.stochastic_rounding(tx, jax.random.key(0)) if both else tx
    report = compare(make_torch, tx, dtype="bfloat16", steps=4, horizon=5, leaves={"w": (64,)})
    assert report.ok == both
    assert "steps too small for bfloat16 weights" in report.reached
    assert [hint[:23] for hint in report.hints] == ([] if both else ["Rounding: PyTorch keeps"])


@slow
def test_the_runs_would_part_if_ties_were_not_settled(monkeypatch):
    check = functools.partial(compare, AdamW8bit, adamw_8bit(), diagnose=False, steps=100)
    assert check(leaves={"wide": (256, 256)}).ok
    monkeypatch.setattr(_eight_bit, "settle_ties", lambda *_: None)
    assert not check(leaves={"wide": (256, 256)}).ok


@slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_twin_matches_in_narrow_dtypes(dtype):
    assert compare(AdamW8bit, adamw_8bit(), dtype=dtype, steps=40, horizon=0, leaves=LEAVES).ok


@pytest.mark.parametrize(
    ("make_torch", "tx", "leaves", "words"),
    [
        (torch.optim.AdamW, adamw_8bit(), None, "Optax keeps the state of 'tall', 'tiny' in 8"),
        *(
            pytest.param(*row, marks=slow)
            for row in [
                (AdamW8bit, optax.adamw(1e-3, weight_decay=0.01), None, "and Optax in floats"),
                (AdamW8bit, adamw_8bit(), LEAVES | {"odd": (65, 65)}, "'odd' in 8 bits, but"),
                (functools.partial(AdamW8bit, block_size=128), adamw_8bit(), LEAVES, "of 128"),
                (torchao_optim.AdamW4bit, adamw_8bit(), LEAVES, "a format that Optax lacks"),
            ]
        ),
    ],
)
def test_state_that_is_stored_otherwise_is_the_one_cause(make_torch, tx, leaves, words):
    report = compare(make_torch, tx, steps=5, leaves=leaves)
    assert report.first_bad_step == 2
    assert [finding.kind for finding in report.findings] == ["8-bit state"]
    assert words in report.hints[0]


@slow
@pytest.mark.parametrize(
    ("options", "kind"),
    [
        (dict(learning_rate=1.01e-3), "Learning rate"),
        (dict(weight_decay=0.1), "Weight decay"),
        (dict(weight_decay=0), "Weight decay"),
        (dict(eps=1e-6), "Eps"),
        (dict(b1=0.8), "Momentum"),
    ],
)
def test_another_cause_is_not_blamed_on_the_state(options, kind):
    report = compare(AdamW8bit, adamw_8bit(**options), steps=20, leaves=LEAVES)
    assert [finding.kind for finding in report.findings] == [kind]


def one_outlier_and_one_rare_entry(params, step):
    grads = np.ones(4096)
    grads[0], grads[1] = 100, 1e-3
    return {"w": grads}


@pytest.mark.parametrize(
    "problem",
    [
        pytest.param({}, marks=slow),
        # A single code differs, and by one, which must not be taken for a tie.
        {"leaves": {"w": (4096,)}, "gradients": one_outlier_and_one_rare_entry},
    ],
)
def test_the_default_rounding_is_told_to_follow_torchaos(problem):
    report = compare(AdamW8bit, adamw_8bit(like_torchao=False), steps=5, **problem)
    assert (report.ok, [finding.kind for finding in report.findings]) == (False, ["8-bit state"])
    assert "like_torchao=True" in report.hints[0]
    assert compare(AdamW8bit, adamw_8bit(like_torchao=True), steps=5, horizon=0, **problem).ok


@slow
def test_two_causes_are_both_named():
    report = compare(AdamW8bit, torch_optim.adamw(2e-3, weight_decay=0.005), steps=5)
    assert [finding.kind for finding in report.findings][:2] == ["8-bit state", "Learning rate"]


def test_small_leaves_are_said_not_to_reach_the_state():
    report = compare(AdamW8bit, adamw_8bit(), steps=3, horizon=0, leaves={"bias": (7,)})
    assert report.ok
    assert "no leaf has 4,096 weights" in report.not_reached[0]
