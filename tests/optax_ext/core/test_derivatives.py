"""`jax.grad` through several steps, where some weights have no gradient and some are zero."""

import inspect
import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

import optax_ext
from optax_ext import torch_optim
from optax_ext.torch_optim import _adam, _muon
from tests.optax_ext.problem import OPTIMIZERS, RATE

START = np.sin(np.arange(1.0, 13.0)).reshape(3, 4)
LIVE_ROWS = np.array([[1.0], [0.0], [2.0]])


def clipped(learning_rate, max_norm, norm_type=2.0):
    clip = torch_optim.clip_grad_norm(max_norm, norm_type=norm_type)
    return optax.chain(clip, optax.sgd(learning_rate))


def sharp(learning_rate, rho):
    return optax_ext.sam(optax.sgd(learning_rate), rho=rho, adaptive=True)


FACTORIES = OPTIMIZERS | {
    "prodigy": partial(optax_ext.prodigy),  # Its d starts to grow at once, and has no bound.
    "adafactor_bv": partial(
        optax_ext.adafactor_bv,
        min_dim_size_to_factor=3,
        momentum_dtype="float64",
        clipping_threshold=0.5,
    ),
    "soap": partial(optax_ext.soap, eps=0.1),  # Its bases count as constants, so none is refreshed.
    "sam": partial(sharp, rho=0.3),
    "clip_grad_norm": partial(clipped, max_norm=0.5),
}
VARIANTS = {
    "prodigy, bounded": partial(optax_ext.prodigy, d0=0.01, growth_rate=1.1),
    "xadam, RAdam": partial(optax_ext.xadam, with_radam=True, b2=0.9),
    "xadam, admax": partial(optax_ext.xadam, opt_type="admax"),
    "rmsprop, centered": partial(torch_optim.rmsprop, centered=True, momentum=0.5),
    "adam, AMSGrad": partial(torch_optim.adam, amsgrad=True),
    "no clipping": partial(clipped, max_norm=math.inf),
    "3-norm": partial(clipped, max_norm=0.5, norm_type=3.0),
    "inf-norm": partial(clipped, max_norm=0.5, norm_type=math.inf),
}


@pytest.fixture(autouse=True)
def _no_rounding(monkeypatch):
    """A derivative passes straight through a rounding, but a finite difference does not."""
    monkeypatch.setattr(_muon, "_narrow", lambda x: x)
    monkeypatch.setattr("optax_ext._core._newton_schulz.rounded", lambda x, _: x)
    monkeypatch.setattr(_adam, "_single", lambda x: x)


def outcome(tx, used, steps=4, idle_steps=0):
    """A number that depends on the weights after some steps, of which the first may be idle."""

    def advance(carry, t):
        def gradient(params):
            grads = {"used": LIVE_ROWS * jnp.sinh(params["used"]), "unused": 0 * params["unused"]}
            return jax.tree.map(lambda g: jnp.where(t < idle_steps, 0, 1) * g, grads)

        params, state = carry
        if hasattr(state, "hessian"):
            state = optax_ext.update_hessian(state, jax.tree.map(lambda p: 9 * p * p, params))
        updates, state = tx.update(gradient(params), state, params, grad_fn=gradient)
        return (optax.apply_updates(params, updates), state), None

    params = {"used": used, "unused": 0 * used[:2, :2]}
    (end, _), _ = jax.lax.scan(advance, (params, tx.init(params)), jnp.arange(steps))
    return jnp.sum(jnp.cos(end["used"]) - jnp.cos(used)) + jnp.sum(end["unused"])


def assert_right_slopes(function, point):
    """Along each axis, with a step and an error that are relative to that coordinate."""
    flat, unravel = ravel_pytree(point)
    both = jax.jit(jax.value_and_grad(lambda x: function(unravel(x))))
    slopes = np.asarray(both(flat)[1])
    assert np.isfinite(slopes).all()
    flat = np.asarray(flat)
    inside = np.isfinite(flat) & (flat != 0)  # An option that is 0 or infinite is on its boundary.
    moves = np.diag(1e-6 * np.where(inside, flat, 0))[inside]
    wanted = [(both(flat + move)[0] - both(flat - move)[0]) / 2e-6 for move in moves]
    assert np.abs(wanted).max() > 1e-6
    np.testing.assert_allclose(slopes[inside] * flat[inside], wanted, rtol=1e-5, atol=2e-9)


@pytest.mark.parametrize("name", ["prodigy", "torch_optim.adam"])
def test_the_slope_in_the_rate_and_the_start_equals_finite_differences(name, x64):
    def function(point):
        return outcome(FACTORIES[name](point["rate"]), point["used"])

    assert_right_slopes(function, {"rate": 1.0 if name == "prodigy" else RATE, "used": START})


def numbers(factory):
    options = inspect.signature(factory).parameters.values()
    found = {x.name: x.default for x in options if isinstance(x.default, float)}
    return found | {"learning_rate": 1.0 if factory.func is optax_ext.prodigy else RATE}


@pytest.mark.slow
@pytest.mark.parametrize("name", FACTORIES | VARIANTS)
def test_so_does_every_optimizer_s_in_every_option_after_an_idle_step(name, x64):
    factory = (FACTORIES | VARIANTS)[name]

    def function(point):
        return outcome(factory(**point[0]), point[1], steps=8, idle_steps=1)

    assert_right_slopes(function, (numbers(factory), START))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("adafactor_bv", {"momentum_dtype": "bfloat16"}),  # Its eps is 1e-30.
        ("prodigy", {}),
        ("xadam", {"max_grad_norm": 0.0}),
        ("torch_optim.radam", {"b1": 0.0, "b2": 1e-12}),  # β₂⁻ⁿ overflows at the fourth step.
    ],
)
def test_float32_slopes_are_finite_at_the_ends_of_the_range(name, options):
    factory = partial(FACTORIES[name], **options)

    def function(options, used):
        return outcome(factory(**options), used, idle_steps=1)

    slopes = jax.jit(jax.grad(function, (0, 1)))(numbers(factory), jnp.asarray(START))
    assert np.isfinite(ravel_pytree(slopes)[0]).all()


def test_a_norm_of_zero_has_a_finite_slope():
    tx = optax_ext.adamw_scale(0.5, b1=0.0, b2=0.0, eps=1.0, weight_decay=0.0)
    slope = jax.grad(lambda p: tx.update(p, tx.init(p), p)[0])(jnp.zeros(()))
    assert slope == -0.5
