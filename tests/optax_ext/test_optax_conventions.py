"""What Optax's own optimizers take, ours take too."""

import inspect
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ext
from parity_tests.suite.older_versions import advances_a_scheduled_decay
from tests.optax_ext.problem import (
    OPTIMIZERS,
    RATE,
    TRANSFORMS,
    assert_same_path,
    every_optimizer,
    gradient,
    make_params,
    run,
)

MASK = {"thin": True, "wide": False}


@every_optimizer
def test_the_rate_and_the_decay_are_annotated_as_optax_s_schedule_tests_require(name):
    options = inspect.signature(OPTIMIZERS[name]).parameters
    assert options["learning_rate"].annotation | None == optax.ScalarOrSchedule | None
    assert options["weight_decay"].annotation == optax.ScalarOrSchedule


@every_optimizer
def test_mask_and_a_scheduled_decay_equal_the_other_name_and_a_number(name, x64):
    params = {"thin": jnp.eye(2) + 0.5, "wide": jnp.eye(2) - 0.25}
    plain = OPTIMIZERS[name](RATE, weight_decay=0.75, weight_decay_mask=MASK)
    scheduled = OPTIMIZERS[name](RATE, weight_decay=lambda count: count / 4, mask=MASK)

    @jax.jit
    def fourth_updates(params):
        state = plain.init(params)._replace(count=jnp.int32(3))
        return [tx.update(gradient(params), state, params)[0] for tx in (scheduled, plain)]

    assert_same_path(*fourth_updates(params), optax.tree.zeros_like(params))
    assert jax.tree.structure(jax.eval_shape(scheduled.init, params)) == jax.tree.structure(
        jax.eval_shape(plain.init, params)
    )


def test_lion_takes_the_steps_of_optax_s_with_its_arguments(x64):
    options = dict(weight_decay=lambda count: 0.5 * count, mask=lambda _: MASK)
    params = make_params()
    injected = optax.inject_hyperparams(optax.lion, static_args="mask")
    factory = optax.lion if advances_a_scheduled_decay() else injected
    stock = optax.with_extra_args_support(factory(RATE, **options))
    assert_same_path(run(optax_ext.lion(RATE, **options), params)[0], run(stock, params)[0], params)


@every_optimizer
def test_both_names_of_the_mask_at_once_are_refused(name):
    with pytest.raises(ValueError, match="mask and weight_decay_mask are two names"):
        OPTIMIZERS[name](RATE, mask=MASK, weight_decay_mask=MASK)


def test_an_error_uses_the_name_that_was_given():
    def update(**static):
        factory = optax.inject_hyperparams(optax_ext.lion, **static)
        tx = factory(1.0, weight_decay=lambda count: count + 0.5, mask=lambda _: False)
        return tx.update(jnp.zeros(2), tx.init(jnp.ones(2)), jnp.ones(2))[0]

    with pytest.raises(TypeError, match=r"^mask must be .* static_args=\('mask',\)"):
        update()
    np.testing.assert_array_equal(update(static_args="mask"), 0)


def test_a_fractional_length_ends_at_the_same_step_in_float32():
    schedule = optax_ext.xadam_schedule("warmup_linear", 1.0, 0.1 * 3 * 1000)  # Just above 300.
    np.testing.assert_allclose(schedule(jnp.array([300, 301])), [0, 299 / 300], atol=1e-6)


@pytest.mark.parametrize("name", [x for x in TRANSFORMS if "clip_grad" not in x])  # Stateless.
def test_the_class_of_a_state_is_exported_and_names_its_fields(name):
    kind = type(jax.eval_shape(TRANSFORMS[name]().init, {"kernel": jnp.ones((2, 2))}))
    package = sys.modules[kind.__module__.rpartition(".")[0]]
    assert kind.__name__ in package.__all__
    assert getattr(package, kind.__name__) is kind
    docs = "".join(base.__doc__ for base in kind.__mro__)
    assert [field for field in kind._fields if f"  {field}: " not in docs] == []
