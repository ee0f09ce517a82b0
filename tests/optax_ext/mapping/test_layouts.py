"""Each module's leaves make Flax compute what PyTorch computes."""

import re
from functools import partial

import equinox as eqx
import flax.linen as linen
import jax
import numpy as np
import pytest
import torch
from flax import nnx
from torch import nn

from optax_ext import interop
from optax_ext.interop import Layout
from tests.optax_ext.interop import small
from tests.optax_ext.interop.network import snapshot


def randomized(model, seed):
    generator = torch.Generator().manual_seed(seed)
    for param in model.parameters():
        nn.init.normal_(param, generator=generator)
    return model


def moved(model, like, **options):
    """The parameters in Flax, having checked that they come back."""
    optimizer = torch.optim.SGD(randomized(model, 0).parameters())
    options = {"trial": False} | options  # The trial is slow, so only two tests ask for it.
    params = interop.to_optax(model, optimizer, like=like, **options)
    before = snapshot(model, optimizer)
    randomized(model, 1)
    interop.to_torch(params.params, params.opt_state, model, optimizer, tx=params.tx, **options)
    assert snapshot(model, optimizer) == before
    return params.params


def through_nnx(model, make, **options):
    graph, like = nnx.split(nnx.eval_shape(lambda: make(nnx.Rngs(0))))
    return nnx.merge(graph, moved(model, like, **options))


def data(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def assert_close(found, wanted):
    np.testing.assert_allclose(found, wanted.detach().numpy(), rtol=1e-4, atol=1e-4)


def conv(size, **options):
    return lambda rngs: nnx.Conv(2, 2, size, padding="VALID", rngs=rngs, **options)


@pytest.mark.parametrize(
    ("model", "make", "options"),
    [
        (nn.Conv1d(2, 2, 2), conv(2), {}),
        (nn.Conv2d(2, 2, 2, groups=2), conv((2, 2), feature_group_count=2), {}),
        (nn.Conv3d(2, 2, 2), conv((2, 2, 2)), {}),
        (nn.GroupNorm(1, 2, 1e-6), lambda rngs: nnx.GroupNorm(2, 1, rngs=rngs), {}),
        (
            nn.ConvTranspose2d(2, 2, 2),
            lambda rngs: nnx.ConvTranspose(2, 2, (2, 2), padding="VALID", rngs=rngs),
            {"layouts": {nn.ConvTranspose2d: Layout((2, 3, 0, 1), flip=(2, 3))}},
        ),
    ],
    ids=lambda x: type(x).__name__ if isinstance(x, nn.Module) else "",
)
def test_layers_over_images(model, make, options):
    x = data(1, *[3] * max(model.weight.ndim - 2, 1), 2)
    found = through_nnx(model, make, **options)(x)
    assert_close(found, model(torch.tensor(x).movedim(-1, 1)).movedim(1, -1))


def test_attention_with_keys_of_another_width():
    model = nn.MultiheadAttention(4, 2, kdim=3, vdim=3, batch_first=True)
    flax = through_nnx(
        model,
        lambda rngs: nnx.MultiHeadAttention(2, 4, in_kv_features=3, decode=False, rngs=rngs),
        trial=True,
    )
    x, y = data(1, 2, 4), data(1, 5, 3)
    assert_close(flax(x, y), model(*map(torch.tensor, (x, y, y)))[0])


def test_linen_sequential_needs_no_rename():
    model = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.RMSNorm(3, 1e-6))
    flax, x = linen.Sequential([linen.Dense(3), linen.tanh, linen.RMSNorm()]), data(2, 3)
    variables = moved(model, jax.eval_shape(flax.init, jax.random.key(0), x))
    assert_close(flax.apply(variables, x), model(torch.tensor(x)))


@pytest.mark.parametrize(
    "rename",
    [{"0": "Conv_0", "2": "Dense_0"}, lambda n: n.replace("0", "Conv_0").replace("2", "Dense_0")],
)
def test_linen_compact_with_a_linear_after_flattening(rename):
    class Flax(linen.Module):
        @linen.compact
        def __call__(self, x):
            return linen.Dense(5)(linen.Conv(2, (2, 2), padding="VALID")(x).reshape(1, -1))

    model, x = nn.Sequential(nn.Conv2d(1, 2, 2), nn.Flatten(), nn.Linear(12, 5)), data(1, 3, 4, 1)
    like = jax.eval_shape(Flax().init, jax.random.key(0), x)["params"]
    layouts = {"2": Layout((2, 3, 1, 0), unflatten=(5, 2, 2, 3))}
    params = moved(model, like, rename=rename, layouts=layouts)
    assert_close(Flax().apply({"params": params}, x), model(torch.tensor(x).movedim(-1, 1)))


def advised_layouts(model, like, **names):
    """Each `layouts=` that the refusal offers, as the user would paste it."""
    text = small.refusal(lambda: interop.to_optax(model, like=like))
    offers = re.findall(r"layouts=(\{.*?\})", text)
    return [eval(offer, {"Layout": Layout, **names}) for offer in offers]


@pytest.mark.parametrize("flag", [False, True])
def test_a_square_conv_transpose_is_read_from_its_module_or_asked_about(flag):
    model, x = randomized(nn.Sequential(nn.ConvTranspose1d(2, 2, 3)), 0), data(1, 4, 2)
    layer = nnx.ConvTranspose(2, 2, 3, padding="VALID", transpose_kernel=flag, rngs=nnx.Rngs(0))
    net, wanted = nnx.Sequential(layer), model(torch.tensor(x).mT).mT
    assert_close(interop.to_optax(model, like=net).params(x), wanted)
    layouts = advised_layouts(model, nnx.state(net))[flag]
    nnx.update(net, interop.to_optax(model, like=nnx.state(net), layouts=layouts).params)
    assert_close(net(x), wanted)


@pytest.mark.parametrize("channels_last", [True, False])
def test_a_linear_after_flattening_is_asked_about(channels_last):
    model = randomized(nn.Sequential(nn.Conv2d(2, 2, 2), nn.Flatten(), nn.Linear(12, 5)), 0)
    x, rngs = data(1, 3, 4, 2), nnx.Rngs(0)

    def flatten(x):
        return (x if channels_last else x.transpose(0, 3, 1, 2)).reshape(1, -1)

    net = nnx.Sequential(conv((2, 2))(rngs), flatten, nnx.Linear(12, 5, rngs=rngs))
    layouts = advised_layouts(model, net)[not channels_last]
    found = interop.to_optax(model, like=net, layouts=layouts).params(x)
    assert_close(found, model(torch.tensor(x).movedim(-1, 1)))


def test_a_linear_that_makes_an_image_is_asked_about():
    layers = nn.Linear(3, 12), nn.Unflatten(1, (2, 2, 3)), nn.Conv2d(2, 2, 2)
    model, x, rngs = randomized(nn.Sequential(*layers), 0), data(1, 3), nnx.Rngs(0)
    net = nnx.Sequential(
        nnx.Linear(3, 12, rngs=rngs), lambda x: x.reshape(1, 2, 3, 2), conv((2, 2))(rngs)
    )
    found = interop.to_optax(model, like=net, layouts=advised_layouts(model, net)[0]).params(x)
    assert_close(found, model(torch.tensor(x)).movedim(1, -1))


def test_a_linear_after_pooling_is_not():
    model = nn.Sequential(nn.Conv1d(2, 2, 2), nn.AdaptiveAvgPool1d(1), nn.Linear(2, 3))
    like = {"0": small.shapes(kernel=(2, 2, 2), bias=(2,)), "2": small.like(2, 3)}
    assert moved(model, like)["2"]["kernel"].T.tolist() == model[2].weight.tolist()


@pytest.mark.slow
def test_a_norm_that_adds_one_to_its_weight_is_asked_about():
    from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
    from transformers.models.llama.modeling_llama import LlamaRMSNorm
    from transformers.models.nemotron.modeling_nemotron import NemotronLayerNorm1P

    like = nnx.RMSNorm(3, rngs=nnx.Rngs(0))
    assert moved(LlamaRMSNorm(3), like).scale.shape == (3,)
    assert advised_layouts(GemmaRMSNorm(3), eqx.nn.RMSNorm(3, use_bias=False), GemmaRMSNorm=1)
    for model in GemmaRMSNorm(3), NemotronLayerNorm1P(3, bias=False):
        model.register_forward_hook(lambda *_: pytest.fail("a move called a hook"))
        (layouts,) = advised_layouts(model, like, **{type(model).__name__: type(model)})
        assert moved(model, like, layouts=layouts).scale[...].tolist() == model.weight.tolist()


@pytest.mark.parametrize("widths", [(4, 4, 4), (8, 2, 2)])
def test_rename_splits_an_equinox_layer_along_its_outputs(widths):
    model, x = nn.ModuleDict({"qkv": nn.Linear(4, 12)}), data(4)
    like = {
        k: eqx.nn.Linear(4, n, key=jax.random.key(0)) for k, n in zip("qkv", widths, strict=True)
    }
    params = moved(model, like, rename={"qkv": ("q", "k", "v")})
    assert_close(np.concatenate([params[k](x) for k in "qkv"]), model.qkv(torch.tensor(x)))


class Conv1D(nn.Module):
    """As in transformers: a Linear whose weight is (in, out)."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(inputs, outputs))
        self.bias = nn.Parameter(torch.zeros(outputs))


def test_an_unknown_module_is_refused_until_its_layout_is_stated():
    model = Conv1D(3, 3)
    optimizer = torch.optim.SGD(model.parameters())
    text = small.refusal(lambda: interop.to_optax(model, optimizer, like=small.like()))
    assert "weight belongs to a Conv1D, whose layout is not known" in text
    assert "bias" not in text
    params = moved(model, small.like(), layouts={Conv1D: (0, 1)})
    assert params["kernel"].tolist() == model.weight.tolist()


def test_rename_splits_a_tensor_unevenly():
    model = nn.ModuleDict({"qkv": nn.Linear(2, 6)})
    like = {"q": small.like(2, 4), "kv": small.like(2, 2)}
    params = moved(model, like, rename={"qkv": ("q", "kv")}, trial=True)
    assert params["q"]["kernel"].T.tolist() == model.qkv.weight[:4].tolist()
    assert params["kv"]["bias"].tolist() == model.qkv.bias[4:].tolist()


def test_batch_norm_statistics_move_as_buffers_or_are_refused():
    model, x = nn.Sequential(nn.BatchNorm1d(3)), data(8, 3)
    model(torch.tensor(3 * x + 1))
    model.eval()
    flax = nnx.Sequential(nnx.BatchNorm(3, use_running_average=True, rngs=nnx.Rngs(0)))
    like, stats = nnx.state(flax, nnx.Param, nnx.BatchStat)
    text = small.refusal(lambda: interop.to_optax(model, like=like))
    assert "0.running_mean, 0.running_var would not be moved" in text
    assert not interop.to_optax(model, like=like, buffers={}).buffers
    assert set(interop.to_optax(model).buffers) == {"0.running_mean", "0.running_var"}

    run = interop.to_optax(model, like=like, buffers=stats)
    nnx.update(flax, run.params, run.buffers)
    assert_close(flax(x), model(torch.tensor(x)))
    model[0].reset_running_stats()
    back = partial(interop.to_torch, run.params, None, model)
    assert "would not be moved" in small.refusal(back, model, None)
    back(buffers=run.buffers)
    assert_close(flax(x), model(torch.tensor(x)))


def test_every_problem_of_the_mapping_is_listed_at_once():
    model = nn.ModuleDict(
        {name: nn.Linear(2, 3, bias=False) for name in ("lost", "turned", "a", "b", "c_0")}
        | {"attention": nn.MultiheadAttention(4, 2, bias=False)}
    )
    kernel, heads = {"kernel": (2, 3)}, {"kernel": (4, 4, 1)}
    like = small.shapes(
        spare=kernel,
        turned={"kernel": (3, 2)},
        a=kernel,
        c={"0": kernel, "layers_0": kernel},
        attention=dict(query=heads, key=heads, value=heads, out={"kernel": (4, 4)}),
    )
    optimizer = torch.optim.LBFGS(model.parameters())
    text = small.refusal(
        lambda: interop.to_optax(
            model, optimizer, like=like, rename={"b": "a"}, layouts={"typo": (0, 1)}
        )
    )
    for problem in (
        "lost.weight matches no leaf (tried lost.kernel or lost.weight)",
        "the leaf spare.kernel matches nothing",
        "turned.weight (3, 2) becomes (2, 3) (transpose (1, 0)), but turned.kernel is (3, 2)",
        "the leaf a.kernel is ambiguous: a.weight and b.weight",
        "c_0.weight is ambiguous",
        "attention.in_proj_weight has 2 heads of 2",
        "layouts has 'typo'",
        "LBFGS has no Optax equivalent",
    ):
        assert problem in text
    assert "rename={'b': 'a', 'lost': 'spare'}" in text
    assert text.count("\n") == 9


def test_the_table_shows_each_leaf_and_the_recipe():
    model = nn.ModuleDict({"qk": nn.Linear(2, 6), "scale": nn.LayerNorm(2, bias=False)})
    groups = [{"params": [model.qk.weight]}, {"params": [model.qk.bias], "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, 0.5, betas=(0.8, 0.999))
    run = interop.to_optax(
        model,
        optimizer,
        scheduler=torch.optim.lr_scheduler.StepLR(optimizer, 4),
        steps_per_epoch=1,
        like={"q": small.like(2, 3), "k": small.like(2, 3)} | small.shapes(scale={"scale": (2,)}),
        rename={"qk": ("q", "k")},
    )
    assert str(run).splitlines() == [
        "PyTorch       shape   leaf         shape   layout                   optimizer",
        "qk.weight     (6, 2)  q.kernel     (2, 3)  transpose (1, 0), split  group0",
        "                      k.kernel     (2, 3)",
        "qk.bias       (6,)    q.bias       (3,)    as is, split             group0, no decay",
        "                      k.bias       (3,)",
        "scale.weight  (2,)    scale.scale  (2,)    as is                    frozen",
        "",
        "group0: adamw(step_lr(0.5, step_size=4), b1=0.8), step 0, schedule at 0, stepped "
        "after every optimizer step",
    ]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"layouts": {"weight": (0, 0)}}, ValueError, "axes must hold each"),
        ({"layouts": {"weight": "T"}}, TypeError, "axes must be a tuple"),
        ({"layouts": {"weight": (2, 1, 0)}}, ValueError, "does not fit"),
        ({"layouts": {3: (1, 0)}}, TypeError, "a name or a module class"),
        ({"layouts": [(1, 0)]}, TypeError, "layouts must be a mapping"),
        ({"rename": "a"}, TypeError, "rename must be a mapping"),
        ({"rename": lambda name: None}, TypeError, "rename must give a name"),
        ({"rename": {"a": "b"}, "like": None}, ValueError, "like is None"),
    ],
)
def test_bad_statements(options, error, message):
    model = nn.Linear(3, 3)
    with pytest.raises(error, match=message):
        interop.to_optax(
            model, torch.optim.SGD(model.parameters()), **{"like": small.like()} | options
        )


def test_a_level_that_the_port_lacks_gets_its_rename():
    model = nn.ModuleDict({"body": nn.ModuleDict({"fc": nn.Linear(3, 3)})})
    move = partial(interop.to_optax, model, like={"fc": small.like()})
    assert "pass rename={'body': ''}" in small.refusal(move)
    assert move(rename={"body": ""}).params["fc"]["kernel"].shape == (3, 3)
