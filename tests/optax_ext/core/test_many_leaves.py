"""A sum over many leaves is compiled in another way than one over a few, and is the same sum."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import optax_ext
from optax_ext import torch_optim
from optax_ext._core._scalars import norm
from tests.optax_ext.problem import TRANSFORMS, assert_same_path, run, step

pytestmark = pytest.mark.usefixtures("x64")
ROWS = np.random.default_rng(0).normal(size=(18, 4))
WITH_NORMS = {
    **{name: TRANSFORMS[name] for name in ("prodigy", "xadam", "adamw_scale", "sam")},
    "clipping": partial(torch_optim.clip_grad_norm, 1.0),
    "clipping by the peak": partial(torch_optim.clip_grad_norm, 1.0, norm_type=math.inf),
}


@pytest.mark.parametrize("name", WITH_NORMS)
def test_many_leaves_step_like_one_that_holds_them_all(name):
    tx = WITH_NORMS[name]()
    assert_same_path(np.stack(run(tx, list(ROWS))[0]), run(tx, jnp.array(ROWS))[0], ROWS)


@pytest.mark.real_compiler
def test_no_kernel_holds_a_sum_over_all_leaves():
    def longest_kernel(count):
        tx, params = optax_ext.prodigy(), [jnp.ones(3)] * count
        text = jax.jit(partial(step, tx)).lower(params, tx.init(params)).compile().as_text()
        kernels = [part for part in text.split("\n\n") if part.startswith("%fused")]
        return max(kernel.count(" add(") for kernel in kernels)

    assert longest_kernel(24) < 24


def test_the_norm_has_its_derivatives_and_can_be_batched():
    def size(rows):
        return norm(list(rows))

    unit = ROWS / np.linalg.norm(ROWS)
    np.testing.assert_allclose(jax.jit(jax.grad(size))(ROWS), unit)
    np.testing.assert_allclose(jax.jvp(size, (ROWS,), (unit,))[1], 1)
    np.testing.assert_allclose(jax.jit(jax.vmap(size))(np.stack([unit, 2 * unit])), [1, 2])


def test_the_norm_counts_a_replicated_leaf_once():
    mesh = jax.make_mesh((4,), ("x",), (AxisType.Auto,))
    specs = [P("x")] * len(ROWS) + [P()] * len(ROWS)
    size = jax.shard_map(partial(norm, axis_name="x"), mesh=mesh, in_specs=(specs,), out_specs=P())
    np.testing.assert_allclose(jax.jit(size)([*ROWS, *ROWS]), 2**0.5 * np.linalg.norm(ROWS))


def test_the_norm_is_exported_for_every_platform():
    exported = jax.export.export(jax.jit(norm), platforms=["cpu", "cuda", "tpu"])(list(ROWS))
    np.testing.assert_allclose(exported.call(list(ROWS)), np.linalg.norm(ROWS))
