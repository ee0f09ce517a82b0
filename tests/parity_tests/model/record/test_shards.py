"""`shard_map` on the host gives what it gives on the devices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

from parity_tests._model._runs import relative_error
from parity_tests._model._runs._jaxpr import JaxProgram

X = np.random.default_rng(0).normal(size=(8, 4))
BOTH = ("b", "a")


def rings(x):
    def step(h, row):
        return lax.ppermute(jnp.sin(h), BOTH, [(0, 1), (1, 3), (3, 0)]) + row, h

    last, rows = lax.scan(step, x[0], x)
    return rows * last


BODIES = {
    "sums": lambda x: x * lax.psum(x, "a") + lax.pmean(x, BOTH) + lax.axis_index(BOTH),
    "extremes": lambda x: x * lax.pmax(y := lax.stop_gradient(x), "b") * lax.pmin(y, "a"),
    "gathers": lambda x: (
        jnp.sin(lax.all_gather(x, BOTH))[1] * lax.all_gather(x, "a", tiled=True)[3:7]
    ),
    "scatters": lambda x: x * lax.psum_scatter(x, BOTH, tiled=True) * lax.psum_scatter(x, BOTH),
    "exchanges": lambda x: lax.all_to_all(x, "a", 0, 1, tiled=True).reshape(x.shape),
    "a scan": rings,
    "a branch": lambda x: lax.cond(lax.axis_index("a") > 0, jnp.sin, jnp.cos, x),
    "a lookup": lambda x: x[jnp.argsort(x[:, 0])].at[0].add(x[1]),
}


def check(mapped, reference=None):
    def with_gradient(function):
        return jax.value_and_grad(lambda x: (jnp.sin(function(x)) * X).sum())

    found = JaxProgram(with_gradient(mapped), X)(X)
    with jax.enable_x64(True):
        wanted = jax.jit(with_gradient(reference or mapped))(X)
    assert all(relative_error(a, np.asarray(b)) < 1e-13 for a, b in zip(found, wanted, strict=True))


def mesh():
    return jax.make_mesh((2, 2), ("a", "b"), (jax.sharding.AxisType.Auto,) * 2)


@pytest.mark.slow
@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("name", BODIES)
def test_it_computes_what_jax_does(name, check_vma):
    spec = P("a", "b")
    check(
        jax.shard_map(BODIES[name], mesh=mesh(), in_specs=spec, out_specs=spec, check_vma=check_vma)
    )


@pytest.mark.slow
def test_one_may_be_inside_another():
    inner = jax.shard_map(
        lambda x: x * lax.psum(x, "b"), in_specs=P("b"), out_specs=P("b"), axis_names={"b"}
    )
    with jax.set_mesh(mesh()):
        outer = jax.shard_map(inner, in_specs=P("a"), out_specs=P("a"), axis_names={"a"})
        check(outer, lambda x: ((y := x.reshape(2, 2, 8)) * y.sum(1, keepdims=True)).reshape(8, 4))


def test_a_collective_that_cannot_be_done_is_refused():
    def loop(x):
        return lax.while_loop(lambda n: n < 3, lambda n: n + lax.psum(x.max(), "a") ** 2, 0.0)

    function = jax.shard_map(loop, mesh=mesh(), in_specs=P("a"), out_specs=P())
    with pytest.raises(ValueError, match=r"cannot do the psum.* at .*test_shards"):
        JaxProgram(function, X)(X)
