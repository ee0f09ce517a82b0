"""The rounding itself and its noise, entry by entry."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ext
from optax_ext._core._noise import Stream, first_key, next_key, noise_from_values, step_coefficients
from optax_ext._core._rounding import random_update, randomly_rounded
from tests.optax_ext.problem import (
    SPECS,
    alike_params,
    assert_identical,
    both_axis_types,
    descend,
    make_mesh,
    make_params,
)

pytestmark = pytest.mark.real_compiler
LARGEST = float(jnp.finfo(jnp.bfloat16).max)
GRID = 2**16


def every_draw(rows):
    """Noise whose upper 16 bits take each value once in every row, so that a mean is exact."""
    return jax.lax.broadcasted_iota(np.uint32, (rows, GRID), 1) << 16


def rounded_state(x, dtype=jnp.bfloat16):
    return np.asarray(randomly_rounded(in_rows(x), every_draw(len(x)), dtype)).astype(np.float64)


def in_rows(values):
    return jnp.broadcast_to(jnp.asarray(values, jnp.float32)[:, None], (len(values), GRID))


@jax.jit
def _landings(p, step):
    p = in_rows(p).astype(jnp.bfloat16)
    return optax.apply_updates(p, random_update(in_rows(step), p, every_draw(len(p))))


def landings(p, step):
    return np.asarray(_landings(np.float32(p), np.float32(step))).astype(np.float64)


def bfloat16s(rng, size=100):
    values = rng.normal(size=size) * 10 ** rng.uniform(-20, 20, size)
    return values.astype(jnp.bfloat16).astype(np.float32)


def spacing(x):
    return np.spacing(np.abs(np.float32(x))).astype(np.float64) * GRID


def test_a_small_step_lands_on_a_neighbour_and_the_mean_is_exactly_float32s():
    rng = np.random.default_rng(0)
    p = np.concatenate([bfloat16s(rng, 96), np.float32([1, -1, 0, 0])])
    step = np.float32(p * rng.choice([-0.49, 0.99], 100) * 10 ** rng.uniform(-6, 0, 100))
    step[-4:] = -1e-4, 1e-4, 0.3, -0.3
    found = landings(p, step)
    np.testing.assert_array_equal(found.mean(1), p + step)
    assert (np.abs(found - (p + step)[:, None]).max(1) < spacing(p + step)).all()


@pytest.mark.parametrize("kind", ["grows", "nearly cancels"])
def test_a_step_whose_way_is_no_bfloat16_is_off_by_no_more_than_its_own_rounding(kind):
    rng = np.random.default_rng(1)
    p, signs = bfloat16s(rng), rng.choice([-1, 1], 100)
    factors = signs * 10 ** rng.uniform(0, 6, 100)
    step = np.float32(p * (factors if kind == "grows" else 1 / factors - 1))
    found, target = landings(p, step), p + step
    unit = np.maximum(spacing(step), spacing(target))
    assert (np.abs(found - target[:, None]).max(1) <= 2 * unit).all()
    assert (np.abs(found.mean(1) - target) <= spacing(step)).all()


def test_float16_is_unbiased_down_to_its_subnormal_numbers():
    x = np.float32([1.0001, -300.01, 6.2e-5, 2.0**-14 - 2.0**-26, 3 * 2.0**-30, -(2.0**-37), 0])
    found = rounded_state(x, jnp.float16)
    np.testing.assert_array_equal(found.mean(1), x)
    assert (np.ptp(found, axis=1) <= np.abs(np.spacing(np.float16(x)))).all()


def test_state_is_rounded_to_a_neighbour_and_the_mean_is_exact():
    x = bfloat16s(rng := np.random.default_rng(2))
    x[:90] *= rng.uniform(1, 2, 90)
    found = rounded_state(x)
    np.testing.assert_array_equal(found.mean(1), x)
    assert (np.abs(found - x[:, None]).max(1) < spacing(x)).all()
    assert not np.ptp(found[90:], axis=1).any()


def test_the_ends_of_the_range_and_steps_that_need_no_rounding():
    full_nan = np.uint32(0x7FFFFFFF).view(np.float32)  # Any carry would make a zero of it.
    cases = [
        *((p, 0, p) for p in (0, 1.5, 2.0**-126, LARGEST, np.inf, np.nan)),
        (1.5, 0.25, 1.75),
        (1.5, -1.5, 0),
        (LARGEST, 2.0**120, np.inf),
        (np.inf, -1, np.inf),
        (1, np.inf, np.inf),
        (1, full_nan, np.nan),
    ]
    p, step, wanted = np.concatenate([np.float32(cases), -np.float32(cases)]).T
    np.testing.assert_array_equal(landings(p, step), in_rows(wanted))
    ends = [LARGEST, -LARGEST, np.inf, -np.inf, full_nan, -full_nan]
    np.testing.assert_array_equal(rounded_state(ends), in_rows(ends))


def test_the_noise_is_uniform_and_unrelated_across_entries_names_and_steps():
    key = first_key(np.array([0, 0], np.uint32))
    streams = [Stream.named(k, f"params {n}") for k in (key, next_key(key)) for n in range(3)]
    draws = [np.asarray(stream.bits((512, 512))) for stream in streams]
    shifts = [1, 2, 3, 256, 512, 1024, 2**16]
    pairs = [
        *itertools.combinations(draws, 2),
        *((x, np.roll(x, k)) for x in draws for k in shifts),
    ]
    for a, b in pairs:
        counts = np.bincount((a >> 27 << 5 | b >> 27).ravel(), minlength=1024)
        chi_square = np.sum((counts - 256) ** 2 / 256)
        assert abs(chi_square - 1023) < 5 * np.sqrt(2 * 1023)


def test_the_noise_from_values_is_uniform_and_unrelated_across_steps_and_neighbours():
    g, p = jnp.bfloat16([1, 1, 1 + 2**-7, 0]), jnp.bfloat16([1, 1 + 2**-7, 1, 0])
    draws = jax.vmap(lambda n: noise_from_values(step_coefficients(n), g, p))(jnp.arange(2**16))
    draws = np.asarray(draws).T >> 28
    for a, b in [*itertools.combinations(draws, 2), *((x, np.roll(x, 1)) for x in draws)]:
        chi_square = np.sum((np.bincount(a << 4 | b, minlength=256) - 256) ** 2 / 256)
        assert abs(chi_square - 255) < 5 * np.sqrt(2 * 255)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_lions_small_steps_add_up_by_default(dtype):
    start = jax.random.uniform(jax.random.key(0), (2048,), dtype, 1.25, 2)
    grads = jax.random.uniform(jax.random.key(1), start.shape, dtype, 0.5, 1)
    end, _ = descend(optax_ext.lion(1e-4), start, 1000, lambda _: grads)
    assert np.mean(np.float32(start) - np.float32(end)) == pytest.approx(0.1, rel=0.03)
    assert_identical(
        descend(optax_ext.lion(1e-4, rounding="nearest"), start, 9, lambda _: grads)[0], start
    )


def test_prodigy_trains_bfloat16_weights_by_default():
    start = jax.random.normal(jax.random.key(0), (1000,), jnp.bfloat16)
    end, _ = descend(optax_ext.prodigy(), start, 300, lambda p: p)
    assert np.abs(np.float32(end)).mean() < 0.01


@both_axis_types
@pytest.mark.slow
def test_packing_and_sharding_change_no_bit(kind):
    def three_steps(params, **options):
        return descend(optax_ext.lion(2**-10, b1=0.5, b2=0.75, **options), params, 3, lambda p: p)[
            0
        ]

    params = alike_params("bfloat16")
    assert_identical(three_steps(params, pack=True), three_steps(params))
    wanted = three_steps(params := make_params("bfloat16"))
    with jax.set_mesh(make_mesh(kind)):
        assert_identical(three_steps(jax.device_put(params, SPECS)), wanted)


ROUNDING_FOR_THE_WEIGHT = {
    "option": optax_ext.lion(1e-4),
    "stochastic_rounding": optax_ext.stochastic_rounding(optax.sgd(1e-4), np.zeros(2, np.uint32)),
    "master_weights": optax_ext.master_weights(optax.sgd(1e-4)),
}


@pytest.mark.parametrize("tx", ROUNDING_FOR_THE_WEIGHT.values(), ids=ROUNDING_FOR_THE_WEIGHT)
def test_a_later_link_that_may_scale_a_rounded_update_is_refused(tx):
    def traced(chain, dtype="bfloat16"):
        params = make_params(dtype)
        return jax.eval_shape(lambda p: chain.update(p, chain.init(p), p)[0], params)

    half = optax.scale(0.5)
    for chain in (
        optax.chain(tx, half),
        optax.named_chain(("step", tx), ("scale", half)),
        optax.chain(
            optax.chain(optax.clip(1.0), optax.masked(tx, {"thin": True, "wide": True})), half
        ),
    ):
        with pytest.raises(ValueError, match=r"would spoil it.*whole chain inside"):
            traced(chain)
        assert traced(chain, "float32")["thin"].dtype == jnp.float32
    frozen = optax.masked(optax.set_to_zero(), {"thin": True, "wide": False})
    assert traced(optax.chain(half, tx, frozen))["thin"].dtype == jnp.bfloat16


def test_inside_the_wrapper_a_chain_scales_the_steps():
    chain = optax.chain(optax_ext.lion(1e-4), optax.scale(0.5))
    tx = optax_ext.stochastic_rounding(chain, jax.random.key(0))
    end, _ = descend(tx, jnp.full(4096, 1.5, jnp.bfloat16), 1000, jnp.ones_like)
    assert np.float32(end).mean() == pytest.approx(1.45, abs=0.002)
