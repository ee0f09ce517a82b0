"""Verdicts at the edges, the options, and what a call leaves alone."""

import math
import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from torch import optim

from benchmarks.timm_files import from_timm
from optax_ext import interop
from parity_tests import Case, Pair, assert_parity, compare

sgd, SGD = partial(optim.SGD, lr=0.1), optax.sgd(0.1)
quick = partial(compare, steps=4, horizon=0, leaves={"w": (3, 2), "zero": (2,)})


def test_defaults():
    report = assert_parity(optim.Adam, optax.adam(1e-3))
    assert (report.steps, report.dtype, report.hints, report.twin) == (200, "float64", [], None)
    assert 0 < report.max_error < 1e-12
    assert set(report.errors) >= {"tall", "wide", "square", "conv", "scalar", "zero", "tiny"}


def test_assert_parity_raises_the_report():
    with pytest.raises(AssertionError, match=r"(?s)MISMATCH from step 1.*constant factor of 2\."):
        assert_parity(sgd, optax.sgd(0.2), steps=2, leaves={"w": (2,)})


@pytest.mark.parametrize(
    ("rate", "dtype"), [(1e-4, "float64"), (1e-200, "float64"), (1e-30, "bfloat16")]
)
def test_doing_nothing_fails_at_any_rate(rate, dtype):
    report = quick(partial(optim.Adam, lr=rate), optax.set_to_zero(), dtype=dtype)
    assert (report.first_bad_step, report.max_error) == (1, 1)
    assert report.hints == ["No movement: Optax changed no weight in 4 steps."]


def test_doing_nothing_fails_within_any_tolerance():
    assert not quick(sgd, optax.set_to_zero(), tolerance=10)
    assert "PyTorch changed no" in quick(partial(optim.SGD, lr=0), SGD).hints[0]
    assert "neither side" in quick(partial(optim.SGD, lr=0), optax.sgd(0.0)).hints[0]


def test_correct_pair_passes_at_a_tiny_rate():
    tx = optax.adamw(1e-13, weight_decay=0.1)
    assert quick(partial(optim.AdamW, lr=1e-13, weight_decay=0.1), tx, steps=50)


@pytest.mark.parametrize("sides", ["PyTorch", "Optax", "PyTorch and Optax"])
@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_nan_fails(sides, dtype):
    def torch_hook(step, optimizer):
        if step == 2 and "PyTorch" in sides:
            optimizer.param_groups[0]["params"][0].grad[0, 0] = math.nan

    def optax_hook(step, grads, state, params):
        poison = math.nan if step == 2 and "Optax" in sides else 1.0
        return {**grads, "w": grads["w"] * poison}, state

    report = quick(sgd, SGD, torch_hook=torch_hook, optax_hook=optax_hook, dtype=dtype, tolerance=9)
    assert (report.first_bad_step, report.first_bad_leaf) == (3, "w")
    assert math.isnan(report.max_error)
    assert report.hints == [f"Not finite: step 3 left NaN or infinity in {sides}."]


def test_error_is_a_share_of_the_distance():
    options = {"leaves": {"w": np.full(3, 100.0)}, "gradients": lambda p, t: {"w": np.ones(3)}}
    report = quick(sgd, optax.sgd(0.11), diagnose=False, **options)
    assert report.errors["w"] == pytest.approx([0.1] * 4)
    assert quick(sgd, optax.sgd(0.11), tolerance=0.2, **options)
    assert quick(sgd, optax.sgd(0.11), min_tolerance=0.2, dtype=jnp.float32, **options)


def test_long_run_keeps_a_bounded_history_and_the_exact_step():
    tx = optax.sgd(lambda t: jnp.where(t == 1000, 0.2, 0.1))
    report = compare(sgd, tx, steps=1001, leaves={"w": (2,)}, diagnose=False)
    assert report.first_bad_step == 1001
    assert (len(report.errors["w"]), report.recorded_steps[-1]) == (501, 1001)
    assert max(report.errors["w"]) == report.max_error


def test_seed_decides_the_problem():
    first, again, other = (
        quick(optim.Adam, optax.sgd(1e-3), seed=seed, diagnose=False) for seed in (1, 1, 2)
    )
    assert first == again
    assert first.max_error != other.max_error


def test_named_parameters_and_step_arguments():
    class Scaled(optim.SGD):
        def step(self, scale):
            self.param_groups[0]["lr"] = scale
            super().step()

    def update(grads, state, params, *, scale):
        return {"w": -scale * grads["w"], "zero": 0 * grads["zero"]}, state

    tx = optax.GradientTransformationExtraArgs(lambda params: (), update)
    arguments = {"step_args": {"scale": 0.3}, "update_args": {"scale": 0.3}}
    assert quick(lambda params: Scaled([params["w"]]), tx, named=True, **arguments)


def test_several_optimizers_and_schedulers():
    def make(params):
        optimizers = [sgd(params[:1]), optim.Adam(params[1:])]
        return optimizers, [optim.lr_scheduler.ExponentialLR(optimizers[1], 0.5)]

    def port(decay):
        adam = optax.adam(lambda t: 1e-3 * decay**t)
        return optax.partition({"w": SGD, "zero": adam}, {"w": "w", "zero": "zero"})

    assert quick(make, port(0.5))
    assert quick(make, port(0.6), diagnose=False).first_bad_leaf == "zero"
    report = quick(lambda params: make(params)[0], port(1.0), horizon=50)
    assert (report.ok, report.findings, report.horizon) == (True, [], 50)


@pytest.mark.parametrize("in_epochs", [True, False])
def test_a_scheduler_of_timm(in_epochs):
    def make(params):
        optimizer, kind = sgd(params), from_timm("scheduler.cosine_lr", "CosineLRScheduler")
        return optimizer, kind(optimizer, t_initial=40, t_in_epochs=in_epochs)

    report = quick(make, optax.sgd(optax.cosine_decay_schedule(0.1, 40)), horizon=100)
    assert (report.ok, report.findings, report.horizon) == (True, [], 100)
    assert not quick(make, SGD, diagnose=False)


@pytest.mark.filterwarnings("ignore:PlateauLRScheduler is deprecated")
@pytest.mark.parametrize("is_timms", [True, False])
def test_a_plateau_scheduler_gets_the_loss_that_optax_gets(is_timms):
    def make(params):
        optimizer = sgd(params)
        if is_timms:
            kind = from_timm("scheduler.plateau_lr", "PlateauLRScheduler")
            return optimizer, kind(optimizer, patience_t=1, mode="min")
        return optimizer, optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=1)

    report = quick(make, SGD)
    assert report.ok
    assert "Not reached: a cut on a plateau" in str(report)
    tx = optax.with_extra_args_support(SGD)
    assert quick(make, tx, update_args={"value": 1.0}, diagnose=False).first_bad_step == 4


def test_transformation_that_insists_on_int32_runs():
    def update(grads, count, params):
        return SGD.update(grads, SGD.init(params))[0], jax.lax.add(count, jnp.int32(1))

    assert quick(sgd, optax.GradientTransformation(lambda params: jnp.int32(0), update))


def test_only_a_stock_optimizer_has_a_twin():
    class SGD(optim.SGD):
        pass

    stock, own = (
        quick(partial(kind, lr=1), optax.sgd(2), diagnose=False) for kind in (optim.SGD, SGD)
    )
    assert (stock.twin, own.twin) == ("optax_ext.torch_optim.sgd", None)
    assert stock.twin in str(stock)


def test_progress_shows_in_a_terminal_and_nowhere_else(capsys, monkeypatch):
    quick(sgd, SGD)
    assert capsys.readouterr() == ("", "")
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    quick(sgd, SGD)
    assert "step 4 of 4" in capsys.readouterr().err
    quick(sgd, optax.sgd(0.2), progress=(seen := []).append)
    assert (seen[-2:], capsys.readouterr().err) == (["step 4 of 4", "looking for the cause"], "")


def test_global_state_is_left_alone():
    rng = torch.get_rng_state()
    quick(sgd, optax.sgd(0.2), torch_hook=lambda step, optimizer: torch.rand(1))
    assert torch.equal(rng, torch.get_rng_state())
    assert torch.get_default_dtype() == torch.float32
    assert jnp.zeros(()).dtype == jnp.float32


@pytest.mark.slow
def test_import_needs_neither_torch_nor_pytest():
    code = """
import sys
sys.modules.update(torch=None, pytest=None, rich=None, matplotlib=None, yaml=None)
import jax, parity_tests.__main__
assert not jax.config.jax_enable_x64
sys.exit(parity_tests.__main__.main(["check"]))
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    line = "optax-parity: parity_tests needs PyTorch: pip install 'optax-ext[torch]'\n"
    assert (result.returncode, result.stderr) == (2, line)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 0}, "steps must be an integer of at least 1, got 0"),
        ({"steps": 2.5}, "steps must be an integer"),
        ({"horizon": -1}, "horizon must be an integer of at least 0"),
        ({"seed": -1}, "seed must be"),
        ({"progress": True}, "progress must be a function"),
        ({"tolerance": math.nan}, "tolerance must be a finite number"),
        ({"dtype": "int8"}, "dtype must be one of float64, .*got 'int8'"),
        ({"device": "abacus"}, "cannot use device='abacus'"),
        ({"leaves": {}}, "at least one name"),
        ({"leaves": {"w": (0, 2)}}, "leaf 'w' is empty"),
        ({"leaves": {"w": [2, 3]}}, r"leaf 'w' must be a shape \(a tuple\)"),
        ({"gradients": lambda params, step: {}}, r"shape \(3, 2\) for leaf 'w'"),
        ({"groups": {"bias*": {"lr": 1}}}, r"'bias\*' matches none of the leaves"),
        ({"groups": {"w": {}}, "named": True}, "not both"),
        ({"model": torch.nn.Linear(1, 1)}, "model, loss and batches go together"),
        ({"optax_hook": lambda step, grads, state, params: grads}, r"return \(grads, state\)"),
        ({"make_torch": lambda params: None}, "must return an optimizer"),
        ({"make_torch": sgd([torch.zeros(1)])}, "must be a function from parameters"),
        ({"tx": optax.sgd}, "tx must be an Optax transformation"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        quick(**{"make_torch": sgd, "tx": SGD, **options})


@pytest.mark.parametrize("leaves", [None, {"w": (3, 2)}])
@pytest.mark.parametrize("is_moved", [False, True])
def test_a_transformation_for_another_tree_is_told_what_it_got(is_moved, leaves):
    model, groups = torch.nn.Sequential(torch.nn.Linear(2, 3)), {"0.bias": {"lr": 0.5}}
    tx = optax.partition({"w": SGD, "b": optax.sgd(0.5)}, {"0.weight": "w", "0.bias": "b"})
    if is_moved:
        optimizer = sgd([{"params": [model[0].weight]}, {"params": [model[0].bias], "lr": 0.5}])
        tx = interop.to_optax(model, optimizer).tx
    with pytest.raises(ValueError, match=r"flat dict of leaves \(\w.*with leaves= or model="):
        quick(sgd, tx, leaves=leaves)
    assert quick(sgd, tx, leaves={"0.weight": (3, 2), "0.bias": (3,)}, groups=groups).ok


def test_pair_layers_its_settings():
    case = Case("fast", {"lr": 0.5}, settings={"seed": 2, "steps": 9})
    settings = {"seed": 1, "leaves": {"w": ()}}
    pair = Pair(optim.SGD, lambda lr: optax.sgd(lr), cases=[case], settings=settings)
    report = pair.compare(case, steps=3)
    assert (report.ok, report.seed, report.steps, list(report.errors)) == (True, 2, 3, ["w"])
    with pytest.raises(ValueError, match="at least one Case"):
        Pair(sgd, SGD, cases=[])
