"""Rounding that both sides share is allowed for, and hides no wrong formula."""

from functools import partial

import optax
import pytest
from torch import optim

import optax_ext
import torch_ref
from optax_ext import torch_optim
from parity_tests import compare
from tests.parity_tests.optimizer.faults import labels

adafactor = partial(torch_ref.AdafactorBigVision, lr=1e-3)
MATRICES = {"tall": (24, 17), "wide": (16, 21), "zero": (5, 3)}
PAIRS = {
    "state": (adafactor, optax_ext.adafactor_bv, {}),
    "arithmetic": (optim.Muon, torch_optim.muon, {"leaves": MATRICES}),
}


@pytest.mark.parametrize("name", PAIRS)
def test_an_equal_pair_matches(name):
    make_torch, port, options = PAIRS[name]
    report = compare(make_torch, port(1e-3), horizon=0, **options)
    assert report.ok, report
    assert report.max_error > 1e-9  # Or there was no rounding to allow for.


@pytest.mark.parametrize(("name", "dtype"), [("state", "float32"), ("arithmetic", "float64")])
def test_a_rate_within_the_rounding_is_a_mismatch(name, dtype):
    make_torch, port, _ = PAIRS[name]
    report = compare(make_torch, port(1.005e-3), dtype=dtype, steps=8, leaves=MATRICES)
    assert (report.first_bad_step, labels(report)) == (1, "Learning rate")
    assert "FAIL" in str(report)


def test_decay_that_carries_a_rounding_along_is_no_mismatch():
    leaves = {"a": (6, 4), "b": (3, 3), "tiny": (3, 4), "c": (32, 32)}
    make_torch = partial(optim.Muon, lr=0.02, weight_decay=1.0)
    tx = torch_optim.muon(0.02, weight_decay=1.0)
    assert compare(make_torch, tx, leaves=leaves, seed=3, steps=10, horizon=0)


def test_one_wrong_step_is_a_mismatch():
    tx = optax_ext.adafactor_bv(lambda t: 1e-3 * (1 + 0.3 * (t == 40)))
    assert compare(adafactor, tx, steps=45, leaves=MATRICES, diagnose=False).first_bad_step == 41


def test_a_fixed_tolerance_is_not_widened():
    assert not compare(adafactor, optax_ext.adafactor_bv(1e-3), tolerance=1e-9, diagnose=False)


def test_coarse_state_on_one_side_hides_no_rate_in_float32():
    tx = optax.adam(1.005e-3, mu_dtype="bfloat16")
    report = compare(optim.Adam, tx, dtype="float32", steps=8, leaves=MATRICES)
    assert (report.ok, report.measured_in) == (False, "float64")
    assert "Rounding" not in labels(report)
