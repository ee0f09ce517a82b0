"""The model checker, given a port's converter in place of its model."""

import re
from functools import partial

import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import linen, nnx
from torch import nn

from parity_tests import compare_models


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(5, 4), nn.RMSNorm(4, eps=1e-6)
        self.gate, self.up = nn.Linear(4, 4), nn.Linear(4, 4, bias=False)
        self.unused = nn.Linear(2, 2)

    def forward(self, tokens):
        x = self.norm(3 * self.embed(tokens))
        return (self.gate(x).tanh() * self.up(x)) @ self.embed.weight.T


def arrays(model):
    return {name: x.numpy() for name, x in model.state_dict().items()}


def convert(model):
    """It pads, scales, offsets, fuses, and copies a weight to two leaves."""
    w = arrays(model)
    return {
        "table": np.pad(3 * w["embed.weight"], ((0, 3), (0, 0))),
        "gain": w["norm.weight"] - 1,
        "both": np.concatenate([w["gate.weight"], w["up.weight"]]).T,
        "b": w["gate.bias"],
        "head": w["embed.weight"].T,
    }


def logits(p, tokens):
    x = p["table"][tokens]
    x = x / jnp.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * (1 + p["gain"])
    gate, up = jnp.split(x @ p["both"], 2, -1)
    return (jnp.tanh(gate + p["b"]) * up) @ p["head"]


def check(converter, call=logits, **options):
    torch.manual_seed(0)
    return compare_models(
        Net(),
        converter,
        [np.array([[0, 3, 4], [1, 1, 2]])],
        torch_loss=lambda model, x: model(x).square().mean(),
        jax_loss=lambda model, x: jnp.square(call(model, x)).mean(),
        **options,
    )


def test_a_right_port_matches_with_no_names():
    report = check(convert)
    assert report.ok, report
    assert set(report.gradient_errors) == set(arrays(Net())) - {"unused.weight", "unused.bias"}
    assert "copies embed.weight twice" in str(report.notes)
    assert "scales or offsets gain, table" in str(report.notes)


@pytest.mark.slow
def test_a_fault_in_the_converter_is_placed():
    def forgets_to_transpose(model):
        w = arrays(model)
        return convert(model) | {"both": np.concatenate([w["gate.weight"].T, w["up.weight"]], 1)}

    (finding,) = check(forgets_to_transpose).findings
    assert finding.module == "up"
    assert finding.cause == (
        "Converter: PyTorch with up.weight transposed gives JAX's result. So the converter fills "
        "both in another order than the JAX model reads."
    )


class FusedAttention(nn.Module):
    """It has the tensors of `nn.MultiheadAttention`, but its operations can be seen."""

    def __init__(self):
        super().__init__()
        self.in_proj, self.out_proj = nn.Linear(4, 12), nn.Linear(4, 4)

    def forward(self, x, *_):
        q, k, v = self.in_proj(x).chunk(3, -1)
        return [self.out_proj((q @ k.mT / 2).softmax(-1) @ v)]


def check_attention(make, faults):
    """Check two layers. `faults` changes each one's list of matrices, which are q, k, v and out."""

    def convert(model):
        layers = []
        for layer, fault in zip(model, faults, strict=True):
            fused, bias, out, _ = (x.detach().numpy() for x in layer.parameters())
            matrices = fault(*(x.T for x in (*np.split(fused, 3), out)))
            biases = dict(b=bias, c=layer.out_proj.bias.detach().numpy())
            layers.append(dict(zip("qkvo", matrices, strict=True)) | biases)
        return layers

    def torch_loss(model, x):
        for layer in model:
            x = x + layer(x, x, x)[0]
        return x.sin().mean()

    def jax_loss(layers, x):
        for p in layers:
            q, k, v = (x @ p[k] + b for k, b in zip("qkv", jnp.split(p["b"], 3), strict=True))
            x = x + nnx.softmax(q @ k.T / 2) @ v @ p["o"] + p["c"]
        return jnp.sin(x).mean()

    torch.manual_seed(0)
    model, x = nn.ModuleList([make(), make()]), np.random.default_rng(0).normal(size=(5, 4))
    return compare_models(model, convert, [x], torch_loss=torch_loss, jax_loss=jax_loss)


def right(*matrices):
    return matrices


def key_as_it_is(q, k, v, out):
    return q, k.T, v, out


@pytest.mark.parametrize(
    "make",
    [partial(nn.MultiheadAttention, 4, 1), pytest.param(FusedAttention, marks=pytest.mark.slow)],
)
def test_a_slice_that_is_not_transposed_is_named_with_its_leaf(make):
    report = check_attention(make, [key_as_it_is, right])
    (finding,) = report.findings
    assert re.match(
        r"Converter: PyTorch with rows 4 to 7 of 0.in_proj.weight transposed", finding.cause
    )
    assert "the converter fills 0.k in" in finding.cause
    assert report.is_complete
    assert len(finding.modules) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "fault", "leaves"),
    [
        (FusedAttention, key_as_it_is, "0.k"),
        (FusedAttention, lambda q, k, v, out: (q, v, k, out), "0.k, 0.v"),
        (partial(nn.MultiheadAttention, 4, 1), lambda q, k, v, out: (q, k, v, out.T), "0.o"),
        (
            partial(nn.MultiheadAttention, 4, 1),
            lambda *all: [x.T for x in all],
            "0.k, 0.o, 0.q, 0.v",
        ),
        (
            partial(nn.MultiheadAttention, 4, 1),
            lambda q, k, v, out: (k, v, q, out),
            "0.k, 0.q, 0.v",
        ),
    ],
)
def test_a_fault_of_the_converter_in_every_layer_is_one_finding(make, fault, leaves):
    report = check_attention(make, [fault, fault])
    (finding,) = report.findings
    assert (finding.kind, len(finding.modules), report.is_complete) == ("Converter", 2, True)
    assert sorted(re.findall(r"0\.[qkvo]\b", finding.cause)) == leaves.split(", ")


@pytest.mark.slow
@pytest.mark.parametrize("make", [FusedAttention, partial(nn.MultiheadAttention, 4, 1)])
def test_an_unknown_cause_says_where_the_converter_put_the_weights(make):
    finding = check_attention(make, [lambda q, k, v, out: (q, 3 * k, -v, out), right]).findings[0]
    assert finding.cause is None
    assert re.search(r"puts 0.in_proj.weight in 0.q \+ 0.k \+ 0.v", finding.evidence)


@pytest.mark.slow
@pytest.mark.parametrize("fault", [np.transpose, lambda w: w.reshape(2, 2, 2, 3)])
def test_a_convolution_with_its_axes_out_of_order_is_named(fault):
    (finding,) = compare_models(
        nn.Conv2d(2, 3, 2, bias=False),
        lambda model: {"params": {"kernel": fault(model.weight.detach().numpy())}},
        [np.random.default_rng(0).normal(size=(2, 2, 4, 4))],
        torch_loss=lambda model, x: model(x).sin().mean(),
        jax_loss=lambda p, x: jnp.sin(
            linen.Conv(3, (2, 2), padding=0, use_bias=False).apply(p, jnp.moveaxis(x, 1, -1))
        ).mean(),
    ).findings
    assert (
        "with weight reordered gives JAX's result. So the converter fills params.kernel"
        in finding.cause
    )


def test_a_leaf_that_is_left_unfilled_is_a_finding_and_so_is_a_lost_weight():
    unfilled, lost = check(lambda m: convert(m) | {"b": np.zeros(4, "f")}).findings[:2]
    assert (unfilled.kind, unfilled.leaves) == ("Converter", ["b"])
    assert (lost.kind, lost.leaves, lost.module) == ("Converter", ["gate.bias"], "gate")


@pytest.mark.slow
def test_a_leaf_that_is_filled_but_not_trainable_is_a_finding():
    def to_nnx(model):
        leaves = convert(model).items()
        return nnx.Dict(
            {k: (nnx.Variable if k == "b" else nnx.Param)(jnp.array(x)) for k, x in leaves}
        )

    (finding,) = check(to_nnx, lambda m, x: logits({k: m[k][...] for k in m}, x)).findings
    assert finding.cause == "Frozen weight: PyTorch trains gate.bias, but in JAX b is no parameter."


@pytest.mark.slow
@pytest.mark.parametrize(("copied", "unfilled"), [("mean var", []), ("mean", [["var"]])])
def test_running_statistics_go_through_the_converter(copied, unfilled):
    module = linen.BatchNorm(use_running_average=True)

    def to_linen(model):
        w = arrays(model)
        stats = {"var": np.ones(3, "f")} | {k: w[f"running_{k}"] for k in copied.split()}
        return {"params": {"scale": w["weight"], "bias": w["bias"]}, "batch_stats": stats}

    report = compare_models(
        nn.BatchNorm1d(3).eval(),
        to_linen,
        [np.arange(6.0).reshape(2, 3)],
        torch_loss=lambda model, x: model(x).sin().mean(),
        jax_loss=lambda variables, x: jnp.sin(module.apply(variables, x)).mean(),
    )
    assert [finding.leaves for finding in report.findings] == unfilled, report


def test_a_converter_that_computes_is_refused():
    with pytest.raises(ValueError, match="the converter computes gain by"):
        check(lambda m: convert(m) | {"gain": np.exp(arrays(m)["norm.weight"])})


@pytest.mark.slow
@pytest.mark.parametrize(("rate", "kinds"), [(0.01, []), (0.02, ["Learning rate"])])
def test_whole_steps_are_compared_through_a_converter(rate, kinds):
    def fuses(model):
        w = arrays(model)
        return {"e": np.pad(w["embed.weight"], ((0, 3), (0, 0)))} | {
            k: convert(model)[k] for k in ("gain", "both", "b")
        }

    report = check(
        fuses,
        lambda p, x: logits(p | {"table": 3 * p["e"], "head": p["e"][:5].T}, x),
        make_torch=lambda params: torch.optim.Adam(params, 0.01),
        tx=optax.adam(rate),
    )
    assert [finding.kind for finding in report.findings] == kinds, report


@pytest.mark.slow
def test_copies_of_a_tied_weight_are_seen_to_part_in_training():
    def copies(model):
        return convert(model) | {"table": arrays(model)["embed.weight"]}

    report = check(
        copies,
        lambda p, x: logits(p | {"table": 3 * p["table"]}, x),
        make_torch=lambda params: torch.optim.Adam(params, 0.01),
        tx=optax.adam(0.01),
    )
    assert [(x.stage, x.module) for x in report.findings] == [("update", "embed")], report
