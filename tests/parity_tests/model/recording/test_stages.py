"""Converters, tensors that the port lacks, dropout and the optimizers, all from a recording."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from torch import nn

import optax_ext
import torch_ref

from ..ports import recurrent, transformer
from ..ports.small import block, mlp
from .recorded import check, record

pytestmark = pytest.mark.slow
SGD = partial(torch.optim.SGD, lr=0.1)


def found(path, arguments):
    return [(x.stage, x.kind, x.step) for x in check(path, arguments).findings]


def test_a_converter_gets_arrays_by_name(tmp_path):
    def convert(arrays):
        assert all(type(x) is np.ndarray for x in arrays.values())
        return {x: {"kernel": arrays[f"{x}.weight"].T, "bias": arrays[f"{x}.bias"]} for x in "ab"}

    def without_bias(arrays):
        return convert(arrays | {"a.bias": np.zeros(4)})

    arguments = mlp(jax_model=convert, steps=1)
    arguments["torch_model"].register_buffer("codebook", torch.ones(2))
    path = record(tmp_path / "file", arguments)
    assert check(path, arguments).ok
    assert "puts a.bias in no leaf" in str(check(path, mlp(jax_model=without_bias)).findings[1])
    with pytest.raises(KeyError, match="own_weights=True would that hold codebook"):
        check(path, mlp(jax_model=lambda arrays: arrays["codebook"]))
    with pytest.raises(ValueError, match="cannot reshape") as caught:
        check(path, mlp(jax_model=lambda arrays: arrays["a.bias"].reshape(5)))
    assert caught.value.__notes__ == [
        "The converter was run on made-up weights, in PyTorch's shapes."
    ]


def test_a_converter_that_exchanges_parts_is_named_with_its_leaves(tmp_path):
    def convert(order, arrays):
        parts = np.split(arrays["weight"], 2)
        return {name: part.T for name, part in zip(order, parts, strict=True)}

    def torch_loss(model, x):
        gate, up = model(x).chunk(2, -1)
        return (gate.tanh() * up).square().mean()

    def jax_loss(p, x):
        return jnp.square(jnp.tanh(x @ p["gate"]) * (x @ p["up"])).mean()

    arguments = mlp(torch_model=nn.Linear(3, 8, False), torch_loss=torch_loss, jax_loss=jax_loss)
    path = record(tmp_path / "file", arguments)
    assert check(path, arguments | {"jax_model": partial(convert, ["gate", "up"])}).ok
    (finding,) = check(path, arguments | {"jax_model": partial(convert, ["up", "gate"])}).findings
    assert finding.kind == "Order of parts"
    assert "The converter may be what differs" in finding.cause
    assert "puts weight in up + gate" in finding.cause


def test_a_converter_gets_no_note_on_initialisation(tmp_path):
    losses = dict(
        torch_loss=lambda model, ids: model(ids).sin().mean(),
        jax_loss=lambda p, ids: jnp.sin(p["embedding"][ids]).mean(),
    )
    arguments = dict(torch_model=nn.Embedding(50, 64), batches=[np.arange(50)], **losses)
    path = record(tmp_path / "file", arguments)
    report = check(path, arguments | {"jax_model": lambda x: {"embedding": x["weight"]}})
    assert (report.ok, report.notes) == (True, [])


def test_an_unknown_difference_gives_its_factor_or_offset(tmp_path):
    path = record(tmp_path / "file", block(lambda m, x: m.b((m.a(x) / 3).sin()), None))
    for change, words in (
        (lambda x: x / 4.1, "PyTorch's times 0.731707."),
        (lambda x: x / -4.1, "PyTorch's times -0.731707."),
        (lambda x: (x + 0.39) / 3, "PyTorch's plus 0.13."),
        (lambda x: x**3, "further on. A live"),
    ):
        arguments = block(None, lambda m, x, change=change: m.b(jnp.sin(change(m.a(x)))))
        (finding,) = check(path, arguments).findings
        assert (finding.kind, finding.operation) == ("Unknown", "div")
        assert words in finding.evidence
        assert finding.evidence.endswith("A live compare_models knows more causes.")


def test_steps_that_differ_only_in_length_point_to_the_rate(tmp_path):
    def make(params):
        optimizer = torch.optim.Adam(params, lr=1e-3)
        return optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 1000)

    def finding(peak, length, **options):
        tx = optax.adam(optax.cosine_decay_schedule(peak, length), **options)
        return check(path, mlp(tx=tx)).findings[0]

    path = record(tmp_path / "file", mlp(make_torch=make))
    longer = finding(1e-3, 2000)
    assert (longer.kind, longer.step) == ("Schedule", 2)
    factors = re.findall(r"At step (\d+), Optax's step is PyTorch's times (\S+)\.", longer.cause)
    steps, values = np.array(factors, float).T
    cosines = [1 + np.cos(np.pi * (steps - 1) / length) for length in (2000, 1000)]
    np.testing.assert_allclose(values - 1, cosines[0] / cosines[1] - 1, rtol=0.1)
    assert values[1] > 2
    higher = finding(2e-3, 1000)
    assert (higher.kind, higher.cause.count("times 2.")) == ("Step size", 2)
    assert finding(1e-3, 1000, b2=0.99).kind == "Unknown"


def test_a_tensor_that_the_port_holds_itself_must_not_be_drawn(tmp_path):
    arguments = mlp(steps=1)
    layer = arguments["torch_model"].a.requires_grad_(False)
    own, loss = (
        {"kernel": layer.weight.numpy().T, "bias": layer.bias.numpy()},
        arguments["jax_loss"],
    )
    del arguments["jax_model"]["a"]
    arguments |= {"jax_loss": lambda p, x: loss(p | {"a": own}, x), "ignore": "a"}
    with pytest.raises(ValueError, match=r"a.weight, a.bias, which the recording drew"):
        check(record(tmp_path / "file", arguments), arguments)
    report = check(record(tmp_path / "file", arguments, own_weights=True), arguments)
    assert report.ok
    assert any("Only the given weights were tried" in note for note in report.notes)
    path = record(tmp_path / "file", arguments, ignore="a")
    assert check(path, arguments).ok
    with pytest.raises(ValueError, match=r"holds no values for a.weight"):
        check(path, mlp())


def test_dropout_is_compared(tmp_path):
    path = record(tmp_path / "file", mlp(jnp.tanh, ("drop", nn.Dropout(0.3)), steps=1))
    (finding,) = check(path, mlp()).findings
    assert (finding.kind, finding.module) == ("Dropout", "drop")


def test_the_port_may_drop_the_last_token_first(tmp_path):
    def jax_loss(model, batch):
        return (model(batch["ids"][:, :-1]) ** 2).mean()

    losses = dict(torch_loss=lambda m, x: m(x["ids"])[:, :-1].square().mean(), jax_loss=jax_loss)
    path = record(tmp_path / "file", transformer.nnx_port() | losses)
    (finding,) = check(path, transformer.nnx_port("heads") | losses).findings
    assert finding.module == "blocks.0.attn"
    assert "4 heads in place of 2" in finding.cause


def test_clipping_accumulation_and_later_rates(tmp_path):
    def make(params):
        return (optimizer := SGD(params)), torch.optim.lr_scheduler.MultiStepLR(optimizer, [500])

    loop = dict(make_torch=make, accumulate=2, max_grad_norm=0.05, steps=4, horizon=900)
    path, clip = record(tmp_path / "file", mlp(**loop)), optax.clip_by_global_norm(0.05)
    sgd = optax.sgd(optax.piecewise_constant_schedule(0.1, {500: 0.1}))
    report = check(path, mlp(tx=optax.MultiSteps(optax.chain(clip, sgd), 2)))
    assert (report.ok, len(report.update_errors)) == (True, 4)
    constant = optax.MultiSteps(optax.chain(clip, optax.sgd(0.1)), 2)
    assert found(path, mlp(tx=constant)) == [("update", "Schedule", 501)]
    assert found(path, mlp(tx=optax.chain(clip, optax.MultiSteps(sgd, 2)))) == [
        ("update", "Unknown", 2)
    ]
    assert "To check it, give tx" in check(path, mlp()).notes[-1]


def test_a_faint_decay_and_an_unreached_clip_are_found(tmp_path):
    path = record(tmp_path / "file", mlp(make_torch=partial(torch.optim.Adam, lr=1e-2)))
    assert check(path, mlp(tx=optax.adam(1e-2))).ok
    assert found(path, mlp(tx=optax.adamw(1e-2))) == [("update", "Unknown", 1)]
    clipped = optax.chain(optax.clip_by_global_norm(500.0), optax.adam(1e-2))
    assert found(path, mlp(tx=clipped)) == [("update", "Threshold", 9)]
    assert [x[0] for x in found(path, mlp(jnp.sin, tx=optax.adamw(1e-2)))] == ["forward", "update"]


@pytest.mark.parametrize(
    ("in_torch", "in_jax"),
    [
        (torch_ref.AdafactorBigVision, optax_ext.adafactor_bv),
        (partial(torch_ref.Muon, layouts="oi..."), partial(optax_ext.muon, layouts="io")),
    ],
)
def test_an_optimizer_that_rounds_is_lifted(tmp_path, in_torch, in_jax):
    arguments = mlp(make_torch=partial(in_torch, lr=1e-2), tx=in_jax(1e-2), horizon=100)
    report = check(record(tmp_path / "file", arguments), arguments)
    assert report.ok, report


def test_a_recurrent_cells_summed_biases_train_apart(tmp_path):
    arguments = recurrent.linen_port() | dict(make_torch=SGD, tx=optax.sgd(0.1), horizon=0)
    (finding,) = check(record(tmp_path / "file", arguments), arguments).findings
    assert "PyTorch trains two biases" in finding.evidence


def test_quantised_state_is_refused(tmp_path):
    class Quantised(torch.optim.SGD):
        def step(self):
            self.state[self.param_groups[0]["params"][0]]["codes"] = torch.zeros(2).to(torch.uint8)

    with pytest.raises(ValueError, match="quantised"):
        record(tmp_path / "file", mlp(make_torch=Quantised, steps=1))


@pytest.mark.parametrize(
    ("factor", "is_named"), [(lambda _: 2, True), (lambda x: len(x) / 2.5, False)]
)
def test_a_factor_is_named_only_if_it_holds_for_another_batch(tmp_path, factor, is_named):
    rng = np.random.default_rng(0)
    arguments = mlp(
        lambda x: factor(x) * jnp.tanh(x), batches=[rng.normal(size=(n, 3)) for n in (5, 7)]
    )
    (finding,) = check(record(tmp_path / "file", arguments), arguments).findings
    assert (finding.kind, finding.module) == ("Scale" if is_named else "Unknown", "b")


def test_an_abstract_leaf_is_filled_only_from_a_buffer_that_is_stored(tmp_path):
    def recorded(**options):
        arguments = block(
            lambda m, x: m.b(m.a(x) + m.table), lambda m, x: m.b(m.a(x) + m.table[...])
        )
        arguments["torch_model"].register_buffer("table", torch.arange(3.0), **options)
        arguments["jax_model"].table = nnx.Variable(jax.ShapeDtypeStruct((3,), "float32"))
        return check(record(tmp_path / "file", arguments), arguments)

    assert recorded(persistent=False).ok
    with pytest.raises(ValueError, match="or record with own_weights=True"):
        recorded()
