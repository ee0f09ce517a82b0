"""Bad input raises an error that names its cause."""

import inspect
import math

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.experimental import sparse

import optax_ext
from optax_ext import torch_optim
from tests.optax_ext.problem import (
    OPTIMIZERS,
    RATE,
    TRANSFORMS,
    every_optimizer,
    make_params,
)

BAD_LEAVES = {
    "int32": lambda: jnp.ones((2, 2), jnp.int32),
    "complex64": lambda: jnp.ones((2, 2), jnp.complex64),
    "sparse": lambda: sparse.BCOO.fromdense(jnp.eye(2)),
}


def arguments(name):
    factory = TRANSFORMS[name]
    given = inspect.signature(factory.func).bind(*factory.args, **factory.keywords)
    given.apply_defaults()
    return given.arguments


NUMBERS = [(n, key) for n in TRANSFORMS for key, x in arguments(n).items() if isinstance(x, float)]
WRAPPERS = {
    "sam": "base",
    "cautious": "direction",
    **dict.fromkeys(["master_weights", "stochastic_rounding", "in_layout", "per_layer"], "tx"),
}


@pytest.mark.parametrize("name", dict(NUMBERS))
def test_nan_is_refused_for_every_number(name):
    for option in (key for each, key in NUMBERS if each == name):
        with pytest.raises(ValueError, match=f"{option} must be in .* got nan"):
            TRANSFORMS[name].func(**arguments(name) | {option: math.nan})
        with pytest.raises(TypeError, match=f"{option} must be a number .* got 'x'"):
            TRANSFORMS[name].func(**arguments(name) | {option: "x"})


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_wrapper_refuses_what_is_no_transformation_and_bad_leaves(name):
    with pytest.raises(TypeError, match=f"{WRAPPERS[name]} must be an Optax transformation"):
        TRANSFORMS[name].func(**arguments(name) | {WRAPPERS[name]: optax.adam})
    with pytest.raises(TypeError, match=r"params\['w'\] is int32"):
        TRANSFORMS[name]().init({"w": BAD_LEAVES["int32"]()})


def test_every_transformation_has_bad_input_to_refuse():
    assert {*dict(NUMBERS), *WRAPPERS} == TRANSFORMS.keys()


@pytest.mark.parametrize("kind", BAD_LEAVES)
@every_optimizer
def test_leaves_must_be_dense_real_floats(name, kind):
    tx, good, bad = OPTIMIZERS[name](RATE), {"w": jnp.ones((2, 2))}, {"w": BAD_LEAVES[kind]()}
    with pytest.raises(TypeError, match=rf"params\['w'\] is {kind}"):
        tx.init(bad)
    with pytest.raises(TypeError, match=rf"grads\['w'\] is {kind}"):
        tx.update(bad, tx.init(good), good)


@pytest.mark.parametrize("name", [*OPTIMIZERS, "sam", "master_weights", "stochastic_rounding"])
def test_params_are_required_and_must_match(name):
    tx, params = TRANSFORMS[name](), make_params()
    state = tx.init(params)
    with pytest.raises(ValueError, match="params is required"):
        tx.update(params, state, grad_fn=id)
    with pytest.raises(ValueError, match=r"grads\['thin'\] must have .* \(4, 8\), got \(1, 8\)"):
        tx.update(params | {"thin": jnp.ones((1, 8))}, state, params, grad_fn=id)
    with pytest.raises(ValueError, match="structure of params"):
        tx.update({"thin": params["thin"]}, state, params, grad_fn=id)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("lion", {"b1": 1.0}, r"b1 must be in \[0, 1\), got 1.0"),
        ("lion", {"weight_decay": -1}, "weight_decay must be in"),
        ("lion", {"maximize": "yes"}, "maximize must be True or False, got 'yes'"),
        ("lion", {"state_dtype": "int8"}, "state_dtype must be one of float16, .* got 'int8'"),
        ("lion", {"state_dtype": "8-bit"}, "state_dtype must be one of .*, 8bit, got '8-bit'"),
        ("lion", {"b2": jnp.bfloat16(0.999)}, "hyperparam_dtype"),
        ("prodigy", {"slice_p": 0}, "slice_p must be at least 1, got 0"),
        ("prodigy", {"slice_p": 1.5}, "slice_p must be an integer"),
        ("prodigy", {"slice_p": 2, "axis_name": "x"}, "slice_p must be 1 with axis_name"),
        ("adafactor_bv", {"momentum_dtype": "half-ish"}, "momentum_dtype must be one of"),
        ("xadam", {"opt_type": "sgd"}, "opt_type must be one of adam, admax, adamax, got 'sgd'"),
        ("xadam", {"radam_th": 3}, r"radam_th must be in \[4, inf\)"),
        ("xadam", {"with_radam": True, "b2": 0.5}, "need b2 above 0.6, got 0.5"),
    ],
)
def test_bad_options(name, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        OPTIMIZERS[name](RATE, **options)


def test_a_mask_must_fit_the_parameters():
    with pytest.raises(ValueError, match="weight_decay_mask must be a prefix of params"):
        optax_ext.lion(weight_decay_mask={"other": True}).init(make_params())


@pytest.mark.parametrize(
    ("name", "option", "value"),
    [
        ("prodigy", "slice_p", 11),
        ("adafactor_bv", "min_dim_size_to_factor", 4),
        ("adafactor_bv", "momentum_dtype", jnp.bfloat16),
        ("lion", "state_dtype", jnp.bfloat16),
        *((name, "weight_decay_mask", optax_ext.decay_mask) for name in OPTIMIZERS),
    ],
)
def test_inject_hyperparams_asks_for_static_args(name, option, value):
    def trace(**static):
        factory, options = OPTIMIZERS[name].func, OPTIMIZERS[name].keywords | {option: value}
        tx = optax.inject_hyperparams(factory, **static)(RATE, **options)
        return jax.eval_shape(lambda p: tx.update(p, tx.init(p), p)[0], make_params())

    with pytest.raises(TypeError, match=rf"static_args=\('{option}',\)"):
        trace()
    assert trace(static_args=option)["wide"].shape == (16, 20)


def test_a_traced_mask_is_refused():
    def init(on):
        return optax_ext.lion(weight_decay_mask={"thin": on, "wide": on}).init(make_params())

    with pytest.raises(TypeError, match="static_args"):
        jax.jit(init)(True)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (("warmup_linaer", 1.0, 10), {}, "name must be one of warmup_constant, "),
        (("warmup_linear", 1.0, -1), {"warmup": 0.1}, r"total_steps must be in \(0, inf\), got -1"),
        (("warmup_linear", 1.0, 10), {"warmup": 5}, r"warmup must be in \[0, 1\), got 5"),
        (("warmup_cyclic_linear_cosine", 1.0, 4), {"warmup": 0.5}, "at least 4 steps"),
    ],
)
def test_bad_schedules(arguments, options, message):
    with pytest.raises(ValueError, match=message):
        optax_ext.xadam_schedule(*arguments, **options)


def test_a_state_for_other_shapes_is_not_broadcast():
    tx, params = optax_ext.lion(), {"w": jnp.ones(3)}
    with pytest.raises(ValueError, match=r"state.mu\['w'\] must have shape \(3,\), got \(1,\)"):
        tx.update(params, tx.init({"w": jnp.ones(1)}), params)


def test_a_wrappers_state_is_refused():
    tx, params = optax_ext.lion(), jnp.ones(3)
    with pytest.raises(TypeError, match="from this optimizer's init, got MaskedState"):
        tx.update(params, optax.masked(tx, True).init(params), params)


WITH_OWN_STATE = {
    "stochastic_rounding": lambda tx: optax_ext.stochastic_rounding(tx, jax.random.key(0)),
    "master_weights": optax_ext.master_weights,
    "in_layout": lambda tx: optax_ext.in_layout(tx, lambda tree: tree),
    "per_layer": lambda tx: optax_ext.per_layer(tx, {"w": 0}),
    "plateau": lambda tx: torch_optim.reduce_lr_on_plateau(lambda rate: tx, RATE),
}


@pytest.mark.parametrize("name", WITH_OWN_STATE)
def test_a_wrapper_refuses_the_state_of_what_it_wraps(name):
    tx, params = optax_ext.lion(), {"w": jnp.ones((2, 3), jnp.bfloat16)}
    with pytest.raises(TypeError, match="from this optimizer's init, got LionState"):
        WITH_OWN_STATE[name](tx).update(params, tx.init(params), params)
