"""Dropout is switched off, and its rates and places are compared."""

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
import torch
from flax import linen, nnx
from torch import nn
from torch.nn.functional import dropout, dropout1d

from parity_tests import compare_models
from parity_tests._model._torch import Recorder

from .ports import transformer
from .ports.small import block, mlp

slow = pytest.mark.slow


def findings(in_torch, in_jax, rate=0.1, **options):
    arguments = block(in_torch, in_jax, steps=1)
    arguments["jax_model"].drop = nnx.Dropout(rate, **options)
    return compare_models(**arguments).findings


def usual(m, x):
    return m.b(dropout(m.a(x).relu(), 0.1))


def in_place(m, x):
    dropout(h := m.a(x), 0.1, inplace=True)
    return m.b(h.relu())


def faithful(m, x):
    return m.b(m.drop(nnx.relu(m.a(x))))


def discarded(m, x):
    m.drop(h := nnx.relu(m.a(x)))
    return m.b(h)


def row_by_row(m, x):
    return m.b(jax.lax.map(jax.checkpoint(m.drop), nnx.relu(m.a(x))))


def test_another_rate_is_a_finding_with_both_lines():
    arguments = block(usual, faithful, steps=1)
    arguments["jax_model"].drop = nnx.Dropout(0.9)
    report = compare_models(**arguments)
    (finding,) = report.findings
    assert finding.cause == "Dropout: PyTorch's rate is 0.1, and JAX's is 0.9."
    assert all("test_dropout.py" in x for x in (finding.torch_source, finding.jax_source))
    assert "The loss agrees" in str(report)
    assert (type(drop := arguments["jax_model"].drop), drop.rate) == (nnx.Dropout, 0.9)


@pytest.mark.parametrize(
    ("in_torch", "in_jax"),
    [
        (usual, faithful),
        (in_place, faithful),  # Before a ReLU it does the same.
        (usual, row_by_row),
        (lambda m, x: m.b(m.a(dropout(x, 0.1))), lambda m, x: m.b(m.a(m.drop(x)))),
        (lambda m, x: (dropout(m.b(x), 0.1), m.a(x))[1], lambda m, x: m.a(x)),
        (lambda m, x: dropout(m.a(x), 0.1, False), lambda m, x: m.drop(m.a(x), deterministic=True)),
    ],
)
def test_the_same_dropout_passes(in_torch, in_jax):
    assert findings(in_torch, in_jax) == []


@pytest.mark.parametrize(
    ("in_torch", "in_jax", "text"),
    [
        (usual, lambda m, x: m.drop(m.b(nnx.relu(m.a(x)))), "other values"),
        (usual, discarded, "other values"),
        (usual, lambda m, x: m.b(nnx.relu(m.a(x))), "and JAX does not"),
        (lambda m, x: m.b(m.a(x).relu()), faithful, "and PyTorch does not"),
        (lambda m, x: m.b(dropout1d(m.a(x).relu(), 0.1)), faithful, "another pattern"),
        (
            lambda m, x: (h := m.a(x)) + m.b(dropout(h, 0.1)),
            lambda m, x: (h := m.drop(m.a(x))) + m.b(h),
            "other values",
        ),
    ],
)
def test_another_place_is_a_finding(in_torch, in_jax, text):
    (finding,) = findings(in_torch, in_jax)
    assert finding.kind == "Dropout"
    assert text in finding.cause


def test_whole_channels_may_be_dropped():
    assert not findings(
        lambda m, x: dropout1d(m.a(x), 0.1), lambda m, x: m.drop(m.a(x)), broadcast_dims=(1,)
    )


def test_rates_are_compared_behind_a_fault_with_no_cause():
    found = findings(usual, lambda m, x: m.b(m.drop(jnp.sin(m.a(x)) ** 3)), rate=0.2)
    assert len(found) > 1
    assert any(finding.kind == "Dropout" for finding in found)


@pytest.mark.parametrize("rate", [0.1, 0.2])
def test_linen_and_equinox(rate):
    layer = linen.Dropout(rate)
    in_linen = mlp(lambda x: layer.apply({}, jnp.tanh(x), False), ("c", nn.Dropout(0.1)), steps=1)
    assert compare_models(**in_linen).ok == (rate == 0.1)
    in_equinox = mlp(
        torch_model=nn.Sequential(nn.Linear(3, 2), nn.Dropout(0.1)),
        jax_model=eqx.nn.Sequential(
            [eqx.nn.Linear(3, 2, key=jax.random.key(0)), eqx.nn.Dropout(rate)]
        ),
        jax_loss=lambda model, x: jnp.square(jax.vmap(model)(x)).mean(),
        steps=1,
    )
    assert compare_models(**in_equinox).ok == (rate == 0.1)


@slow
@pytest.mark.parametrize("rate", [0.0, 0.2])
def test_the_rate_inside_attention(rate):
    arguments = transformer.nnx_port()
    arguments["jax_model"].blocks[1].attn.drop.rate = rate
    (finding,) = compare_models(**arguments).findings
    assert (finding.kind, finding.module) == ("Dropout", "blocks.1.attn")


@slow
@pytest.mark.parametrize("rate", [0.1, 0.3])
def test_the_fused_layers_of_both_frameworks(rate):
    rngs = nnx.Rngs(0)
    port = nnx.Dict(
        attn=nnx.MultiHeadAttention(1, 3, dropout_rate=rate, decode=False, rngs=rngs),
        drop=nnx.Dropout(0.1),
    )

    def torch_loss(net, x):
        return dropout(net.attn(x, x, x)[0], 0.1).square().mean()

    arguments = mlp(
        torch_model=nn.ModuleDict({"attn": nn.MultiheadAttention(3, 1, dropout=0.1)}),
        jax_model=port,
        torch_loss=torch_loss,
        jax_loss=lambda m, x: jnp.square(m.drop(m.attn(x))).mean(),
    )
    causes = [(x.module, x.cause) for x in compare_models(**arguments).findings]
    wrong = [("attn", "Dropout: PyTorch's rate is 0.1, and JAX's is 0.3.")]
    assert causes == ([] if rate == 0.1 else wrong)


def test_a_recurrent_layer_drops_between_its_layers():
    recorder = Recorder(net := nn.GRU(3, 3, num_layers=3, dropout=0.2).double(), {}, None)
    with recorder.recording():
        found = net(x := torch.ones(2, 3).double())[0]
    assert [use.rate for use in recorder.dropouts] == [0.2, 0.2]
    assert torch.equal(found, net.eval()(x)[0])
