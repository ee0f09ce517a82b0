"""A port may use half precision, concrete values and any mesh."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import linen, nnx
from jax import P, lax
from jax.sharding import AxisType

from parity_tests import assert_models_match, compare_models

from .ports.small import Does, mlp

slow = pytest.mark.slow
BATCHES = [np.random.default_rng(0).normal(size=(4, 3))]


@pytest.mark.parametrize(
    ("port", "asked"),
    [
        (lambda x: jax.checkpoint(jnp.tanh)(x.astype("bfloat16")), "bfloat16"),
        (lambda x: jnp.dot(jnp.tanh(x), np.eye(4), precision="BF16_BF16_F32"), "BF16_BF16_F32"),
    ],
)
def test_half_precision_is_lifted_and_noted(port, asked):
    report = assert_models_match(**mlp(port, batches=BATCHES))
    assert report.max_error < 1e-14
    assert any(f"{asked} at " in note and "test_jax_features" in note for note in report.notes)


def test_a_constant_that_was_rounded_to_bfloat16_is_named():
    arguments = mlp(lambda x: jnp.tanh(x).astype("bfloat16") * 0.1, ("c", Does(lambda x: x * 0.1)))
    report = compare_models(**arguments | {"batches": BATCHES})
    assert not report.ok
    assert any("half precision: 0.100098 at" in note for note in report.notes)


def test_a_size_may_be_computed_with_jax():
    def port(x):
        return jnp.tanh(x.reshape(int(jnp.sqrt(x.size)), -1))

    assert assert_models_match(**mlp(port, batches=BATCHES)).max_error < 1e-14


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_fault_is_found_inside_shard_map(kind):
    def arguments(activation):
        plain = mlp(activation)["jax_loss"]

        def jax_loss(p, x):
            x = jax.sharding.reshard(x, P("d")) if kind is AxisType.Explicit else x
            mean = lambda p, x: lax.pmean(plain(p, x), "d")  # noqa: E731
            return jax.shard_map(mean, in_specs=(P(), P("d")), out_specs=P())(p, x)

        return mlp(jax_loss=jax_loss, batches=BATCHES)

    with jax.set_mesh(jax.make_mesh((2, 2), ("d", "m"), (kind, kind))):
        right = assert_models_match(**arguments(lambda x: jnp.tanh(x.astype("bfloat16"))))
        (finding,) = compare_models(**arguments(jax.nn.relu)).findings
    assert right.max_error < 1e-14
    assert "with relu in place" in finding.cause


@pytest.mark.parametrize("transposes", [True, pytest.param(False, marks=slow)])
@pytest.mark.parametrize("kind", ["nnx", "linen"])
def test_a_square_conv_transpose_says_how_its_kernel_lies(kind, transposes):
    options = dict(kernel_size=(2,), strides=(2,), padding="VALID", transpose_kernel=transposes)
    x = np.random.default_rng(0).normal(size=(2, 4, 3))
    if kind == "nnx":
        model = nnx.eval_shape(lambda: nnx.ConvTranspose(3, 3, **options, rngs=nnx.Rngs(0)))
        apply = nnx.ConvTranspose.__call__
    else:
        layer = linen.ConvTranspose(3, **options)
        model, apply = jax.eval_shape(layer.init, jax.random.key(0), x), layer.apply
    assert_models_match(
        torch.nn.ConvTranspose1d(3, 3, 2, 2),
        model,
        [x],
        torch_loss=lambda net, x: net(x.mT)[:, 0, 1:].sin().sum(),
        jax_loss=lambda model, x: jnp.sin(apply(model, x)[:, 1:, 0]).sum(),
    )
