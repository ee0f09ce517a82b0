"""Both frameworks round a half-precision weight to the same neighbour."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch

from parity_tests import Case
from parity_tests.suite.ours import PAIRS, assert_ok

pytestmark = pytest.mark.real_compiler
# Steps of about a tenth of the spacing of a typical weight, and many spacings of a small one.
OPTIONS = {
    "lion": dict(learning_rate=3e-4),
    "prodigy": dict(d0=1e-4),
    "sophia": dict(learning_rate=1e-2),
    "sophia_g": dict(learning_rate=3e-4, maximize=True),
    "adafactor_bv": dict(learning_rate=3e-4, momentum_dtype="float32"),
    "xadam": dict(learning_rate=1e-4),
    "adamw_scale": dict(learning_rate=1e-2),
}


def as_torch(x):
    return torch.tensor(np.float32(x)).to(getattr(torch, x.dtype.name))


def shares(name, dtype, torch_options, optax_options):
    """Of the weights, the share that moves in a step, and the share that lands elsewhere.

    Each step starts from JAX's weights, which it holds transposed.
    """
    rng, shape = np.random.default_rng(0), (96, 64)
    params = jnp.asarray(rng.normal(size=shape) * 10 ** rng.uniform(-5, 0, shape), dtype)
    weight = torch.nn.Parameter(as_torch(params.T).contiguous())
    optimizer = PAIRS[name].make_torch({"w": weight}, **OPTIONS[name], **torch_options)
    tx = PAIRS[name].make_optax(**OPTIONS[name], **optax_options)
    state, update, moved, apart = tx.init(params), jax.jit(tx.update), [], []
    for _ in range(8):
        grads = jnp.asarray(rng.normal(1, size=shape), dtype)
        weight.data.copy_(as_torch(params.T))
        weight.grad = as_torch(grads.T).contiguous()
        optimizer.step()
        updates, state = update(grads, state, params)
        before, params = params, optax.apply_updates(params, updates)
        moved.append(np.mean(before != params))
        apart.append((weight != as_torch(params.T)).float().mean())
    return np.mean(moved), np.mean(apart)


@pytest.mark.parametrize(("dtype", "foreach"), [("bfloat16", False), ("float16", True)])
@pytest.mark.parametrize("name", OPTIONS)
def test_the_same_weights_round_up_in_either_layout(name, dtype, foreach):
    moved, apart = shares(name, dtype, {"foreach": foreach}, {})
    # The float32 targets differ in their last bits, and the noise may fall between them.
    assert apart < 2e-3
    assert moved > 0.5


def test_rounding_on_one_side_only_would_be_seen():
    assert shares("lion", "bfloat16", {"rounding": "nearest"}, {})[1] > 0.05


@pytest.mark.parametrize(("name", "rounding"), [("lion", "nearest"), ("prodigy", "stochastic")])
def test_the_checker_passes_a_run_in_bfloat16(name, rounding):
    case = Case("", OPTIONS[name] | {"rounding": rounding})
    assert_ok(PAIRS[name].compare(case, dtype="bfloat16", steps=40, horizon=0))


def test_the_checker_passes_a_run_with_compensated_rounding():
    case = Case("", dict(learning_rate=3e-4, weight_decay=0.1))
    assert_ok(PAIRS["schedule_free_adamw"].compare(case, dtype="bfloat16", steps=40, horizon=0))
