"""A port's own converter in place of names."""

import ast
import math
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from torch import nn, optim

import optax_ext
import torch_ref
from optax_ext import interop
from optax_ext._core import by_path
from optax_ext._mapping import filled_arrays, trace_converter, trees_of
from optax_ext.interop import run_converter
from optax_ext.interop._describe import describe
from tests.optax_ext.interop import small
from tests.optax_ext.interop.network import error, snapshot, weights

pytestmark = pytest.mark.usefixtures("x64")


def make(seed=0, dtype=torch.float64):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return nn.ParameterDict({name: torch.randn(8, 4, dtype=dtype) for name in "abc"})


def converter(function):
    """From a function of the three arrays. A leaf's name says nothing of its tensor."""
    return lambda m: dict(
        zip("zyx", function(*(m[k].detach().numpy() for k in "abc")), strict=False)
    )


SHUFFLE = np.random.default_rng(0).permutation(8)
# These are matched as names would match them.
PLAIN = {
    "transposed": lambda a, b, c: (a.T, b, c.ravel()),
    "heads": lambda a, b, c: (a.reshape(2, 4, 4).transpose(0, 2, 1), b.T.reshape(4, 2, 4), c),
    "rotary": lambda a, b, c: (a.reshape(2, 2, 2, 4).swapaxes(1, 2).reshape(8, 4).T, b[::-1], c),
    "split": lambda a, b, c: ([a[:2].T, a[2:].T], [b[:4], b[4:]], c),
    "by_head": lambda a, b, c: ([a.reshape(2, 2, 2, 4)[:, i] for i in (1, 0)], b, c),
    "stacked": lambda a, b, c: (np.stack([c.T, a.T], 1), b),
}
OTHERS = {
    "fused": lambda a, b, c: (np.concatenate([a, b]).T, c),
    "offset": lambda a, b, c: (1 + a, -math.sqrt(3) * b.T, c),
    "copied": lambda a, b, c: ([a, a.T], np.repeat(b, 2, 0), c),
    "padded": lambda a, b, c: (np.pad(a, ((0, 3), (0, 0)), constant_values=7), b, c),
    "shuffled": lambda a, b, c: (a[SHUFFLE], np.stack([b, c])),
}
FUNCTIONS = PLAIN | OTHERS


def assert_converted(tree, function, model):
    wanted = converter(function)(model)
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=1e-12), tree, wanted)


def train_both(run, function, model, optimizer, steps):
    """Train on one loss of the converted weights, each side with its own gradients."""

    def loss(tree):
        return sum(((x + i) ** 3).sum() for i, x in enumerate(jax.tree.leaves(tree)))

    def torch_gradients():  # By the chain rule, with the converter's Jacobian from differences.
        flat = np.stack([model[k].detach().numpy() for k in "abc"])
        leaves = jax.tree.leaves(converter(function)(model))
        start, slopes = function(*0 * flat), [3 * (x + i) ** 2 for i, x in enumerate(leaves)]
        columns = []
        for unit in np.eye(flat.size).reshape(-1, *flat.shape):
            moved = jax.tree.map(np.subtract, function(*unit), start)
            moved = jax.tree.leaves(dict(zip("zyx", moved, strict=False)))
            columns.append(sum((x * y).sum() for x, y in zip(moved, slopes, strict=True)))
        for name, gradient in zip("abc", np.reshape(columns, flat.shape), strict=True):
            model[name].grad = torch.tensor(gradient)

    @jax.jit
    def step(params, state):
        updates, state = run.tx.update(
            jax.grad(loss)(params), state, params, grad_fn=jax.grad(loss)
        )
        return optax.apply_updates(params, updates), state

    params, state = run.params, run.opt_state
    for _ in range(steps):
        params, state = step(params, state)
        torch_gradients()
        optimizer.step(*[torch_gradients] * hasattr(optimizer, "base_optimizer"))
    return params, state


@pytest.mark.parametrize("name", FUNCTIONS)
def test_weights_go_where_the_converter_puts_them_and_come_back(name):
    model, other, convert = make(), make(1), converter(FUNCTIONS[name])
    before = snapshot(model, None)
    run = interop.to_optax(model, like=convert)
    assert snapshot(model, None) == before
    assert_converted(run.params, FUNCTIONS[name], model)
    assert ("converted." in str(run)) == (name in OTHERS)
    interop.to_torch(run.params, None, other, like=convert)
    assert_converted(run.params, FUNCTIONS[name], other)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_only_a_shuffle_needs_an_index(name):
    pieces = run_converter(converter(FUNCTIONS[name]), make())[1].pieces
    views = [
        isinstance(e, tuple) for own in pieces.values() for x in own for e in (x.source, x.target)
    ]
    assert all(views) == (name != "shuffled")


def sam(params):
    return torch_ref.SAM(params, optim.AdamW, lr=0.01)


@pytest.mark.parametrize(
    ("name", "make_optimizer"),
    [
        ("copied", optim.AdamW),
        *(
            pytest.param(*x, marks=pytest.mark.slow)
            for x in [
                *((name, optim.AdamW) for name in ("rotary", "by_head", "offset", "padded")),
                *((name, optim.Adafactor) for name in ("stacked", "fused")),
                ("offset", sam),
            ]
        ),
    ],
)
def test_a_run_goes_on_and_comes_back(name, make_optimizer):
    function, model, other = FUNCTIONS[name], make(), make(1)
    optimizer, back = make_optimizer(model.parameters()), make_optimizer(other.parameters())
    small.train(model, getattr(optimizer, "base_optimizer", optimizer), None, range(3))
    options = dict(like=converter(function), trial=name in ("rotary", "fused"))
    start, run = weights(model), interop.to_optax(model, optimizer, **options)
    params, state = train_both(run, function, model, optimizer, 3)
    interop.to_torch(params, state, other, back, tx=run.tx, **options)
    assert_converted(params, function, other)
    for each in ((model, optimizer), (other, back)):
        small.train(each[0], getattr(each[1], "base_optimizer", each[1]), None, range(2))
    assert error(weights(other), weights(model), start) < 1e-9


def test_the_state_lies_as_the_weights_do():
    model = make()
    optimizer = optim.Adam(model.parameters())
    small.train(model, optimizer, None, range(2))
    run = interop.to_optax(model, optimizer, like=converter(PLAIN["stacked"]), trial=False)
    moments = {name: optimizer.state[x]["exp_avg"] for name, x in model.items()}
    assert_converted(run.opt_state.mu, PLAIN["stacked"], moments)


@pytest.mark.slow
def test_a_converted_run_is_saved_and_packed(tmp_path):
    model, function = make(), OTHERS["shuffled"]
    optimizer = optim.Adam(model.parameters())
    interop.to_optax(model, optimizer, like=converter(function), trial=False).save(tmp_path)
    params, _ = train_both(optax_ext.load_run(tmp_path).packed(), function, model, optimizer, 2)
    assert_converted(params, function, model)


def test_a_cast_to_bfloat16_is_lifted():
    def function(a, b, c):
        return 1 + a, math.sqrt(48) * b, c.T

    def convert(m):
        return jax.tree.map(lambda x: x.astype(jnp.bfloat16), converter(function)(m))

    assert_converted(interop.to_optax(make(), like=convert).params, function, make())


@pytest.mark.slow
def test_there_may_be_more_weights_than_float32_can_count():
    model = nn.Sequential(nn.Linear(4100, 4100, bias=False), nn.Linear(3, 3, bias=False))

    def convert(m):
        return [x.weight.detach().numpy().astype(jnp.bfloat16).T for x in m]

    for leaf, layer in zip(interop.to_optax(model, like=convert).params, model, strict=True):
        assert np.array_equal(leaf, layer.weight.detach().T)


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b, c: (a + b, b, c),
        lambda a, b, c: (a * b, b, c),
        lambda a, b, c: (abs(a), b, c),
        lambda a, b, c: (a / (1e-9 + np.linalg.norm(a)), b, c),
        lambda a, b, c: (np.sort(a), b, c),
        lambda a, b, c: (a.astype(np.int8), b, c),
        lambda a, b, c: (a - a.mean(), b, c),
    ],
)
def test_a_converter_that_computes_is_refused_with_the_leaf(function):
    text = small.refusal(lambda: interop.to_optax(make(), like=converter(function)))
    assert text.count("\n") == 1
    assert "the converter computes z by" in text


def test_what_is_left_over_on_either_side_must_be_ignored():
    rng = np.random.default_rng(0)
    convert = converter(lambda a, b, c: (a, np.array([5, -np.inf]), rng.normal(size=2)))
    text = small.refusal(lambda: interop.to_optax(make(), like=convert))
    assert "does not fill x, y" in text
    assert "puts b, c in none of" in text
    model = make()
    options = dict(like=convert, ignore=["b", "c", "x", "y"], trial=False)
    params, _ = small.go_on(
        interop.to_optax(model, optim.AdamW(model.parameters()), **options), [0]
    )
    assert params["y"].tolist() == [5, -np.inf]
    assert not np.array_equal(params["z"], model["a"].detach())


def test_copies_that_have_parted_are_not_written_back():
    model, convert = make(), converter(OTHERS["copied"])
    params = convert(model)
    params["z"][1] = params["z"][1] + 1
    text = small.refusal(lambda: interop.to_torch(params, None, model, like=convert), model, None)
    assert "z.1 began as a copy" in text


@pytest.mark.parametrize(
    ("function", "optimizer", "dtype", "problem"),
    [
        (lambda a, b, c: (a[:6], b, c), optim.Adam, torch.float64, "keeps only part of a"),
        (OTHERS["offset"], optim.Adam, torch.float16, "scales or offsets a"),
        (OTHERS["fused"], torch_ref.SophiaG, torch.float64, "SophiaG needs"),
    ],
)
def test_what_cannot_be_trained_alike_moves_only_as_weights(function, optimizer, dtype, problem):
    model, like = make(dtype=dtype), converter(function)
    assert problem in small.refusal(
        lambda: interop.to_optax(model, optimizer(model.parameters()), like=like)
    )
    assert by_path(interop.to_optax(model, like=like).params)


def test_a_converter_may_refill_one_nnx_module_and_its_statistics():
    model = nn.BatchNorm1d(3)
    model(torch.arange(12.0).reshape(4, 3))
    net = nnx.Dict(norm=nnx.BatchNorm(3, rngs=nnx.Rngs(0)), drop=nnx.Dropout(0.1, rngs=nnx.Rngs(0)))

    def convert(m):
        for leaf, x in dict(
            scale=m.weight, bias=m.bias, mean=m.running_mean, var=m.running_var
        ).items():
            getattr(net.norm, leaf)[...] = x.detach().numpy()
        return net

    run = interop.to_optax(model, like=convert)
    assert set(by_path(run.params)) == {"norm.scale", "norm.bias"}
    assert (
        run.buffers["norm"]["var"][...].tolist()
        == net.norm.var[...].tolist()
        == model.running_var.tolist()
    )


def test_a_leaf_from_a_constant_buffer_keeps_its_value():
    model = nn.Linear(2, 3, bias=False)
    model.table = nn.Buffer(torch.arange(3.0))

    def convert(m):
        layer = eqx.nn.Linear(2, 3, use_bias=False, key=jax.random.key(0))
        return eqx.tree_at(
            lambda x: x.weight, layer, m.weight.detach().numpy()
        ), m.table.cos().numpy()

    assert interop.to_optax(model, like=convert).params[1].tolist() == model.table.cos().tolist()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (dict(like=lambda m: None), TypeError, "must return a JAX model"),
        (dict(like=lambda m: m), TypeError, "got ParameterDict"),
        (dict(like=converter(PLAIN["heads"]), rename={"a": "b"}), ValueError, "give no rename"),
        (dict(like=converter(lambda a, b, c: (a[a > 0], b))), ValueError, "other leaves or shapes"),
    ],
)
def test_bad_converters(options, error, message):
    with pytest.raises(error, match=message):
        interop.to_optax(make(), **options)


def test_the_way_back_needs_the_converter_and_its_shapes():
    model, convert = make(), converter(OTHERS["fused"])
    params = jax.tree.map(np.transpose, convert(model))
    text = small.refusal(lambda: interop.to_torch(params, None, model, like=convert), model, None)
    assert "y is (4, 8), but the converter makes it (8, 4)" in text
    text = small.refusal(lambda: interop.to_torch(convert(model), None, model), model, None)
    assert "pass it as like=converter" in text
    with pytest.raises(TypeError, match="like must be the converter"):
        interop.to_torch(params, None, model, like=params)


def test_a_scalar_is_a_constant_in_an_equinox_module_and_unfilled_in_a_dict():
    class Scaled(eqx.Module):
        weights: dict
        scale: jax.Array

    convert, scale = converter(PLAIN["transposed"]), jnp.array(0.5)
    assert interop.to_optax(make(), like=lambda m: Scaled(convert(m), scale)).params.scale == 0.5
    text = small.refusal(lambda: interop.to_optax(make(), like=lambda m: convert(m) | {"s": scale}))
    assert "does not fill s" in text


def test_a_converter_may_take_a_dict_of_arrays():
    model = make(dtype=torch.float32)
    model["d"], model.table = model["a"], nn.Buffer(torch.arange(3.0))

    def arrays_of(model):
        return {name: x.numpy() for name, x in model.state_dict().items()}

    def convert(arrays):
        return [arrays["d"].T, 1 + arrays["b"], np.cos(arrays["table"])]

    specs, values = list(describe(model)), arrays_of(model)
    found, trace = trace_converter(convert, specs, partial(filled_arrays, specs, values), trees_of)
    jax.tree.map(np.testing.assert_array_equal, found, convert(values))
    assert trace == run_converter(lambda m: convert(arrays_of(m)), model)[1]


def into(make_layer, leaf, function):
    """A converter that fills one leaf of a new layer from the one weight of a model."""

    def convert(model):
        values = jnp.asarray(function(next(model.parameters()).detach().numpy()))
        if isinstance(layer := make_layer(), eqx.Module):
            return eqx.tree_at(lambda x: x.weight, layer, values)
        getattr(layer, leaf)[...] = values
        return layer

    return convert


def dense(inputs, outputs):
    return partial(
        into, lambda: nnx.LinearGeneral(inputs, outputs, use_bias=False, rngs=nnx.Rngs(0)), "kernel"
    )


def kernels(function):
    return lambda m: [{"kernel": x} for x in function(m.weight.detach().numpy())]


EQUINOX = partial(into, lambda: eqx.nn.Linear(4, 4, False, key=jax.random.key(0)), "weight")
CONV = partial(into, lambda: nnx.Conv(2, 3, (2, 2), use_bias=False, rngs=nnx.Rngs(0)), "kernel")
SQUARE, FUSED = partial(nn.Linear, 4, 4), partial(nn.Linear, 4, 8)
# A layer, how to make its converter, and a right and a wrong function for that.
LAYERS = {
    "square": (SQUARE, dense(4, 4), lambda w: w.T, lambda w: w),
    "rotary": (SQUARE, dense(4, 4), lambda w: w[[0, 2, 1, 3]].T, lambda w: w[[0, 2, 1, 3]]),
    "reshaped": (FUSED, dense(4, 8), lambda w: w.T, lambda w: w.reshape(4, 8)),
    "heads": (
        SQUARE,
        dense(4, (2, 2)),
        lambda w: w.T.reshape(4, 2, 2),
        lambda w: w.reshape(4, 2, 2),
    ),
    "slice": (FUSED, kernels, lambda w: (w[:4].T, w[4:].T), lambda w: (w[:4].T, w[4:])),
    "slice in place": (FUSED, dense(4, 8), lambda w: w.T, lambda w: np.hstack([w[:4].T, w[4:]])),
    "equinox": (SQUARE, EQUINOX, lambda w: w, lambda w: w.T),
    "conv": (partial(nn.Conv2d, 2, 3, 2), CONV, lambda w: w.transpose(2, 3, 1, 0), lambda w: w.T),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_converter_that_contradicts_a_known_layer_is_refused_unless_that_is_stated(name):
    layer, converter_of, right, wrong = LAYERS[name]
    model, like = layer(bias=False), converter_of(wrong)
    params = interop.to_optax(model, like=converter_of(right)).params
    text = small.refusal(lambda: interop.to_optax(model, like=like))
    assert "from weight with the axes in another order" in text
    assert text == small.refusal(lambda: interop.to_torch(params, None, model, like=like))
    layouts = ast.literal_eval(text.rpartition("layouts=")[2])
    moved = interop.to_optax(model, like=like, layouts=layouts).params
    jax.tree.map(np.testing.assert_array_equal, by_path(moved), by_path(like(model)))


def test_stating_the_usual_layout_does_not_excuse_a_converter():
    options = dict(like=kernels(lambda w: [w]), layouts={"weight": (1, 0)})
    text = small.refusal(lambda: interop.to_optax(SQUARE(bias=False), **options))
    assert text.endswith("layouts={'weight': (0, 1)}")


def test_a_leaf_whose_shape_shows_another_layout_is_followed():
    model = FUSED(bias=False)
    moved = interop.to_optax(model, like=kernels(lambda w: [w])).params
    assert moved[0]["kernel"].tolist() == model.weight.tolist()
