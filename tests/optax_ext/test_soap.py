"""SOAP on Flax's layouts, on a mesh, and on gradients that leave its bases open."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding

import optax_ext
from tests.optax_ext.problem import (
    assert_same_path,
    both_axis_types,
    make_mesh,
    make_params,
    run,
    step,
)

pytestmark = pytest.mark.usefixtures("x64")
soap = partial(optax_ext.soap, 0.05, eps=0.1, precondition_frequency=2)


def draw(*shapes):
    rng = np.random.default_rng(0)
    return [jnp.asarray(rng.normal(size=shape)) for shape in shapes]


def lapack_batches(program):
    """How many matrices each call of LAPACK is given."""
    found = re.findall(r"= \(?f\d+\[([\d,]+)\].* custom-call\(.*lapack_", program)
    return {np.prod([int(n) for n in sizes.split(",")[:-2]]) for sizes in found}


def test_a_cpu_decomposes_one_matrix_at_a_time_since_batches_can_deadlock():
    params, tx = draw((4, 6), (4, 6)), soap()
    lowered = jax.jit(partial(step, tx)).lower(params, jax.eval_shape(tx.init, params))
    assert lapack_batches(lowered.as_text(dialect="hlo")) == {1}


def test_a_kernel_and_its_transpose_take_the_same_steps_whatever_the_rounding():
    kernel, *grads = draw(*[(3, 16)] * 5)  # Even the refreshed L of the long side is singular.
    tx, params = soap(eps=1e-8), [kernel.T, kernel]
    state, advance = jax.jit(tx.init)(params), jax.jit(partial(step, tx))
    for g in grads:
        params, state = advance(params, state, [g.T * (1 + 1e-15), g])
    assert_same_path(params[0].T, params[1], kernel)


@pytest.mark.slow
def test_stacked_layers_are_refused_and_step_alone_under_per_layer():
    kernel, scale = draw((2, 4, 3), (2, 3))
    stacked = {"layers": {"kernel": kernel, "scale": scale}}
    with pytest.raises(ValueError, match=r"layers.kernel holds stacked layers.*per_layer"):
        soap().init(stacked)
    found, _ = run(optax_ext.per_layer(soap(), {"layers": 0}), stacked)
    assert_same_path(found["layers"]["kernel"][1], run(soap(), kernel[1])[0], kernel[1])


def test_a_state_for_other_options_is_refused():
    params = make_params()
    with pytest.raises(ValueError, match=r"\(4, 8\) needs matrices of sizes \{0: 4\} by axis"):
        soap(max_precond_dim=5).update(params, jax.jit(soap().init)(params), params)


def test_more_leaves_of_a_shape_take_no_more_products_and_all_are_exact():
    def precisions(count):
        params, tx = [jax.ShapeDtypeStruct((4, 6), "float32")] * count, soap()
        traced = jax.jit(partial(step, tx)).trace(params, jax.eval_shape(tx.init, params))
        return re.findall(r"dot_general\[.*?precision=(\S+)", str(traced.jaxpr), re.S)

    assert precisions(2) == precisions(5)
    assert set(precisions(2)) == {"(Precision.HIGHEST,"}


@pytest.mark.slow
@both_axis_types
def test_each_device_of_a_mesh_decomposes_its_own_whole_matrices(kind):
    mesh, params = make_mesh(kind), draw(*[(8, 12)] * 7, (8,))
    tx, sharded = soap(mesh=mesh), jax.device_put(params, NamedSharding(mesh, jax.P("x")))
    with jax.set_mesh(mesh):
        state = tx.init(sharded)
        advance = jax.jit(partial(step, tx))
        program = advance.lower(sharded, state).compile().as_text()
        for _ in range(4):
            sharded, state = advance(sharded, state)
    assert_same_path(sharded, run(soap(), params, 4)[0], params)
    assert lapack_batches(program) == {1}
    products = re.findall(r"f64\[([\d,]+),12,12\]\S* (?:dot|fusion)\(", program)
    assert "2" in {sizes.removeprefix("1,") for sizes in products}  # Its share of 7, padded to 8.
    assert state.basis[0][0].sharding.shard_shape((8, 8)) == (2, 8)
