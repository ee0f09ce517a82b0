"""The interpreter of JAX programs."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

from parity_tests._model._runs import relative_error
from parity_tests._model._runs._jax_models import taken_apart
from parity_tests._model._runs._jaxpr import JaxProgram

RNG = np.random.default_rng(0)
W, X = RNG.normal(size=(4, 4)), RNG.normal(size=(3, 4))


@jax.custom_vjp
def doubles_the_gradient(x):
    return x


doubles_the_gradient.defvjp(lambda x: (x, None), lambda _, g: (2 * g,))


def scanned(w, x, reverse=False):
    step = jax.checkpoint(lambda h, row: (jnp.tanh(h @ w + row), h * row))
    last, rows = jax.lax.scan(step, x[0], x, reverse=reverse)
    return last + (rows * jnp.arange(3)[:, None]).sum(0)


def with_keys(w, x):
    def step(h, key):
        return h @ w + jax.random.key_data(key)[0], key

    h, keys = jax.lax.scan(step, x, jax.random.wrap_key_data(np.uint32([[1, 0], [2, 0]])))
    return h * jax.random.key_data(keys)[1, 0]


FUNCTIONS = {
    "jit and custom_jvp": lambda w, x: jax.jit(jax.nn.relu)(x @ w) + jax.nn.gelu(x @ w, False),
    "custom_vjp": lambda w, x: doubles_the_gradient(x @ w),
    "scan and remat": scanned,
    "scan in reverse": lambda w, x: scanned(w, x, reverse=True),
    "keys in a scan": with_keys,
    "cond": lambda w, x: jax.lax.cond(x.sum() > 0, jnp.sin, jnp.cos, x @ w),
    "while": lambda w, x: w * jax.lax.while_loop(lambda n: n < x.max(), lambda n: n + 0.5, 0.0),
    "gather and scatter": lambda w, x: w[jnp.array([0, 0, 3])].at[1].add(x[0]).at[2].max(x[1]),
    "batched products": lambda w, x: jnp.einsum(
        "abi,jba->baj", (x @ w).reshape(3, 2, 2), x.T[:, None].repeat(2, 1)
    ),
    "slices": lambda w, x: jnp.concatenate([w[::2, 1:], x[:, :3]]).T.squeeze() ** 3,
    "elementwise": lambda w, x: jax.nn.softmax(
        jax.lax.rsqrt(w * w + 1) / jax.nn.sigmoid(-w).clip(0.3)
    ),
    "pooling": lambda w, x: linen.max_pool(w[None, ..., None], (2, 2), (1, 1), "SAME"),
    "complex": lambda w, x: jnp.abs(jnp.fft.rfft(x @ w)),
    "solve": lambda w, x: jnp.linalg.solve(w, x.T),
}


def with_gradient(function):
    return jax.value_and_grad(lambda w, x: jnp.sin(function(w, x)).sum())


@pytest.mark.parametrize("name", FUNCTIONS)
def test_it_computes_what_jax_does(name):
    function = with_gradient(FUNCTIONS[name])
    found = JaxProgram(function, W, X)(W, X)
    assert not jax.config.jax_enable_x64
    with jax.enable_x64(True):
        wanted = jax.jit(function)(W, X)
    assert all(relative_error(a, np.asarray(b)) < 1e-13 for a, b in zip(found, wanted, strict=True))


def test_a_cast_to_float32_costs_nothing():
    def narrow(w, x):
        return (x.astype("float32") @ w.astype("float32")[jnp.arange(4)]) * 0.1

    found = JaxProgram(with_gradient(narrow), W, X)(W, X)
    assert relative_error(found[1], 0.1 * X.T @ np.cos(0.1 * X @ W)) < 1e-14


def test_a_float32_carry_does_not_stop_it():
    def carried(w, x):
        return jax.lax.scan(lambda h, row: (h @ w + row, None), jnp.zeros(4, "float32"), x)[0]

    assert relative_error(JaxProgram(carried, W, X)(W, X), (X[0] @ W + X[1]) @ W + X[2]) < 1e-14


def test_each_value_has_its_line_its_scalars_and_its_pass():
    def loss(w, x):
        def layer(h, _):
            return jax.nn.softplus(h @ w) + 0.25, None

        return jax.lax.scan(layer, x, length=2)[0].sum()

    program, seen = JaxProgram(jax.value_and_grad(loss), W, X), []
    program(W, X, watcher=lambda *each: seen.append(each))
    first = np.logaddexp(X @ W, 0) + 0.25
    _, site, scalars = next(
        s for s in seen if s[0].shape == X.shape and relative_error(s[0], first) < 1e-14
    )
    assert site.line.endswith(f"test_jaxpr.py:{inspect.getsourcelines(loss)[1] + 2}")
    assert scalars == [0.25]
    assert not site.is_backward
    assert seen[-1][1].is_backward


def test_it_finds_randomness_and_half_precision():
    def noisy(x):
        return (x * jax.random.bernoulli(jax.random.key(0), 0.5, x.shape)).sum()

    program = JaxProgram(noisy, X)
    assert "test_jaxpr.py" in program.random_site().line
    assert program(X) != program(X, flip_random_bits=True)
    assert program.half_precision() is None
    program = JaxProgram(lambda x: x.astype("bfloat16").sum(), X)
    assert program.half_precision().startswith("bfloat16 at")
    assert program.random_site() is None


@pytest.mark.parametrize("kind", ["nnx", "linen"])
def test_a_flax_model_runs_with_dropout_off_and_gives_its_statistics(kind):
    if kind == "nnx":
        rngs = nnx.Rngs(0)
        model = nnx.Sequential(nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
        loss = lambda model, x: jnp.square(model(x)).mean()  # noqa: E731
    else:
        net = linen.Sequential([linen.BatchNorm(False), linen.Dropout(0.5, deterministic=False)])
        model = jax.eval_shape(net.init, jax.random.key(0), X)

        def loss(variables, x):
            out, state = net.apply(variables, x, mutable="batch_stats")
            return jnp.square(out).mean(), state

    apart = taken_apart(model)
    arguments = *jax.tree.map(lambda x: np.ones(x.shape), (apart.params, apart.statistics)), X
    value, new, _ = JaxProgram(lambda *x: apart.call(loss, *x), *arguments)(*arguments)
    assert value == pytest.approx(2, abs=1e-3)
    assert relative_error(jax.tree.leaves(new)[0], 0.99 + 0.01 * X.mean(0)) < 1e-14
