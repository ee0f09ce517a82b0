"""The twins of transformers' Adafactor and of the Trainer's optimizer, against the real ones."""

import itertools
import json
import re
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
import transformers
from flax import linen, nnx

from _optax_ext_common.config import DEFAULTS
from optax_ext import huggingface, per_layer
from optax_ext.huggingface._decay import trainer_decay_mask
from optax_ext.huggingface._optimizer import TWINS
from optax_ext.huggingface._schedules import CURVES
from parity_tests import Case
from parity_tests.pairs._common import defaults
from parity_tests.pairs.huggingface import PAIRS
from parity_tests.suite.mutation import mutate
from parity_tests.suite.older_versions import multi_steps
from parity_tests.suite.ours import assert_ok

ADAFACTOR, SCHEDULER, OPTIMIZER = PAIRS.values()
PARAMS = {"kernel": np.float32([[1.0, -2.0], [0.5, 3.0]]), "bias": np.float32([1.0, 2.0])}


@pytest.mark.parametrize(
    ("pair", "index", "function", "right", "wrong"),
    [
        (ADAFACTOR, 1, "optimization.Adafactor.step", "-group['weight_decay'] * lr", "-0.1 * 0.02"),
        (ADAFACTOR, 1, "optimization.Adafactor.step", "grad**2", "grad**2 + 1e-6"),
        (ADAFACTOR, 2, "optimization.Adafactor._get_lr", "1e-6", "1.001e-6"),
        (SCHEDULER, 6, "optimization._get_inverse_sqrt_schedule_lr_lambda", "shift", "0"),
        (OPTIMIZER, 0, "Trainer.get_decay_parameter_names", "[nn.LayerNorm]", "[]"),
        (OPTIMIZER, 0, "TrainingArguments.get_warmup_steps", "math.ceil", "math.floor"),
    ],
)
def test_an_error_planted_in_transformers_is_caught(
    pair, index, function, right, wrong, monkeypatch
):
    mutate(monkeypatch, f"transformers.{function}", right, wrong)
    report = pair.compare(pair.cases[index], steps=20, diagnose=False)
    assert not report.ok
    assert report.max_error > 1e-8


def test_the_cases_reach_every_schedule():
    assert {case.description for case in SCHEDULER.cases} == CURVES.keys()


def test_adafactors_options_and_defaults_are_the_sources():
    wanted = defaults(transformers.Adafactor)
    wanted["eps1"], wanted["eps2"] = wanted.pop("eps")
    wanted |= dict(learning_rate=wanted.pop("lr"), b1=wanted.pop("beta1"), relative_step=None)
    wanted |= dict(weight_decay_mask=None, mask=None, state_dtype=None, axis_name=None, pack=False)
    assert {"params": wanted["params"]} | defaults(huggingface.adafactor) == wanted


@pytest.mark.parametrize(
    "options",
    [
        dict(learning_rate=0.1, relative_step=True),
        dict(learning_rate=0.1, relative_step=False, warmup_init=True),
        dict(relative_step=False),
    ],
)
def test_adafactor_refuses_the_rates_that_the_source_cannot_run(options):
    weight = torch.ones(2, requires_grad=True)
    weight.sum().backward()
    with pytest.raises((TypeError, ValueError), match=r"relative_step|NoneType"):
        ADAFACTOR.make_torch({"w": weight}, **options).step()
    with pytest.raises(ValueError, match="learning_rate must be"):
        huggingface.adafactor(**options)


@pytest.mark.slow
def test_adafactor_is_close_in_bfloat16():
    assert_ok(ADAFACTOR.compare(ADAFACTOR.cases[1], steps=60, dtype="bfloat16", diagnose=False))


@pytest.mark.real_compiler
def test_adafactor_with_rows_that_have_had_no_gradient_and_transposed():
    g = jnp.asarray(np.random.default_rng(0).normal(size=(6, 4)) * 1e5, "float32")
    g, tx = g.at[3].set(0).at[:, 1].set(0), huggingface.adafactor()
    first = jax.jit(lambda g: tx.update(g, tx.init(g), g)[0])
    assert np.isfinite(first(g)).all()
    np.testing.assert_array_equal(first(g) == 0, g == 0)
    np.testing.assert_allclose(first(g.T).T, first(g), rtol=1e-5)


def test_adafactor_keeps_finite_state_for_a_leaf_with_no_entries():
    tx = huggingface.adafactor(b1=0.9, weight_decay=0.1)
    params = [np.ones(shape, "float32") for shape in [(2, 2), (0,), (0, 3), (3, 0), (2, 0, 3)]]
    found = jax.jit(lambda p: tx.update(p, tx.init(p), p))(params)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(found))


def travel(args, **options):
    tx, params = huggingface.get_optimizer(args, **options), PARAMS
    state = tx.init(params)
    for _ in range(4):
        updates, state = tx.update(params, state, params)
        params = optax.apply_updates(params, updates)
    return np.concatenate([np.ravel(params[key] - PARAMS[key]) for key in PARAMS])


def test_the_defaults_are_the_trainers():
    real = transformers.TrainingArguments(use_cpu=True)
    shared = DEFAULTS.keys() - {"adafactor", "warmup_ratio", "optim"}
    assert {key: getattr(real, key) for key in shared} == {key: DEFAULTS[key] for key in shared}
    assert TWINS[real.optim.value] == TWINS[DEFAULTS["optim"]]


BASE = dict(learning_rate=0.1, weight_decay=0.2, max_steps=10, warmup_steps=3, optim="adafactor")
BASE |= dict(lr_scheduler_type="cosine_with_min_lr", lr_scheduler_kwargs={"min_lr": 0.05})
SPELLINGS = {
    "the real object": lambda: transformers.TrainingArguments(**BASE, use_cpu=True),
    "its dict": lambda: transformers.TrainingArguments(**BASE, use_cpu=True).to_dict(),
    "a namespace": lambda: SimpleNamespace(**BASE),
    "text": lambda: {k: json.dumps(v).strip('"') for k, v in BASE.items()},
    "other letters": lambda: {key.title().replace("_", "-"): x for key, x in BASE.items()},
    "a ratio in steps": lambda: BASE | dict(warmup_steps=0.21),
    "steps that are not whole": lambda: BASE | dict(warmup_steps=3.9),
    "transformers 4": lambda: (
        BASE | dict(warmup_steps=0, warmup_ratio=0.21, optim="adamw_hf", adafactor=True)
    ),
    "steps over a ratio": lambda: BASE | dict(warmup_ratio=0.9),
    "accumulated": lambda: BASE | dict(gradient_accumulation_steps=4),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_the_same_steps(spelling):
    np.testing.assert_array_equal(travel(SPELLINGS[spelling]()), travel(BASE))


def test_a_length_in_epochs_is_asked_for_only_if_it_matters():
    in_epochs = BASE | dict(max_steps=-1, num_train_epochs=2)
    np.testing.assert_array_equal(travel(in_epochs, total_steps=10), travel(BASE))
    for args in ({}, in_epochs, dict(lr_scheduler_type="inverse_sqrt", warmup_steps=0.1)):
        with pytest.raises(ValueError, match=r"in epochs\. Give .* as total_steps"):
            huggingface.get_optimizer(args)
    huggingface.get_optimizer(dict(lr_scheduler_type="constant", warmup_ratio=0.03))
    stable = dict(num_stable_steps=5, num_decay_steps=5)
    huggingface.get_optimizer(
        dict(lr_scheduler_type="warmup_stable_decay", lr_scheduler_kwargs=stable)
    )


def test_a_mask_of_ones_own_and_no_clipping():
    args = dict(optim="sgd", lr_scheduler_type="constant", learning_rate=0.5, weight_decay=1)
    found = travel(args | dict(max_grad_norm=None), weight_decay_mask=dict(kernel=False, bias=True))
    np.testing.assert_allclose(found, np.r_[PARAMS["kernel"].ravel() * -15 / 16, -PARAMS["bias"]])


@pytest.mark.parametrize(
    ("optim", "optim_args"),
    [
        ("adamw_torch", "amsgrad=True"),
        ("sgd", "momentum=0.5,dampening=0.2,weight_decay=3"),
        ("adagrad", "lr_decay=0.1,eps=1e-3"),
        ("rmsprop", "momentum=0.5,alpha=0.9,eps=1e-3,centered=yes"),
    ],
)
def test_optim_args_reach_what_they_reach_in_the_trainer(optim, optim_args):
    case = Case("", dict(args=BASE | dict(optim=optim, optim_args=optim_args)))
    assert_ok(OPTIMIZER.compare(case, steps=10, diagnose=False))


def test_every_other_optimizer_of_the_trainer_is_refused_with_the_nearest():
    for name in {x.value for x in transformers.training_args.OptimizerNames} - TWINS.keys():
        with pytest.raises(ValueError, match=f"got '{name}', which has no twin. The nearest is"):
            huggingface.get_optimizer({"optim": name})


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (dict(optim="lamb"), "optim must be one of adamw_torch, .* got 'lamb'$"),
        (dict(use_galore=True), "use_galore replaces"),
        (dict(loraplus_lr_ratio=16), "loraplus_lr_ratio replaces"),
        (dict(max_steps=20), "total_steps is 10, but max_steps is 20"),
        (dict(lr_scheduler_type="greedy"), "follows a metric"),
        (dict(lr_scheduler_kwargs="min_lr=1"), "lr_scheduler_kwargs must be a dict or its JSON"),
        (dict(optim_args="momentum"), "optim_args must be text such as"),
        (dict(optim="sgd", optim_args="momentum=much"), "momentum in optim_args must be a number"),
        (dict(learning_rate="auto"), "learning_rate must be a number"),
        (dict(adam_beta2=1), r"adam_beta2 must be in \[0, 1\)"),
        (dict(warmup_steps=-1), "warmup_steps must be in"),
        (dict(max_grad_norm=True), "max_grad_norm must be a number"),
        (dict(gradient_accumulation_steps=0), "gradient_accumulation_steps must be at least 1"),
        (dict(learning_rate=1, LearningRate=2), "learning_rate is given twice"),
    ],
)
def test_bad_arguments_are_named(extra, message):
    with pytest.raises((TypeError, ValueError), match=message):
        huggingface.get_optimizer(extra, total_steps=10)


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (dict(lr=1, max_step=5, weight_decy=0.1), "has no argument lr, max_step, weight_decy"),
        (dict(embedding_learning_rate=1e-5), "embedding_learning_rate"),
        (dict(training=dict(learning_rate=1)), "training.learning_rate"),
        (dict(optim="sgd", optim_args="momentum=0.9", warmup_ratio=0.5), "leaves open which"),
        (dict(deepspeed="absent.json"), "absent.json cannot be read"),
        (dict(deepspeed=dict(gradient_clipping=2)), "gradient_clipping is not max_grad_norm"),
        (dict(deepspeed=dict(scheduler=dict(type="WarmupLR"))), "it has its own scheduler"),
    ],
)
def test_what_is_not_followed_is_refused(extra, message):
    with pytest.raises(ValueError, match=message):
        huggingface.get_optimizer(extra, total_steps=10)


def test_transformers_4_gives_sgd_no_optim_args():
    plain = BASE | dict(optim="sgd")
    given = plain | dict(optim_args="momentum=0.9")
    np.testing.assert_array_equal(travel(given | dict(adafactor=False)), travel(plain))
    assert not np.allclose(travel(given), travel(plain))


@pytest.mark.parametrize("optim", ["sgd", "adafactor"])
def test_under_shard_map_axis_name_says_what_the_shards_are(optim):
    def first(grads, **options):
        tx = huggingface.get_optimizer(dict(optim=optim, lr_scheduler_type="constant"), **options)
        return tx.update(grads, tx.init(grads), grads)[0]

    def in_shards(**options):
        mesh = jax.sharding.Mesh(jax.devices()[:2], ("x",))
        specs = dict(mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))
        return jax.jit(jax.shard_map(lambda grads: first(grads, **options), **specs))(grads)

    grads = jnp.arange(1.0, 9.0).reshape(4, 2) ** 3
    with pytest.raises(ValueError, match="axis_name="):
        in_shards()
    apart = jnp.concatenate([first(grads[:2]), first(grads[2:])])
    np.testing.assert_allclose(in_shards(axis_name=()), apart, rtol=1e-5)
    if optim == "adafactor":
        with pytest.raises(ValueError, match="needs whole leaves"):
            in_shards(axis_name="x")
    else:
        np.testing.assert_allclose(in_shards(axis_name="x"), first(grads), rtol=1e-5)


def test_a_deepspeed_file_that_only_shards_is_no_obstacle(tmp_path):
    path = tmp_path / "zero2.json"
    path.write_text('{"gradient_clipping": "auto", "zero_optimization": {"stage": 2}}')
    np.testing.assert_array_equal(travel(BASE | dict(deepspeed=str(path))), travel(BASE))


def decayed(params):
    flags = jax.tree.leaves_with_path(trainer_decay_mask(params))
    return {jax.tree_util.keystr(path, simple=True, separator=".") for path, on in flags if on}


FOLLOWED = (
    *("bert", "t5", "qwen3", "gemma3_text", "gpt_neox", "bloom", "falcon", "mixtral", "vit"),
    *("whisper", "clip", "siglip", "llava", "resnet", "convnext", "convnextv2", "swin", "mamba"),
    *("mamba2", "falcon_mamba", "modernbert", "wav2vec2", "efficientnet", "blip"),
)
# Each has a name that other models give to another kind of norm.
REFUSED = ("mpt", "dinov2", "bit", "cvt", "imagegpt", "pixtral", "qwen2_5_vl")


def real_model(kind, as_flax, is_stacked):
    """The shapes of its parameters by path, and the paths that the Trainer decays."""
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind))
    theirs = set(transformers.Trainer.get_decay_parameter_names(None, model))
    leaves, wanted = {}, set()
    for name, param in model.named_parameters():
        module, _, attribute = name.rpartition(".")
        path, shape = name, tuple(param.shape)
        if as_flax and attribute == "weight":
            is_norm = "Norm" in type(model.get_submodule(module)).__name__
            path = f"{module}.{'scale' if is_norm else 'kernel' if param.ndim > 1 else 'weight'}"
        if is_stacked:
            path, count = re.subn(r"\b(layers?|h|blocks?)\.\d+(?=\..*\.)", r"\1", path, count=1)
            shape = (3, *shape) if count else shape
        leaves[path] = jax.ShapeDtypeStruct(shape, "float32")
        wanted |= {path} if name in theirs else set()
    return leaves, wanted


@pytest.mark.parametrize(
    "kind",
    ["llama", "gpt2", *(pytest.param(x, marks=pytest.mark.slow) for x in FOLLOWED + REFUSED)],
)
def test_the_mask_is_the_trainers_on_real_models_or_is_asked_for(kind):
    for as_flax, is_stacked in itertools.product([False, True], repeat=2):
        leaves, wanted = real_model(kind, as_flax, is_stacked)
        if kind in REFUSED:
            with pytest.raises(ValueError, match="Give weight_decay_mask"):
                decayed(leaves)
        else:
            assert decayed(leaves) == wanted


@pytest.mark.parametrize("leaves", [("weight",), ("scale",), ("weight", "bias"), ("scale", "bias")])
def test_a_norm_of_unknown_kind_needs_a_mask_only_if_there_is_decay(leaves):
    def first(decay, **options):
        args = dict(optim="sgd", lr_scheduler_type="constant", learning_rate=1, weight_decay=decay)
        tx = huggingface.get_optimizer(args, **options)
        return tx.update(jax.tree.map(np.zeros_like, params), tx.init(params), params)[0]["pre"]

    params = {"pre": dict.fromkeys(leaves, jnp.ones(2))}
    with pytest.raises(
        ValueError, match=rf"which pre\.{leaves[0]} would be. Give weight_decay_mask"
    ):
        first(0.5)
    assert first(0.5, weight_decay_mask={"pre": True})[leaves[0]].tolist() == [-0.5, -0.5]
    assert not first(0)[leaves[0]].any()


def test_the_mask_on_flax_modules():
    class Block(nnx.Module):
        def __init__(self, rngs):
            self.ln_1 = nnx.LayerNorm(2, rngs=rngs)
            self.downsampling_layer = nnx.Sequential(nnx.LayerNorm(2, rngs=rngs))
            self.norm, self.bn1 = nnx.RMSNorm(2, rngs=rngs), nnx.BatchNorm(2, rngs=rngs)
            self.dense, self.gate = nnx.Linear(2, 2, rngs=rngs), nnx.Param(jnp.ones(2))

    params = nnx.state(nnx.eval_shape(lambda: Block(nnx.Rngs(0))), nnx.Param)
    assert decayed(params) == {"bn1.scale", "dense.kernel", "gate"}

    def layers(x):
        return linen.Dense(2)(linen.RMSNorm()(linen.GroupNorm(1)(linen.LayerNorm()(x))))

    module = type("Net", (linen.Module,), {"__call__": linen.compact(lambda _, x: layers(x))})()
    params = jax.eval_shape(module.init, jax.random.key(0), jnp.ones((1, 2)))["params"]
    assert decayed(params) == {"Dense_0.kernel", "GroupNorm_0.scale"}


@pytest.mark.slow
@pytest.mark.parametrize("optim", ["adamw_torch_fused", "adafactor"])
def test_a_whole_run_of_the_trainer_with_accumulation(optim, tmp_path, x64):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.dense, self.ln_f = torch.nn.Linear(3, 4), torch.nn.LayerNorm(4)

        def forward(self, x, labels):
            return {"loss": ((self.ln_f(self.dense(x)) - labels) ** 2).mean()}

    def loss(p, x, labels):
        h = jax.nn.standardize(x @ p["dense.weight"].T + p["dense.bias"], epsilon=1e-5)
        return jnp.mean((h * p["ln_f.weight"] + p["ln_f.bias"] - labels) ** 2)

    torch.manual_seed(0)
    model, (xs, ys) = Model().double(), torch.randn(24, 7, dtype=torch.float64).split([3, 4], 1)
    start = {key: p.detach().numpy().copy() for key, p in model.named_parameters()}
    args = transformers.TrainingArguments(
        tmp_path,
        **dict(optim=optim, learning_rate=0.05, weight_decay=0.3, max_grad_norm=0.8),
        **dict(lr_scheduler_type="cosine", warmup_steps=0.1, num_train_epochs=4),
        **dict(per_device_train_batch_size=2, gradient_accumulation_steps=3, use_cpu=True),
        **dict(train_sampling_strategy="sequential", save_strategy="no", disable_tqdm=True),
    )
    data = [{"x": x, "labels": y} for x, y in zip(xs, ys, strict=True)]
    assert transformers.Trainer(model, args, train_dataset=data).train().global_step == 16

    tx = multi_steps(huggingface.get_optimizer(args, total_steps=16), 3)
    params, state, update = start, tx.init(start), jax.jit(tx.update)
    for k in 4 * list(range(0, 24, 2)):
        grads = jax.grad(loss)(params, xs[k : k + 2].numpy(), ys[k : k + 2].numpy())
        updates, state = update(grads, state, params)
        params = optax.apply_updates(params, updates)
    for key, theirs in model.state_dict().items():
        gap, distance = (np.linalg.norm(x[key] - theirs.numpy()) for x in (params, start))
        assert gap <= 1e-9 * distance


@pytest.mark.parametrize("optim", ["adamw_torch", "adafactor"])
def test_stacked_layers_step_as_single_ones(optim, x64):
    def stacked(tree):
        return {"layers": jax.tree.map(lambda *x: jnp.stack(x), *tree["layers"])}

    rng = np.random.default_rng(0)
    layer = {"ln1": dict(scale=np.ones(3), bias=np.ones(3)), "gate": dict(gain=np.ones(3))}
    layer["mlp"] = dict(kernel=np.ones((3, 2)))
    layers = [jax.tree.map(lambda x: rng.normal(size=x.shape), layer) for _ in range(2)]
    tx = huggingface.get_optimizer(BASE | dict(optim=optim, warmup_steps=0, adam_epsilon=0.1))

    def first(tx, params):
        return jax.jit(lambda p: tx.update(p, tx.init(p), p)[0])(params)

    wanted = stacked(first(tx, {"layers": layers}))
    params = stacked({"layers": layers})
    ways = [per_layer(tx, {"layers": 0})]
    if optim == "adafactor":
        with pytest.raises(ValueError, match=r"holds stacked layers.* optax_ext\.per_layer"):
            tx.init(params)
    else:
        ways.append(tx)
    for each in ways:
        found = first(each, params)
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-12), found, wanted)
