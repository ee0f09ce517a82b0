"""torchao's codes and scales cross bit for bit, and what cannot is refused."""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import optax_ext
from optax_ext import interop, torch_optim
from tests.optax_ext.interop.network import snapshot
from tests.optax_ext.interop.small import go_on, like, linear, refusal, shapes, train

torchao_optim = pytest.importorskip("torchao.optim")
AdamW8bit = torchao_optim.AdamW8bit
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def _eager():
    with torch.compiler.set_stance("force_eager"):
        yield


class Net(nn.Module):
    """Tensors that are transposed, split, stacked, reshaped, ragged and small."""

    def __init__(self, seed, dtype):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            self.layers = nn.ModuleList(nn.Linear(80, 96) for _ in range(2))
            self.small = nn.ModuleList(nn.Linear(48, 48, bias=False) for _ in range(2))
            self.qkv = nn.Linear(32, 3 * 48, bias=False)
            self.ragged = nn.Linear(65, 67, bias=False)
            self.table = nn.Embedding(72, 64)
        self.to(dtype)


LIKE = shapes(
    layers=dict(kernel=(2, 80, 96), bias=(2, 96)),
    small=dict(kernel=(2, 48, 48)),  # Only the stack has 4,096 entries.
    **{name: dict(kernel=(32, 48)) for name in "qkv"},
    ragged=dict(kernel=(65, 67)),
    table=dict(embedding=(72, 64)),
)
MAPPING = dict(stack={"layers": 0, "small": 0}, rename={"qkv": ("q", "k", "v")})


def as_weights(params):
    """In PyTorch's layout, written out here so as not to depend on interop."""
    p = jax.tree.map(lambda x: np.asarray(x, float), params)
    weights = {"ragged.weight": p["ragged"]["kernel"].T, "table.weight": p["table"]["embedding"]}
    weights["qkv.weight"] = np.concatenate([p[name]["kernel"].T for name in "qkv"])
    for i in range(2):
        weights[f"layers.{i}.bias"] = p["layers"]["bias"][i]
        weights |= {f"{name}.{i}.weight": p[name]["kernel"][i].T for name in ("layers", "small")}
    return weights


def weights(model):
    return {name: x.detach().double().numpy() for name, x in model.named_parameters()}


def network(kind=AdamW8bit, seed=0, dtype=torch.float32, steps=0, **options):
    model = Net(seed, dtype)
    optimizer = kind(model.parameters(), lr=0.01, weight_decay=0.1, **options)
    scheduler = lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
    train(model, optimizer, scheduler, range(steps))
    return model, optimizer, scheduler


def to_optax(model, optimizer, scheduler, **options):
    options |= dict(scheduler=scheduler, steps_per_epoch=1, total_steps=50, like=LIKE, **MAPPING)
    return interop.to_optax(model, optimizer, **options)


def to_torch(params, state, model, optimizer, scheduler, **options):
    options |= dict(scheduler=scheduler, steps_per_epoch=1, total_steps=50, **MAPPING)
    interop.to_torch(params, state, model, optimizer, **options)


def layer(kind=AdamW8bit, size=(80, 64), dtype=torch.float32, steps=2, **options):
    model = linear(*size, dtype)
    optimizer = kind(model.parameters(), **options)
    train(model, optimizer, None, range(steps))
    return model, optimizer


def test_codes_and_scales_cross_as_they_are_and_come_back():
    model, optimizer = layer(lr=0.01)
    run = interop.to_optax(model, optimizer, like=like(80, 64), trial=False)
    assert "like_torchao=True, state_dtype='8bit'), step 2, in PyTorch's layout" in repr(run)
    theirs, ours = optimizer.state[model.weight], run.opt_state.inner_state
    for key, slot in {"exp_avg": ours.mu, "exp_avg_sq": ours.nu}.items():
        np.testing.assert_array_equal(slot.codes["weight"], theirs[key].codes.numpy(), strict=True)
        np.testing.assert_array_equal(slot.scales["weight"].ravel(), theirs[key].scale.numpy())
    back = layer(steps=0, lr=0.01)
    interop.to_torch(run.params, run.opt_state, *back, trial=False, tx=run.tx)
    assert snapshot(*back) == snapshot(model, optimizer)


@slow
@pytest.mark.parametrize("steps", [0, 5])
@pytest.mark.parametrize("name", ["AdamW8bit", "Adam8bit", "_AdamW"])
def test_a_network_goes_on_and_comes_back(name, steps):
    kind = getattr(torchao_optim, name)
    stayed, back = network(kind, steps=steps), network(kind, seed=1, steps=1)
    before, start = snapshot(*stayed), weights(stayed[0])
    run = to_optax(*stayed)
    assert snapshot(*stayed) == before
    to_torch(run.params, run.opt_state, *back, tx=run.tx, trial=bool(steps))
    assert snapshot(*back) == before

    train(*stayed, range(steps, steps + 3))
    params, state = go_on(run, range(steps, steps + 3))
    to_torch(params, state, *back, trial=False, tx=run.tx)
    for name, end in weights(stayed[0]).items():
        gaps = np.abs(as_weights(params)[name] - end) / np.abs(end - start[name]).mean()
        assert (gaps > 2e-4).sum() <= 2  # A code may have fallen either way.
    for one, other in zip(stayed[1].state.values(), back[1].state.values(), strict=True):
        assert type(one["exp_avg"]) is type(other["exp_avg"])


@slow
def test_bfloat16_weights_keep_their_small_state_in_bfloat16_and_the_run_is_saved(tmp_path):
    stayed, back = network(dtype=torch.bfloat16, steps=3), network(seed=1, dtype=torch.bfloat16)
    run = to_optax(*stayed)
    assert "group0_bfloat16: adamw(" in repr(run)
    run.packed().save(tmp_path)
    loaded = optax_ext.load_run(tmp_path)
    to_torch(loaded.params, loaded.opt_state, *back, tx=loaded.tx)
    assert snapshot(*back) == snapshot(*stayed)


@slow
def test_the_codes_of_an_equinox_module_are_saved(tmp_path):
    eqx = pytest.importorskip("equinox")
    module = eqx.nn.Linear(80, 64, key=jax.random.key(0))
    run = interop.to_optax(*layer(), like=module, trial=False)
    run.save(tmp_path)
    loaded = optax_ext.load_run(tmp_path, module)
    assert loaded.opt_state.mu.codes.weight.dtype == np.uint8
    jax.tree.map(np.testing.assert_array_equal, loaded.opt_state, run.opt_state)


@slow
def test_the_trial_of_a_large_model_quantises_its_stand_ins(monkeypatch):
    objects = layer(size=(640, 512), steps=1)
    run = interop.to_optax(*objects, like=like(640, 512))
    interop.to_torch(run.params, run.opt_state, *objects, tx=run.tx)
    other = layer(size=(640, 512), steps=0, weight_decay=0.02)
    assert "differ in formula" in refusal(
        lambda: interop.to_torch(run.params, run.opt_state, *other, tx=run.tx), *other
    )
    monkeypatch.setattr(
        type(interop._optimizers.ADAPTERS["torchao.optim.AdamW8bit"]),
        "needs_layout",
        lambda *_: False,
    )
    with pytest.raises(ValueError, match="trial"):
        interop.to_optax(*objects, like=like(640, 512))


@slow
@pytest.mark.parametrize("name", ["AdamW8bit", "_AdamW"])
def test_stochastic_rounding_is_moved_and_must_be_on_both_sides(name, tmp_path):
    options = dict(dtype=torch.bfloat16, lr=1e-4, weight_decay=0, bf16_stochastic_round=True)
    model, optimizer = layer(getattr(torchao_optim, name), steps=0, **options)
    for param in model.parameters():
        nn.init.constant_(param, 1.5)
    random = torch.get_rng_state()
    run = interop.to_optax(model, optimizer)
    assert torch.equal(torch.get_rng_state(), random)
    assert "stochastic_rounding" in repr(run)
    run.save(tmp_path)
    run = optax_ext.load_run(tmp_path)

    params, state, update = run.params, run.opt_state, jax.jit(run.tx.update)
    for _ in range(100):
        updates, state = update(optax.tree.ones_like(params), state, params)
        params = optax.apply_updates(params, updates)
        for param in model.parameters():
            param.grad = torch.ones_like(param)
        optimizer.step()
    travel = 1.5 - model.weight.double().mean().item()
    assert travel > 0.008
    assert 1.5 - np.asarray(params["weight"], float).mean() == pytest.approx(travel, rel=0.06)

    back = layer(getattr(torchao_optim, name), steps=0, **options)
    interop.to_torch(params, state, *back, tx=run.tx)
    for key in ("exp_avg", "exp_avg_sq"):  # The state is rounded to the nearest on both sides.
        assert torch.equal(back[1].state[back[0].bias][key], optimizer.state[model.bias][key])
    back[1].bf16_stochastic_round = False
    text = refusal(lambda: interop.to_torch(params, state, *back, tx=run.tx), *back)
    assert "stochastically, and the optimizer to the nearest" in text
    run = interop.to_optax(*back)
    back[1].bf16_stochastic_round = True
    text = refusal(lambda: interop.to_torch(run.params, run.opt_state, *back, tx=run.tx), *back)
    assert "to the nearest, and the optimizer stochastically" in text


@slow
def test_a_rate_that_drifts_in_float32_is_sampled():
    model, optimizer = layer(size=(2, 2), steps=1)
    scheduler = lr_scheduler.ExponentialLR(optimizer, 1 - 2e-8)  # That is 1 in float32.
    optimizer.step()
    for _ in range(60_000):
        scheduler.step()
    options = dict(scheduler=scheduler, step=60_000, trial=False)
    assert "pass total_steps" in refusal(lambda: interop.to_optax(model, optimizer, **options))
    run = interop.to_optax(model, optimizer, total_steps=60_010, **options)
    assert "from 0.001 to 0.001>" in repr(run)


@slow
def test_a_plateau_leaves_the_rate_a_tensor():
    def objects():
        model, optimizer = layer()
        return model, optimizer, lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)

    *moved, scheduler = objects()
    for _ in range(2):
        scheduler.step(1.0)
    run, (*back, new) = interop.to_optax(*moved, scheduler=scheduler), objects()
    interop.to_torch(run.params, run.opt_state, *back, scheduler=new, tx=run.tx)
    assert back[1].param_groups[0]["lr"].item() == pytest.approx(1e-4)


def with_another_table():
    model, optimizer = layer()
    optimizer.state[model.weight]["exp_avg"].qmap[200] *= 1.001
    return model, optimizer


def loaded(kind, saved):
    model, optimizer = layer(kind, steps=0)
    optimizer.load_state_dict(layer(saved)[1].state_dict())
    return model, optimizer


def from_bitsandbytes():
    model = linear()
    kind = type("AdamW8bit", (torch.optim.Optimizer,), {"__module__": "bitsandbytes.optim.adamw"})
    return model, kind(model.parameters(), {"lr": 1e-3})


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: layer(block_size=128), "block_size must be 256"),
        (lambda: layer(steps=0, amsgrad=True), "amsgrad"),
        (lambda: layer(dtype=torch.float64), "call model.float()"),
        (with_another_table, "exp_avg of weight has a qmap other than"),
        (lambda: loaded(AdamW8bit, torch.optim.AdamW), "exp_avg of weight is not 8-bit"),
        (lambda: loaded(AdamW8bit, functools.partial(AdamW8bit, block_size=64)), "blocks of 64"),
        (lambda: loaded(torch.optim.AdamW, AdamW8bit), "is a OptimState8bit"),
        (lambda: layer(torchao_optim.AdamW4bit, steps=0), "AdamW8bit and Adam8bit can be moved"),
        (lambda: layer(torchao_optim.AdamWFp8, steps=0), "AdamW8bit and Adam8bit can be moved"),
        (from_bitsandbytes, "train with state_dtype='8bit'"),
    ],
)
def test_what_cannot_go_to_optax(make, words):
    model, optimizer = make()
    assert words in refusal(lambda: interop.to_optax(model, optimizer))


def test_torchao_still_cannot_step_with_amsgrad():
    with pytest.raises(NotImplementedError, match="maximum"):
        layer(amsgrad=True)


@pytest.mark.parametrize(
    ("kind", "state_dtype", "size", "words"),
    [
        (torch.optim.AdamW, "8bit", (80, 64), "in 8 bits, and AdamW has not. Only torchao's"),
        (AdamW8bit, None, (80, 64), "AdamW8bit would round the state of weight to 8 bits"),
        (AdamW8bit, "8bit", (65, 65), "no multiple of 256"),
        (AdamW8bit, "8bit", (64, 64), "did not run in PyTorch's; see optax_ext.in_layout"),
    ],
)
def test_what_cannot_go_to_pytorch(kind, state_dtype, size, words):
    params = jax.tree.map(lambda x: np.ones(x.shape, x.dtype), like(*size))
    tx = torch_optim.adamw(state_dtype=state_dtype)
    state = jax.jit(tx.init)(params)
    objects = layer(kind, size, steps=0)
    assert words in refusal(lambda: interop.to_torch(params, state, *objects, tx=tx), *objects)


@slow
def test_blocks_that_span_layers_cannot_go_to_pytorch():
    params = jax.tree.map(lambda x: jnp.ones(x.shape), LIKE)
    tx = torch_optim.adamw(state_dtype="8bit")
    state, objects = jax.jit(tx.init)(params), network()
    text = refusal(lambda: to_torch(params, state, *objects, tx=tx), *objects)
    assert "small.0.weight in 8 bits, in blocks that span all the layers" in text
    assert "would round the state of qkv.weight" in text


@slow
def test_a_trainer_is_moved_from_memory_and_from_its_folder(tmp_path, monkeypatch):
    from tests.optax_ext.interop.trainer.trainers import (
        Recorder,
        arguments,
        assert_same,
        callback,
        error,
        llama,
    )

    def trainer(folder):
        model = llama(hidden_size=64, intermediate_size=72, vocab_size=67, num_hidden_layers=1)
        return Recorder(model, arguments(folder, optim="adamw_torch_8bit"))

    first = trainer(tmp_path)
    runs = {0: interop.from_trainer(first, trial=False)}

    def move(step):
        if step == 4:
            runs[4] = interop.from_trainer(first)

    first.add_callback(callback("on_step_end", move))
    first.train()
    assert_same(interop.from_trainer(tmp_path / "checkpoint-4", trial=False), runs[4])
    assert "group0_8bit: adamw(" in repr(runs[4])
    for start, run in runs.items():
        assert error(run, first, start) < 1e-3

    run, second = interop.from_trainer(tmp_path / "checkpoint-8", trial=False), trainer(tmp_path)
    second.create_optimizer_and_scheduler(8)
    objects = second.model, second.optimizer
    interop.to_torch(run.params, run.opt_state, *objects, scheduler=second.lr_scheduler, tx=run.tx)
    assert snapshot(*objects) == snapshot(first.model, first.optimizer)

    monkeypatch.setitem(sys.modules, "torchao.optim", None)
    assert "needs torchao" in refusal(lambda: interop.from_trainer(tmp_path / "checkpoint-4"))
