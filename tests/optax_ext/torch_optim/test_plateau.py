"""`reduce_lr_on_plateau` keeps the state of PyTorch's scheduler, report by report."""

import itertools
import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx

import optax_ext
import torch_ref
from optax_ext.torch_optim import adamw, reduce_lr_on_plateau, report_metric, sgd
from parity_tests import compare

report = jax.jit(report_metric)
COUNTS = ("best", "num_bad_epochs", "cooldown_counter", "last_epoch")


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    ("mode", "threshold_mode"), list(itertools.product(["min", "max"], ["rel", "abs"]))
)
def test_every_bit_of_the_state_is_pytorchs(mode, threshold_mode):
    rng, cuts = np.random.default_rng(0), 0
    for _ in range(20):
        options = dict(mode=mode, threshold_mode=threshold_mode, factor=rng.uniform(0.2, 0.9))
        options |= dict(patience=rng.integers(3), cooldown=rng.integers(3))
        options |= dict(threshold=rng.choice([0, 0.1, 1]).item(), eps=rng.choice([0, 0.02]).item())
        rates, floors = {"a": 1.0, "b": 0.1, "c": 0.01}, {"a": 0.0, "b": 0.03, "c": 0.02}
        groups = [{"params": [torch.zeros(1)], "lr": rate} for rate in rates.values()]
        theirs = torch.optim.lr_scheduler.ReduceLROnPlateau(
            torch.optim.SGD(groups), min_lr=list(floors.values()), **options
        )
        twins = {k: reduce_lr_on_plateau(sgd, rates[k], min_lr=floors[k], **options) for k in rates}
        state = optax.partition(twins, {k: k for k in rates}).init(rates)
        odd = [math.nan, math.inf, -math.inf, 0.0]
        for value in rng.permutation([*np.round(rng.normal(size=36), 1), *odd]):
            theirs.step(value)
            state = report(state, value)
            for index, key in enumerate(rates):
                ours = state.inner_states[key].inner_state
                assert ours.learning_rate.item() == theirs.get_last_lr()[index]
                assert [getattr(ours, x).item() for x in COUNTS] == [
                    vars(theirs)[x] for x in COUNTS
                ]
        cuts += theirs.get_last_lr()[0] < 1
    assert cuts == 20


def test_prodigy_is_given_the_rate_itself():
    """Scaling its updates would leave the rate out of its estimate of d."""
    options = dict(factor=0.5, patience=4)

    def make(params):
        optimizer = torch_ref.Prodigy(params, d0=1e-3)
        return optimizer, torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, **options)

    prodigy = partial(optax_ext.prodigy, d0=1e-3)
    scaled = optax.chain(prodigy(1.0), reduce_lr_on_plateau(optax.scale, 1.0, **options))
    error = partial(compare, make, steps=30, update_args={"value": 1.0}, diagnose=False, horizon=0)
    assert error(reduce_lr_on_plateau(prodigy, 1.0, **options)).max_error < 1e-9
    assert error(scaled).max_error > 1e-2


def test_a_report_reaches_an_nnx_optimizer_and_compiles_nothing_again():
    net, traces = nnx.Linear(1, 1, rngs=nnx.Rngs(0)), []
    plateau = reduce_lr_on_plateau(sgd, 1.0, factor=0.5, patience=0)
    opt = nnx.Optimizer(net, optax.chain(optax.clip(1.0), plateau), wrt=nnx.Param)

    @nnx.jit
    def train(net, opt):
        traces.append(None)
        opt.update(net, nnx.grad(lambda net: net.bias[0])(net))

    for _ in range(4):
        train(net, opt)
        nnx.update(opt.opt_state, nnx.state(report_metric(opt.opt_state, 1.0)))
    assert net.bias[0] == -(1 + 1 + 0.5 + 0.25)
    assert len(traces) == 1


@pytest.mark.usefixtures("x64")
def test_the_rate_does_not_widen_the_updates_of_a_stock_optimizer():
    tx, params = reduce_lr_on_plateau(optax.adamw, 0.1), jnp.ones(2, jnp.float32)
    assert tx.update(params, tx.init(params), params)[0].dtype == jnp.float32


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(optimizer=adamw()), "optimizer must be a function of the rate"),
        (dict(optimizer=optax.constant_schedule), "result of optimizer must be an Optax"),
        (dict(learning_rate=optax.constant_schedule(1.0)), "learning_rate must be a number"),
        (dict(mode="lowest"), "mode must be one of min, max"),
        (dict(threshold_mode="share"), "threshold_mode must be one of rel, abs"),
        (dict(factor=1.0), r"factor must be in \[0, 1\)"),
        (dict(patience=-1), "patience must be at least 0"),
        (dict(cooldown=0.5), "cooldown must be an integer"),
        (dict(min_lr=[0.1, 0.2]), "min_lr must be a number"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        reduce_lr_on_plateau(**dict(optimizer=adamw, learning_rate=0.1) | options)


def test_bad_reports():
    with pytest.raises(ValueError, match="must hold the state of reduce_lr_on_plateau"):
        report_metric(adamw().init(1.0), 1.0)
    for value in (jnp.ones(2), None, "1.0", jnp.array(1j)):
        with pytest.raises(TypeError, match="value must be one real number"):
            report_metric(reduce_lr_on_plateau(sgd, 0.1).init(1.0), value)
