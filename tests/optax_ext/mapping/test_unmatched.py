"""Where names do not match and there is no converter."""

import ast
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from torch import nn

from optax_ext import interop
from parity_tests import compare_models
from tests.optax_ext.interop import small


def proposed(call):
    """The error, and the arguments that it offers, as they would be pasted."""
    with pytest.raises(ValueError, match="Check it, and pass") as caught:
        call()
    offer = str(caught.value).rpartition("Check it")[2]
    found = re.findall(r"(rename|ignore)=(\{.*\}|\[.*\])", offer)
    return str(caught.value), {name: ast.literal_eval(value) for name, value in found}


def blocks(depth, **parts):
    return nn.ModuleList(
        nn.ModuleDict({k: make() for k, make in parts.items()}) for _ in range(depth)
    )


def test_a_model_of_another_width_gets_a_short_error():
    model = nn.ModuleDict({"h": blocks(12, **dict.fromkeys("abc", lambda: nn.Linear(3, 3)))})
    like = {"h": [dict.fromkeys("abc", small.like(4, 4))] * 12}
    with pytest.raises(ValueError, match=r"h\.\*\.a\.weight \(3, 3\) becomes") as caught:
        interop.to_optax(model, like=like)
    assert str(caught.value).count("\n") == 4
    assert "other shapes: h.*.b.bias, h.*.c.weight, h.*.c.bias" in str(caught.value)


def test_repeated_layers_are_folded_and_similar_names_are_paired():
    square = dict.fromkeys(["k_proj", "v_proj", "q_proj", "out_proj"], lambda: nn.Linear(3, 3))
    model = nn.ModuleDict({"h": blocks(12, **square, fc=lambda: nn.Linear(3, 5))})
    layer = dict.fromkeys(["query", "key", "value", "output"], small.like())
    like = {"params": {f"Block_{i}": {"attn": layer, "up": small.like(3, 5)} for i in range(12)}}
    text, options = proposed(lambda: interop.to_optax(model, like=like))
    assert "h.*.k_proj.weight matches no leaf" in text
    assert text.count("\n") == 9
    assert options == {
        "rename": {"h.*": "Block_*", "k_proj": "attn.key", "v_proj": "attn.value"}
        | {"q_proj": "attn.query", "out_proj": "attn.output", "fc": "up"}
    }
    moved = interop.to_optax(model, like=like, **options).params["params"]["Block_11"]
    assert moved["attn"]["value"]["bias"].tolist() == model.h[11].v_proj.bias.tolist()


def test_a_proposal_keeps_the_entries_that_were_given_and_the_names_that_matched():
    model = nn.ModuleDict(
        {k: nn.ModuleDict({"fc": nn.Linear(3, n)}) for k, n in zip("abc", (2, 4, 5), strict=True)}
    )
    like = {"x": {"fc": small.like(3, 2)}, "b": {"fc": small.like(3, 4)}}
    like["c"] = small.shapes(dense={"w": (5, 3), "b": (5,)})
    _, options = proposed(lambda: interop.to_optax(model, like=like, rename={"a": "x"}))
    params = interop.to_optax(model, like=like, **options).params
    assert params["c"]["dense"]["w"].tolist() == model.c.fc.weight.tolist()
    assert params["x"]["fc"]["kernel"].T.tolist() == model.a.fc.weight.tolist()


def test_the_checker_pairs_meaningless_names_by_their_first_use():
    model = nn.ModuleDict({name: nn.Linear(3, 3) for name in "uvw"})

    @jax.jit
    def jax_loss(params, x):
        params = jax.tree.map(lambda leaf: leaf.astype(x.dtype) * 1, params)
        for name in "cab":
            x = jnp.tanh(x @ params[name]["kernel"] + params[name]["bias"])
        return x.sum()

    def check(**options):
        losses = dict(
            torch_loss=lambda m, x: m.u(m.v(m.w(x).tanh()).tanh()).tanh().sum(), jax_loss=jax_loss
        )
        return compare_models(
            model, dict.fromkeys("abc", small.like()), [np.eye(3)], **losses, **options
        )

    assert proposed(check)[1] == {"rename": {"w": "c", "v": "a", "u": "b"}}


def test_a_star_stands_for_the_number_of_a_layer():
    model = nn.ModuleDict({k: blocks(2, fc=lambda: nn.Linear(3, 3, bias=False)) for k in "ab"})
    like = {"a": [small.shapes(up={"kernel": (3, 3)})] * 2}
    run = interop.to_optax(model, like=like, rename={"a.*.fc": "a.*.up"}, ignore="b.*.fc")
    assert run.params["a"][1]["up"]["kernel"].T.tolist() == model.a[1].fc.weight.tolist()


@pytest.mark.slow
def test_a_leaf_that_only_jax_has_can_be_ignored():
    model, like = nn.Linear(3, 3, bias=False), small.like() | {"gain": jnp.full(2, 7.0)}
    optimizer, ignore = torch.optim.AdamW(model.parameters()), ["bias", "gain"]
    run = interop.to_optax(model, optimizer, like=like, ignore=ignore, trial=False)
    params, state = small.go_on(run, range(2))
    assert (params["bias"].tolist(), params["gain"].tolist()) == ([0, 0, 0], [7, 7])
    interop.to_torch(params, state, model, optimizer, tx=run.tx, ignore=ignore)
    assert params["kernel"].T.tolist() == model.weight.tolist()
    like |= small.shapes(gain=(2,))
    assert "gain keeps its own values, but it is abstract" in small.refusal(
        lambda: interop.to_optax(model, like=like, ignore=ignore)
    )
    assert "ignore has 'kernel'" in small.refusal(
        lambda: interop.to_optax(model, like=like, ignore="kernel")
    )


@pytest.mark.parametrize(
    ("shape", "leaf", "arranged"),
    [
        ((2, 3), (2, 3), lambda x: x),
        ((2, 3, 4), (4, 2, 3), lambda x: x.permute(2, 0, 1)),
        ((1, 5, 3), (5, 3), lambda x: x[0]),
        ((5, 3), (3, 1, 5), lambda x: x.T[:, None]),
        ((3, 3), (3, 3), None),
        ((2, 6), (4, 3), None),
    ],
)
def test_a_tensor_is_taken_if_only_one_order_of_its_axes_fits(shape, leaf, arranged):
    model, like = nn.ParameterDict({"table": torch.randn(shape)}), {"m": small.shapes(table=leaf)}
    move = lambda: interop.to_optax(nn.ModuleDict({"m": model}), like=like)  # noqa: E731
    if arranged:
        assert move().params["m"]["table"].tolist() == arranged(model.table).tolist()
    else:
        assert "whose layout is not known" in small.refusal(move)


@pytest.mark.slow
def test_the_conv1d_of_transformers_is_known():
    import equinox as eqx
    from transformers.pytorch_utils import Conv1D

    model, x = Conv1D(3, 3), np.arange(3.0, dtype="f")
    for like in nnx.Linear(3, 3, rngs=nnx.Rngs(0)), eqx.nn.Linear(3, 3, key=jax.random.key(0)):
        found = interop.to_optax(model, like=like).params(x)
        np.testing.assert_allclose(found, model(torch.tensor(x)).detach(), atol=1e-6)
    model, like = (
        nn.Sequential(Conv1D(6, 3), model),
        [small.like(6, 3) | small.shapes(bias=(6,)), small.like()],
    )
    assert (
        interop.to_optax(model, like=like).params[1]["kernel"].T.tolist()
        == model[1].weight.tolist()
    )


def whisper_port(names, width=8, depth=2):
    """Whisper in NNX, with each part under the name that `names` gives for its role."""
    rngs = nnx.Rngs(0)

    def module(**parts):
        return nnx.Dict({names(role): part for role, part in parts.items()})

    def norm():
        return nnx.LayerNorm(width, epsilon=1e-5, use_fast_variance=False, rngs=rngs)

    def attention():
        return nnx.MultiHeadAttention(2, width, decode=False, keep_rngs=False, rngs=rngs)

    def stack(cross):
        def block():
            parts = dict(attn_ln=norm(), attn=attention(), mlp_ln=norm())
            parts |= dict(cross_attn_ln=norm(), cross_attn=attention()) if cross else {}
            up, down = nnx.Linear(width, 12, rngs=rngs), nnx.Linear(12, width, rngs=rngs)
            return module(**parts, mlp=module(up=up, down=down))

        return nnx.List([block() for _ in range(depth)])

    def get(owner, *roles):
        return get(owner[names(roles[0])], *roles[1:]) if roles else owner

    def run(side, x, audio=None):
        mask = None if audio is None else nnx.make_causal_mask(x[..., 0])
        for block in get(side, "blocks"):
            x = x + get(block, "attn")(get(block, "attn_ln")(x), mask=mask)
            if audio is not None:
                x = x + get(block, "cross_attn")(get(block, "cross_attn_ln")(x), audio)
            hidden = get(block, "mlp", "up")(get(block, "mlp_ln")(x))
            x = x + get(block, "mlp", "down")(nnx.gelu(hidden, approximate=False))
        return get(side, "ln_post")(x)

    def loss(net, batch):
        encoder, decoder, x = get(net, "audio"), get(net, "text"), batch["audio"].mT
        for role in ("conv1", "conv2"):
            x = nnx.gelu(get(encoder, role)(x), approximate=False)
        audio = run(encoder, x + get(encoder, "positions")[...])
        x = get(decoder, "tokens")(batch["tokens"]) + get(decoder, "positions")[...]
        return jnp.square(get(decoder, "tokens").attend(run(decoder, x, audio))).mean()

    conv1 = nnx.Conv(4, width, 3, padding=1, rngs=rngs)
    conv2 = nnx.Conv(width, width, 3, 2, padding=1, rngs=rngs)
    audio = dict(conv1=conv1, conv2=conv2, positions=nnx.Param(jnp.zeros((5, width))))
    text = dict(tokens=nnx.Embed(20, width, rngs=rngs), positions=nnx.Param(jnp.zeros((6, width))))
    audio, text = (module(**x, blocks=stack(x is text), ln_post=norm()) for x in (audio, text))
    return module(audio=audio, text=text), loss


@pytest.mark.slow
@pytest.mark.parametrize(
    "names", [str, lambda role: "z" + role[::-1]], ids=["usual", "meaningless"]
)
def test_the_proposal_for_whisper_works_as_pasted(names):
    import transformers

    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 12}
    config = transformers.WhisperConfig(
        **{f"{side}_{k}": n for side in ("encoder", "decoder") for k, n in sizes.items()},
        **{f"{k}_token_id": 1 for k in ("pad", "bos", "eos", "decoder_start")},
        vocab_size=20, num_mel_bins=4, d_model=8, max_source_positions=5, max_target_positions=6,
    )  # fmt: skip
    model, (port, loss) = transformers.WhisperForConditionalGeneration(config), whisper_port(names)
    rng = np.random.default_rng(0)
    batch = dict(audio=rng.normal(size=(2, 4, 10)), tokens=rng.integers(2, 20, (2, 6)))

    def torch_loss(model, batch):
        return model(batch["audio"], decoder_input_ids=batch["tokens"]).logits.square().mean()

    def check(**options):
        return compare_models(model, port, [batch], torch_loss=torch_loss, jax_loss=loss, **options)

    text, options = proposed(check)
    assert text.count("\n") == 9
    assert [key.split(".")[-2:] for key in options["ignore"]] == [["key", "bias"]] * 3
    report = check(**options)
    assert report.ok, report


def linears(**outputs):
    return nn.ModuleDict({name: nn.Linear(4, n) for name, n in outputs.items()})


def denses(**outputs):
    return {name: small.like(4, n) for name, n in outputs.items()}


@pytest.mark.parametrize(
    ("fused", "parts"),
    [
        ("qkv", dict(query=4, key=4, value=4)),
        ("qkv_proj", dict(wq=4, wk=2, wv=2)),
        ("c_attn", dict(q_proj=4, k_proj=4, v_proj=4)),
        ("to_kv", dict(to_k=4, to_v=4)),
        ("gate_up_proj", dict(gate=4, up=4)),
    ],
)
@pytest.mark.parametrize("depth", [1, 3])
def test_a_fused_layer_is_split_in_the_order_of_its_name(fused, parts, depth):
    model = nn.ModuleDict(
        {"h": blocks(depth, attn=lambda: linears(**{fused: sum(parts.values())}, proj=4))}
    )
    like = {"blocks": [{"mixer": denses(**parts, out=4)}] * depth}
    _, options = proposed(lambda: interop.to_optax(model, like=like))
    moved = interop.to_optax(model, like=like, **options).params["blocks"][-1]["mixer"]
    for leaf, tensor in zip(("kernel", "bias"), model.h[-1].attn[fused].parameters(), strict=True):
        assert np.concatenate([moved[x][leaf].T for x in parts]).tolist() == tensor.tolist()
    assert moved["out"]["bias"].tolist() == model.h[-1].attn.proj.bias.tolist()


def test_the_checker_confirms_the_split_that_it_proposes():
    """Only the order of use tells which fused layer is which."""
    model = nn.ModuleDict({name: nn.MultiheadAttention(4, 1) for name in "mn"})

    def jax_loss(params, x):
        for p in params["a"], params["b"]:
            q, k, v = (x @ p[name]["kernel"] + p[name]["bias"] for name in "qkv")
            x = nnx.softmax(q @ k.T / 2) @ v @ p["o"]["kernel"] + p["o"]["bias"]
        return jnp.sin(x).mean()

    def torch_loss(model, x):
        x = model.n(x, x, x)[0]
        return model.m(x, x, x)[0].sin().mean()

    like, batches = dict.fromkeys("ab", denses(q=4, k=4, v=4, o=4)), [np.eye(4)]
    check = partial(compare_models, model, like, batches, torch_loss=torch_loss, jax_loss=jax_loss)
    assert check(**proposed(check)[1]).ok


@pytest.mark.slow
def test_the_proposal_for_gpt2_works_as_pasted():
    import transformers

    sizes = dict(n_embd=8, n_head=2, n_layer=2, vocab_size=11, bos_token_id=0, eos_token_id=0)
    model, rngs = transformers.GPT2Model(transformers.GPT2Config(**sizes)).h, nnx.Rngs(0)
    block = {name: nnx.LayerNorm(8, rngs=rngs) for name in ("ln1", "ln2")}
    block |= dict(up=nnx.Linear(8, 32, rngs=rngs), down=nnx.Linear(32, 8, rngs=rngs))
    block["attn"] = nnx.MultiHeadAttention(2, 8, decode=False, keep_rngs=False, rngs=rngs)
    like = [nnx.state(nnx.Dict(block))] * 2
    _, options = proposed(lambda: interop.to_optax(model, like=like))
    moved = interop.to_optax(model, like=like, **options).params[1]
    key = moved["attn"]["key"]["kernel"][...].reshape(8, 8)
    assert key.tolist() == model[1].attn.c_attn.weight[:, 8:16].tolist()
    assert moved["up"]["kernel"][...].tolist() == model[1].mlp.c_fc.weight.tolist()


QKV = denses(query=4, key=4, value=4)


@pytest.mark.parametrize(
    ("model", "like"),
    [
        (linears(qkv=12, proj=4), denses(Dense_0=4, Dense_1=4, Dense_2=4, Dense_3=4)),
        (linears(fused=12, proj=4), QKV | denses(out=4)),
        (linears(query_key_value=12, proj=4), QKV | denses(out=4)),
        (nn.ModuleDict({name: linears(qkv=12) for name in "ab"}), dict(x=QKV, y=QKV)),
    ],
    ids=["nameless parts", "nameless layer", "interleaved heads", "two alike"],
)
def test_no_split_is_proposed_that_the_names_leave_open(model, like):
    text = small.refusal(lambda: interop.to_optax(model, like=like))
    assert "Split a fused layer" in text
    assert "Check it" not in text
