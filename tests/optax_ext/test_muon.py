"""Muon on Flax's and Equinox's layouts, on a mesh, and in bfloat16."""

import ast
import math
import re
from functools import partial

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optax_ext
from benchmarks.accelerators._hlo import Module
from optax_ext import muon, muon_layouts
from tests.optax_ext.problem import assert_same_path, both_axis_types, gradient, run

EXACT = dict(ns_dtype="float32", weight_decay=0.1)


def shapes(**leaves):
    """A tree from names in which two underscores stand for a dot."""
    return nnx.traversals.unflatten_mapping(
        {tuple(name.split("__")): np.zeros(shape, "f") for name, shape in leaves.items()}
    )


def for_muon(*args, **options):
    return {k: x for k, x in muon_layouts(*args, **options).items() if x != "adamw"}


class Block(nn.Module):
    use_bias: bool

    @nn.compact
    def __call__(self, x, _=None):
        dense = partial(nn.Dense, 4, use_bias=self.use_bias)
        x = nn.SelfAttention(2, use_bias=self.use_bias, name="attention")(nn.LayerNorm()(x))
        x = nn.Conv(4, 4, use_bias=self.use_bias)(x)
        axes = dict(variable_axes={"params": 0}, split_rngs={"params": True})
        experts = nn.vmap(nn.Dense, in_axes=None, axis_size=4, **axes)
        return dense()(experts(4, use_bias=self.use_bias, name="experts")(x).sum(0)), None


class Tied(nn.Module):
    use_bias: bool

    @nn.compact
    def __call__(self, tokens):
        embed, axes = nn.Embed(9, 4), dict(variable_axes={"params": 0}, split_rngs={"params": True})
        x, _ = nn.scan(Block, length=4, **axes)(self.use_bias, name="layers")(embed(tokens), None)
        return embed.attend(x)


@pytest.mark.parametrize("use_bias", [True, False])
def test_scanned_linen_layers_whose_axes_all_have_one_size(use_bias):
    params = jax.eval_shape(Tied(use_bias).init, jax.random.key(0), np.zeros((1, 5), "i"))
    layouts = {f"attention.{name}": "bioo" for name in ("query", "key", "value")}
    layouts |= {"attention.out": "biio", "Conv_0": "biio", "Dense_0": "bio", "experts": "bbio"}
    assert for_muon(params) == {f"params.layers.{k}.kernel": x for k, x in layouts.items()}


def test_nnx_layers_are_told_by_their_biases():
    def model(rngs):
        return nnx.Dict(
            stem=nnx.Conv(3, 4, (2, 2), rngs=rngs),
            split=nnx.LinearGeneral(4, (2, 5), rngs=rngs),
            adapter=nnx.LoRA(4, 2, 4, rngs=rngs),
            pos_embed=nnx.Param(jnp.zeros((1, 7, 4))),
            lm_head=nnx.Linear(4, 9, rngs=rngs),
        )

    params = nnx.state(nnx.eval_shape(lambda: model(nnx.Rngs(0))), nnx.Param)
    wanted = {"stem.kernel": "iiio", "split.kernel": "ioo"}
    assert for_muon(params) == wanted | {"adapter.lora_a": "io", "adapter.lora_b": "io"}


def test_equinox_layers_are_told_by_their_classes():
    def model(key):
        return {
            "table": eqx.nn.Embedding(9, 4, key=key),
            "stem": eqx.nn.Conv2d(3, 4, 2, key=key),
            "mix": eqx.nn.Linear(4, 4, key=key),
            "many": jax.vmap(lambda k: eqx.nn.Linear(4, 5, key=k))(jax.random.split(key, 3)),
            "classifier": eqx.nn.Linear(4, 9, key=key),
        }

    params = jax.eval_shape(model, jax.random.key(0))
    assert for_muon(params) == {"stem.weight": "oiii", "mix.weight": "oi", "many.weight": "boi"}


HEAD = dict(head__kernel=(4, 9))
MLP = dict(Dense_0__kernel=(4, 4), Dense_1__kernel=(4, 9))
BLOCKS = dict(h__0__up__kernel=(4, 8), h__1__up__kernel=(4, 8))


@pytest.mark.parametrize(
    ("leaves", "message", "remedy"),
    [
        (dict(HEAD, w=(4, 8)), r"'w': \.\.\.,  # \(4, 8\)", {"w": "io"}),
        (dict(HEAD, up__weight=(4, 8)), "inputs from the outputs", {"up.*": "oi"}),
        (dict(HEAD, up__kernel=(2, 4, 8)), "(?s)stack=.*'up.kernel'", {"up.*": "b...io"}),
        (dict(HEAD, a__kernel=(4, 4, 8), a__bias=(4, 8)), "'a.kernel'", {"a.kernel": "ioo"}),
        (  # These may be stacked layers as well as split heads.
            dict(HEAD, query__kernel=(2, 4, 4), out__kernel=(2, 4, 4)),
            "'out.kernel'.*\n.*'query.kernel'",
            {"head.*": "adamw", "*": "bio"},
        ),
        (MLP, "'Dense_1.kernel': 'adamw'", {"Dense_1.kernel": "adamw"}),
        (dict(MLP, embedding=(9, 4)), "last layer", {"*.kernel": "io"}),
        (  # The model's own name does not make its layers an attention's.
            dict(embedding=(9, 4), AttentionLM__Dense_0__kernel=(4, 9), **BLOCKS),
            "'AttentionLM.Dense_0.kernel': 'adamw'",
            {"Attention*": "adamw"},
        ),
        (BLOCKS, "last layer", {"h.1.*": "adamw"}),
    ],
)
def test_what_cannot_be_told_is_refused_with_its_remedy(leaves, message, remedy):
    with pytest.raises(ValueError, match=message):
        muon().init(shapes(**leaves))
    assert for_muon(shapes(**leaves), remedy)


def kernels(**layers):
    return shapes(**{f"{name}__kernel": shape for name, shape in layers.items()})


def proposed(params, layouts=None):
    """What pasting the error's `layouts` would pass."""
    with pytest.raises(ValueError, match="layouts=") as caught:
        muon_layouts(params, layouts)
    return ast.literal_eval(str(caught.value).rpartition("layouts=")[2])


TABLE = shapes(embedding=(50, 16))
UP_DOWN = dict(Block_0__Dense_0=(16, 32), Block_0__Dense_1=(32, 16))


@pytest.mark.parametrize(
    ("params", "heads"),
    [
        (TABLE | kernels(**UP_DOWN, Dense_0=(16, 50)), ["Dense_0"]),
        (kernels(Conv_0=(3, 3, 3, 8), Dense_0=(32, 10), Dense_1=(128, 32)), ["Dense_0"]),
        (TABLE | kernels(up=(16, 16), value_head=(16, 1), out_proj=(16, 50)), ["out_proj"]),
        (TABLE | kernels(up=(16, 32), output=(32, 16), final=(16, 50)), ["final"]),
        (kernels(up=(8, 16), policy_head=(16, 4), actor=(16, 6), q=(16, 32)), ["actor", "q"]),
        (
            kernels(glu=(16, 64), down=(32, 16), router=(16, 4), qkv=(16, 48), last=(16, 5)),
            ["last"],
        ),
    ],
)
def test_the_error_proposes_the_heads_and_one_paste_is_enough(params, heads):
    layouts = proposed(params)
    assert layouts == {f"{name}.kernel": "adamw" for name in heads}
    hidden = {x for x in muon_layouts(params, "i...o") if not re.search("head|embed", x)}
    assert for_muon(params, layouts).keys() == hidden - layouts.keys()


def test_one_paste_is_enough_for_a_tied_model_of_one_block():
    params = TABLE | kernels(**UP_DOWN)
    layouts = proposed(params, {"embedding": "adamw"})
    assert muon_layouts(params, layouts) == layouts
    assert list(layouts.values()) == ["adamw", "io", "io"]


def test_no_head_is_proposed_where_the_shapes_show_none():
    assert proposed(kernels(a=(8, 4), b=(4, 8))) == {"a.kernel": ..., "b.kernel": ...}
    params = TABLE | kernels(a=(16, 50), b=(50, 16), c=(16, 50), value_head=(16, 1))
    assert proposed(params) == {"a.kernel": ..., "c.kernel": ...}


@pytest.mark.parametrize("name", ["fc", "output", "score", "to_logits"])
def test_a_common_name_is_a_head_s_where_the_shapes_agree(name):
    assert for_muon(kernels(up=(8, 16), **{name: (16, 5)})) == {"up.kernel": "io"}
    assert for_muon(kernels(head=(16, 5), **{name: (8, 16)})) == {f"{name}.kernel": "io"}


def test_a_patch_embedding_gets_adamw():
    params = kernels(patch_embed__proj=(2, 2, 3, 8), up=(8, 8), head=(8, 5))
    assert for_muon(params) == {"up.kernel": "io"}


@pytest.mark.parametrize("bias", [{}, dict(q_proj__bias=(4, 8))])
def test_projections_that_disagree_on_the_width_are_asked_about(bias):
    layers = dict(q_proj__kernel=(4, 16, 8), k_proj__kernel=(16, 2, 8), o_proj__kernel=(4, 8, 16))
    assert proposed(shapes(**layers, **bias, **HEAD))["q_proj.kernel"] is ...


def test_repeated_layers_are_asked_about_once():
    leaves = {f"layer_{k}__{name}": (2, 4, 8) for k in range(12) for name in ("w1", "w2")}
    assert proposed(shapes(**leaves, **HEAD)) == {"layer_*.w1": ..., "layer_*.w2": ...}


def test_an_override_inside_the_blocks_does_not_pass_for_the_head():
    with pytest.raises(ValueError, match=r"'final\.kernel': 'adamw'"):
        muon_layouts(shapes(**BLOCKS, final__kernel=(4, 9)), {"h.*": "adamw"})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(layouts={"haed.*": "adamw"}), r"'haed.\*', which matches none of head.kernel"),
        (dict(layouts={"head.*": "bio"}), "head.kernel has 2 axes, which the layout 'bio'"),
        (dict(layouts={"head.*": "muon"}), r"layouts\['head.\*'\] must be 'adamw', or a letter"),
        (dict(mesh="x"), "mesh must be a jax.sharding.Mesh"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        muon(**options).init(shapes(**HEAD))


def test_a_head_that_a_partition_hides_still_counts():
    params = shapes(**HEAD, up__kernel=(4, 8))
    state = optax.masked(muon(), {"head": False, "up": True}).init(params)
    assert state.inner_state.nu["up"]["kernel"].shape == ()


def test_every_layout_takes_the_steps_of_its_matrices(x64):
    """One tall matrix, as PyTorch holds it and in Flax's forms. It is layer 1 of the stack."""
    matrix = jnp.asarray(np.random.default_rng(0).normal(size=(12, 4)))
    forms = {
        "query": matrix.T.reshape(4, 3, 4),
        "conv": matrix.T.reshape(2, 2, 12),
        "layers": jnp.stack([matrix.T + 1, matrix.T], 1),
    }
    params = {k: {"kernel": x} for k, x in forms.items()} | {"torch": matrix, "head": matrix}
    options = dict(normuon_beta=0.9, equal_rows=True, stack={"layers": 1})
    end, _ = run(muon(layouts={"torch": "oi", "query.*": "ioo"}, **EXACT, **options), params)
    for name in forms:
        found = end[name]["kernel"][:, 1] if name == "layers" else end[name]["kernel"]
        assert_same_path(found.reshape(4, 12).T, end["torch"], matrix)
    adamw = optax_ext.torch_optim.adamw(3e-4, b2=0.95, eps=1e-10, weight_decay=0.1)
    assert_same_path(end["head"], run(adamw, matrix)[0], matrix)


def traffic(compiled):
    """The number of collectives, and the entries that they give to each device."""
    kinds = "all-", "collective-", "reduce-scatter"
    found = [x.shape for x in Module(compiled.as_text()).instructions() if x.op.startswith(kinds)]
    arrays = re.findall(r"\[([\d,]+)\]", " ".join(found))
    return len(found), sum(math.prod(map(int, dims.split(","))) for dims in arrays)


def assert_whole_matrices(mesh, leaves, layouts, most=4, **options):
    """Each of `leaves` is a count, a shape and a spec."""
    rng, is_explicit = np.random.default_rng(0), bool(mesh.explicit_axes)
    whole = [rng.normal(size=shape) for count, shape, _ in leaves for _ in range(count)]
    shardings = [NamedSharding(mesh, spec) for count, _, spec in leaves for _ in range(count)]
    params, make = jax.device_put(whole, shardings), partial(muon, layouts=layouts, **options)
    # With no decay, nothing but the batching ties an update to its sharding.
    tx = make(ns_dtype="float32", mesh=None if is_explicit else mesh)
    with jax.set_mesh(mesh):
        state = jax.jit(tx.init)(params)
        compiled = jax.jit(tx.update).lower(params, state, params).compile()
        for _ in range(3):
            updates, state = compiled(gradient(params), state, params)
            params = optax.apply_updates(params, updates)
    count, received = traffic(compiled)
    share = received / sum(x.addressable_shards[0].data.size for x in params)
    print(f"{count} collectives, {share:.2f} shares")
    assert count <= most * len(leaves)
    assert share <= 2.4
    assert_same_path(params, run(make(ns_dtype="float32"), whole)[0], whole)


@both_axis_types
def test_each_device_gets_whole_matrices_even_of_a_count_that_is_not_divided(kind, x64):
    leaves = [(7, (16, 16), P("x")), (4, (16, 32), P(None, "x"))]
    assert_whole_matrices(jax.make_mesh((4,), ("x",), (kind,)), leaves, "io")


@pytest.mark.slow
@both_axis_types
def test_normuon_on_stacked_layers_over_two_axes(kind, x64):
    mesh = jax.make_mesh((2, 2), ("x", "y"), (kind,) * 2)
    assert_whole_matrices(mesh, [(2, (6, 32, 32), P(None, "x", "y"))], "bio", normuon_beta=0.9)


@pytest.mark.slow
def test_experts_on_an_explicit_axis_stay_where_they_are(x64):
    mesh = jax.make_mesh((4,), ("x",), (AxisType.Explicit,))
    assert_whole_matrices(mesh, [(3, (4, 8, 8), P("x"))], "bio", most=0)


def direction(grads, **options):
    tx = muon(1.0, layouts="b...oi", adjust_lr_fn=None, momentum=0.0, **options)
    return -jax.jit(tx.update)(grads, tx.init(grads), grads)[0]


@pytest.mark.real_compiler
def test_the_coefficients_are_not_rounded_to_bfloat16():
    """With a = 3.4375, which is 3.4445 in bfloat16, the result would be 0.2% smaller."""
    x = np.random.default_rng(0).normal(size=(64, 64)).astype("f")
    found = direction(x, ns_coefficients=(3.4445, 0, 0), ns_steps=1)
    assert np.linalg.norm(found) == pytest.approx(3.4445, rel=2e-4)
    np.testing.assert_array_equal(found, found.astype(jnp.bfloat16))


def test_steps_on_the_gram_matrix_are_accurate_in_float32():
    """A square matrix takes the plain steps, so zero rows give those for a long one."""
    rng, ranks = np.random.default_rng(0), np.arange(1, 17)
    left, right = (np.linalg.qr(rng.normal(size=(n, 16)))[0] for n in (16, 64))
    spectra = np.array([ranks**0, ranks**-1.5, 0.4**ranks, ranks < 2, ranks < 4])
    long = left * spectra[:, None] @ right.T
    options = dict(ns_coefficients="polar_express", safety_factor=1.01, ns_dtype="float32")
    with jax.enable_x64(True):
        wanted = np.asarray(direction(np.pad(long, [(0, 0), (0, 48), (0, 0)]), **options))[:, :16]
    errors = np.linalg.norm(direction(long.astype("f"), **options) - wanted, axis=(1, 2))
    assert (errors < 1e-3 * np.linalg.norm(wanted, axis=(1, 2))).all()
