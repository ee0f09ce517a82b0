"""Arithmetic in low precision is lifted to float64, so it hides no wrong formula."""

from functools import partial

import jax
import jax.numpy as jnp
import optax
import pytest
import torch
from torch import optim

import optax_ext
import torch_ref
from optax_ext import torch_optim
from parity_tests import compare
from tests.parity_tests.optimizer.faults import labels

adafactor = partial(torch_ref.AdafactorBigVision, lr=1e-3)
MATRICES = {"tall": (24, 17), "zero": (3, 5)}
quick = partial(compare, steps=8, horizon=0, leaves=MATRICES)
PAIRS = {"state": (adafactor, optax_ext.adafactor_bv), "arithmetic": (optim.Muon, torch_optim.muon)}


@pytest.mark.parametrize("name", PAIRS)
def test_an_equal_pair_is_held_to_the_bound_of_float64(name):
    make_torch, port = PAIRS[name]
    report = quick(make_torch, port(1e-3), steps=40)
    assert (report.ok, report.lifted) == (True, "bfloat16")
    assert max(map(max, report.tolerances.values())) == 1e-9
    assert "float64 in place of bfloat16" in str(report)
    assert torch.get_default_dtype() == torch.float32


@pytest.mark.parametrize(("name", "dtype"), [("state", "float32"), ("arithmetic", "float64")])
def test_a_rate_far_within_the_rounding_is_a_mismatch(name, dtype):
    make_torch, port = PAIRS[name]
    report = quick(make_torch, port(1.0001e-3), dtype=dtype)
    assert (report.first_bad_step, labels(report)) == (1, "Learning rate")


def test_muons_scaling_by_shape_is_a_rate_and_not_a_layout():
    report = quick(partial(optim.Muon, adjust_lr_fn="match_rms_adamw"), torch_optim.muon())
    assert labels(report) == "Learning rate"
    assert "adjust_lr_fn" in report.hints[0]


def test_coarse_state_on_one_side_hides_no_rate_in_float32():
    report = quick(optim.Adam, optax.adam(1.005e-3, mu_dtype="bfloat16"), dtype="float32")
    assert (labels(report), report.measured_in) == ("Rounding + Learning rate", "float64")
    assert "0.9 to 0.8984375" in report.hints[0]


def orthogonalized(x, norm, times):
    x = x / (norm(x) + 1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = times(3.4445, x) + (times(-4.775, gram) + times(2.0315, gram) @ gram) @ x
    return x


class HandWrittenMuon(optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, dict(lr=0.02, momentum=0.95))

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        for p in group["params"]:
            average = self.state[p].setdefault("average", torch.zeros_like(p))
            average.lerp_(p.grad, 1 - group["momentum"])
            x = p.grad.lerp(average, group["momentum"]).bfloat16()
            p.sub_(orthogonalized(x, torch.norm, lambda c, x: x * c), alpha=group["lr"])


def warm_up(step):
    return 0.85 + step / 3000


def set_momentum(step, optimizer):
    optimizer.param_groups[0]["momentum"] = warm_up(step)


def in_float32(c, x):
    return (c * x.astype("float32")).astype(x.dtype)


def check_port(rate=0.02, momentum=warm_up, times=in_float32, dtype="bfloat16", **options):
    def update(grads, state, params):
        (g,), (count, average) = grads.values(), state
        average += (1 - momentum(count)) * (g - average)
        x = (g + momentum(count) * (average - g)).astype(dtype)
        step = orthogonalized(x, jnp.linalg.norm, times).astype(g.dtype)
        return {"w": -rate * step}, (count + 1, average)

    tx = optax.GradientTransformation(lambda p: (jnp.int32(0), jnp.zeros_like(p["w"])), update)
    return quick(HandWrittenMuon, tx, leaves={"w": (4, 6)}, torch_hook=set_momentum, **options)


def test_a_faithful_port_of_a_hand_written_muon_matches():
    """JAX rounds its eps, which changes too little to count."""
    report = check_port(horizon=200, tolerance=1e-12)
    assert report.ok, report


def test_its_wrong_ports_do_not():
    assert labels(check_port(rate=0.0206)) == "Learning rate"
    assert check_port(momentum=lambda _: 0.95, diagnose=False).max_error > 1e-3


def test_a_constant_that_jax_rounds_is_named_and_hides_no_other_fault():
    report = check_port(times=jnp.multiply)
    assert labels(report) == "Rounding"
    assert all(x in report.hints[0] for x in ("bfloat16", "3.4445 to 3.4375", "sides agree to"))
    assert labels(check_port(times=jnp.multiply, rate=0.0206)) == "Rounding + Learning rate"


def test_rounding_on_one_side_is_told_apart_from_the_formulas():
    report = check_port(dtype="float32")
    assert (labels(report), report.first_bad_step) == ("Rounding", 1)
    assert "PyTorch's is to bfloat16, and Optax's to float32" in report.hints[0]
    assert check_port(dtype="float32", min_tolerance=0.3).ok


def test_loops_branches_and_long_constants_are_lifted():
    factor = 1.0123456789

    class Rounding(optim.SGD):
        def step(self):
            for p in self.param_groups[0]["params"]:
                p.data -= p.grad.float() * factor * factor * factor

    def scaled(g):
        x = jax.lax.while_loop(lambda c: c[0] < 1, lambda c: (c[0] + 1, c[1] * factor), (0, g))[1]
        x = jax.lax.fori_loop(0, 1, lambda _, x: x * factor, x)
        return jax.lax.cond(x.size > x.sum() * 0, lambda x: -x * factor, lambda x: x, x)

    tx = optax.stateless(lambda g, _: jax.tree.map(lambda x: scaled(x.astype("float32")), g))
    report = quick(Rounding, tx)
    assert (report.lifted, report.max_error < 1e-14) == ("float32", True)


def test_a_step_that_reads_its_own_bits_is_compared_as_it_is():
    class ByBits(optim.SGD):
        def step(self):
            for p in self.param_groups[0]["params"]:
                p.data -= p.grad.float().bfloat16().view(torch.int16).sign() / 8

    tx = optax.stateless(lambda g, _: jax.tree.map(lambda x: -jnp.sign(x) / 8, g))
    report = quick(ByBits, tx)
    assert (report.ok, report.lifted) == (True, None)
    assert report.not_reached[0].startswith("the step with no rounding in it (RuntimeError")
