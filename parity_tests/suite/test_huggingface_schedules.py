"""The twins of transformers' schedules, at every step up to twice their length."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import transformers

from optax_ext import huggingface
from parity_tests.suite.test_twins_schedules import RATE, pytorch_values

OPTIONS = {
    "linear": [{}, dict(last_epoch=-1)],
    "cosine": [{}, dict(num_cycles=1.7), dict(num_cycles=0)],
    "cosine_with_restarts": [{}, *(dict(num_cycles=n) for n in (0, 2.5, 7, 49, 500))],
    "polynomial": [{}, dict(lr_end=0.01, power=0.3), dict(lr_end=0, power=0)],
    "constant": [dict(unread=1)],
    "constant_with_warmup": [dict(unread=1)],
    "inverse_sqrt": [{}, dict(timescale=2.5)],
    "cosine_with_min_lr": [dict(min_lr=0.01), dict(min_lr_rate=1.5, num_cycles=2)],
    "cosine_warmup_with_min_lr": [
        dict(min_lr=0.01),
        dict(min_lr_rate=0.1, warmup_lr_rate=0.2, num_cycles=1),
    ],
    "warmup_stable_decay": [
        dict(num_decay_steps=20),
        dict(num_decay_steps=0, warmup_type="cosine"),
        dict(num_decay_steps=0.5, warmup_type="1-sqrt", decay_type="linear", min_lr_ratio=0.1),
        dict(num_decay_steps=30, num_stable_steps=4, decay_type="1-sqrt"),
        dict(num_decay_steps=70.5, num_cycles=1.25, min_lr_ratio=0.2),
    ],
}
# (warm-up, total). Most leave 49 steps, for which 49·(1/49) is below 1.
LENGTHS = [(7, 56), (0, 49), (1, 50), (4.9, 49), (0.5, 20.25), (20, 20), (30, 10), (0, 0)]


def their_rates(name, warmup, total, options, steps):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Both num_training_steps and num_stable_steps")
        return pytorch_values(
            lambda optimizer: transformers.get_scheduler(name, optimizer, warmup, total, options),
            steps,
        )[0]


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize(
    ("dtype", "bound"), [("float64", 1e-12), pytest.param("float32", 1e-4, marks=pytest.mark.slow)]
)
def test_every_step_in_every_corner(name, dtype, bound):
    """Float32's bound is that of an angle of a hundred turns, far past the end of a short run."""
    cases = [(w, t, o) for w, t in LENGTHS for o in OPTIONS[name] if w != t or name != "polynomial"]
    counts = np.arange(113, dtype=np.int32)
    for case in cases:
        with jax.enable_x64(dtype == "float64"), jax.numpy_dtype_promotion("strict"):
            found = huggingface.get_scheduler(name, RATE, *case)(counts)
        assert found.dtype == dtype
        wanted = their_rates(name, *case, len(counts))
        np.testing.assert_allclose(found, wanted, rtol=0, atol=bound, err_msg=str(case))


@pytest.mark.real_compiler
@pytest.mark.parametrize("name", OPTIONS)
def test_float32_keeps_the_digits_of_small_rates_in_a_long_run(name):
    warmup, total, options = 1001, 2**24 + 5001, OPTIONS[name][0]
    counts = np.r_[0:3, warmup - 2 : warmup + 2, total // 2, total - 22 : total + 3]
    factor = []
    pytorch_values(
        lambda o: factor.append(transformers.get_scheduler(name, o, warmup, total, options)), 1
    )
    wanted = [RATE * factor[0].lr_lambdas[0](int(t)) for t in counts]
    schedule = huggingface.get_scheduler(name, RATE, warmup, total, options)
    found = jax.jit(jax.vmap(schedule))(counts.astype(np.int32))
    np.testing.assert_allclose(found, wanted, rtol=2e-6, atol=1e-16)


def test_every_scheduler_type_is_followed_or_refused_with_a_remedy():
    for kind in transformers.SchedulerType:
        if kind.value in OPTIONS:
            assert huggingface.get_scheduler(kind, 1.0, 2, 30, OPTIONS[kind.value][0])(2) > 0.9
        else:
            with pytest.raises(ValueError, match=f"schedule {kind.value} follows a metric.* Use"):
                huggingface.get_scheduler(kind, 1.0)


def test_a_polynomial_of_no_length_is_skipped_where_the_source_divides_by_zero():
    with pytest.raises(ZeroDivisionError):
        their_rates("polynomial", 2, 2, {}, 3)
    schedule = huggingface.get_scheduler("polynomial", 1.0, 2, 2, dict(lr_end=0.25))
    assert schedule(jnp.arange(4)).tolist() == [0, 0.5, 0.25, 0.25]


def test_the_rate_may_be_traced():
    def rate_at_the_end(rate):
        return huggingface.get_scheduler("cosine_with_min_lr", rate, 0, 4, dict(min_lr=0.5))(2)

    np.testing.assert_allclose(jax.vmap(rate_at_the_end)(jnp.array([1.0, 2.0])), [0.75, 1.25])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("cosin", 1.0), "must be one of linear, cosine"),
        (("linear", -1.0, 1, 2), "learning_rate must be"),
        (("linear", 1.0), "needs num_warmup_steps"),
        (("linear", 1.0, 1), "needs num_training_steps"),
        (("linear", 1.0, 1, -1), "num_training_steps must be"),
        (("linear", 1.0, "1", 2), "num_warmup_steps must be"),
        (("linear", 1.0, 1, 2, "{}"), "must be a dict"),
        (("cosine", 1.0, 1, 2, dict(min_lr=0.1)), "no option 'min_lr'. It takes num_cycles"),
        (("cosine", 1.0, 1, 2, dict(last_epoch=3)), "no option 'last_epoch'"),
        (("cosine_with_min_lr", 1.0, 1, 2), "exactly one of min_lr and min_lr_rate"),
        (("cosine_with_min_lr", 0.0, 1, 2, dict(min_lr=0.1)), "learning_rate must be"),
        (("polynomial", 1e-7, 1, 2), "lr_end must be below"),
        (("inverse_sqrt", 1.0, 1, 2, dict(timescale=0)), "timescale must be"),
        (("warmup_stable_decay", 1.0, 1, 2), "needs the option 'num_decay_steps'"),
        (("warmup_stable_decay", 1.0, 1, None, dict(num_decay_steps=1)), "or num_stable_steps"),
        (("warmup_stable_decay", 1.0, 1, 2, dict(num_decay_steps=1, decay_type="x")), "decay_type"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        huggingface.get_scheduler(*arguments)
