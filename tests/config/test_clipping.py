"""A config's `max_grad_norm`: on both sides, in checkpoints and copies, and through a move."""

import copy
import math
import pickle
import sys

import jax
import numpy as np
import optax
import pytest
import torch
from jax.sharding import PartitionSpec
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import optax_ext
import torch_ref
from _optax_ext_common.config import OPTIONS
from optax_ext import interop
from tests.config.sides import in_optax, in_torch, optax_travel, torch_travel
from tests.torch_ref.resuming import assert_resumes

SGD = dict(optimizer="sgd", lr=0.1, max_grad_norm=1.0)


def model_and_optimizer(config, dtype=torch.float32):
    model = nn.ParameterDict({"w": torch.zeros(4, dtype=dtype)})
    return model, torch_ref.get_optimizer(model, config)


def length_of_a_step(optimizer, step=lambda optimizer: optimizer.step()):
    (param,) = optimizer.param_groups[0]["params"]
    start, param.grad = param.detach().clone(), torch.full_like(param, 4e4)
    step(optimizer)
    return float((param.detach() - start).double().norm())


@pytest.mark.parametrize("dtype", ["float32", "float16"])  # The norm is past float16's range.
def test_a_step_is_no_longer_than_the_rate_times_the_limit(dtype):
    tx, params = optax_ext.get_optimizer(SGD), {"w": np.zeros(4, dtype)}
    updates, _ = tx.update({"w": np.full(4, 4e4, dtype)}, tx.init(params), params)
    _, optimizer = model_and_optimizer(SGD, getattr(torch, dtype))
    for length in (np.linalg.norm(updates["w"]), length_of_a_step(optimizer)):
        assert length == pytest.approx(0.1, rel=1e-3)


@pytest.mark.parametrize("off", [0, -1, False, None, math.inf])
def test_a_limit_that_is_off_leaves_the_step_alone(off):
    _, optimizer = model_and_optimizer(SGD | dict(max_grad_norm=off))
    assert length_of_a_step(optimizer) == pytest.approx(8e3)


@pytest.mark.parametrize("name", ["adamw_scale", "sam_adamw", "xadam"])
def test_both_sides_clip_as_a_loop_of_pytorchs_would(name, x64):
    plain = dict(optimizer=name, lr=0.1, eps=0.1, max_grad_norm=0)
    model, optimizer, scheduler = in_torch(plain)

    def clip(*_):
        nn.utils.clip_grad_norm_(model.parameters(), 2.5)

    getattr(optimizer, "base_optimizer", optimizer).register_step_pre_hook(clip)
    expected = torch_travel(model, optimizer, scheduler)
    assert not np.allclose(torch_travel(*in_torch(plain)), expected, rtol=1e-3)
    config = plain | dict(max_grad_norm=2.5)
    for travel in (torch_travel(*in_torch(config)), optax_travel(*in_optax(config))):
        # XAdam's own clipping adds nothing to the norm.
        np.testing.assert_allclose(travel, expected, rtol=1e-5 if name == "xadam" else 1e-9)


@pytest.mark.parametrize("name", OPTIONS)
def test_clipping_changes_neither_sides_state(name):
    def states(config):
        state = jax.eval_shape(optax_ext.get_optimizer(config).init, {"w": np.ones((2, 2))})
        return state, repr(in_torch(config)[1].state_dict())

    config = dict(optimizer=name, lr=0.1)
    assert states(config | dict(grad_clip=1)) == states(config)


def test_the_norm_spans_the_shards_that_the_config_names():
    tx = optax_ext.get_optimizer(SGD | dict(optimizer_kwargs=dict(axis_name="X")))
    mesh, spec = jax.sharding.Mesh(np.array(jax.devices()[:2]), "X"), PartitionSpec("X")

    @jax.shard_map(mesh=mesh, in_specs=spec, out_specs=spec)
    def update(x):
        return tx.update(x, tx.init(x), x)[0]

    assert np.linalg.norm(jax.jit(update)(np.float32([1, 2, 3, 4]))) == pytest.approx(0.1)


def step_on_two_ranks(rank, store):
    distributed.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    model = fully_shard(nn.Linear(4, 3, bias=False), mesh=init_device_mesh("cpu", (2,)))
    optimizer, start = torch_ref.get_optimizer(model, SGD), model.weight.detach().full_tensor()
    model(torch.full((4,), 100.0)).sum().backward()
    optimizer.step()
    assert (model.weight.detach().full_tensor() - start).norm().item() == pytest.approx(0.1, 1e-5)
    distributed.destroy_process_group()


@pytest.mark.slow
def test_the_norm_spans_pytorchs_shards(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.multiprocessing.spawn(step_on_two_ranks, ((tmp_path / "store").as_uri(),), nprocs=2)


@pytest.mark.parametrize("by_keyword", [False, True])
def test_gradients_from_a_closure_are_clipped(by_keyword):
    model, optimizer = model_and_optimizer(SGD)

    def closure():
        (100 * model["w"].sum()).backward()
        return "the loss"

    loss = optimizer.step(closure=closure) if by_keyword else optimizer.step(closure)
    assert (loss, model["w"].norm().item()) == ("the loss", pytest.approx(0.1))


@pytest.mark.parametrize("fused", [False, True])
def test_the_limit_is_on_the_gradient_without_a_grad_scalers_scale(fused):
    model, optimizer = model_and_optimizer(SGD | dict(optimizer_kwargs=dict(fused=fused)))
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(100 * model["w"].sum()).backward()
    scaler.step(optimizer)
    assert model["w"].norm().item() == pytest.approx(0.1)


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_still_clips(copied):
    _, optimizer = model_and_optimizer(SGD)
    assert length_of_a_step(copied(copied(optimizer))) == pytest.approx(0.1)
    sam = copied(model_and_optimizer(SGD | dict(optimizer="sam_adamw"))[1])
    length_of_a_step(sam.base_optimizer)
    assert sam.param_groups[0]["params"][0].grad.norm().item() == pytest.approx(1)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("name", ["adamw", "sam_adamw", "prodigy", "muon"])
def test_a_distributed_checkpoint_resumes(name, tmp_path):
    def make(seed=0):
        torch.manual_seed(seed)
        model = nn.Linear(4, 3)
        return model, torch_ref.get_optimizer(model, SGD | dict(optimizer=name, max_grad_norm=0.1))

    assert_resumes(make, tmp_path, ["flat", "full"])


def test_a_move_of_sam_asks_for_the_clipping_to_be_ported():
    model, optimizer = model_and_optimizer(SGD | dict(optimizer="sam_adamw"))
    with pytest.raises(ValueError, match=r"clips to a norm of 1\b.*pass max_grad_norm=0"):
        interop.to_optax(model, optimizer)
    assert "clipped" not in str(interop.to_optax(model, optimizer, max_grad_norm=0))


@pytest.mark.parametrize(("in_the_loop", "length"), [(None, 0.1), (0, 0.1), (3, 0.1), (0.5, 0.05)])
def test_a_move_keeps_the_clipping(in_the_loop, length):
    model, optimizer = model_and_optimizer(SGD | dict(momentum=0.5))
    run = interop.to_optax(model, optimizer, max_grad_norm=in_the_loop)
    updates, state = run.tx.update({"w": np.full(4, 4e4, "float32")}, run.opt_state, run.params)
    assert np.linalg.norm(updates["w"]) == pytest.approx(length)
    params = optax.apply_updates(run.params, updates)
    interop.to_torch(params, state, model, optimizer, tx=run.tx)
    assert length_of_a_step(optimizer) == pytest.approx(0.1 + length / 2)


def test_another_hook_beside_the_clipping_is_refused():
    model, optimizer = model_and_optimizer(SGD)
    optimizer.register_step_pre_hook(print)
    with pytest.raises(ValueError, match="a step hook"):
        interop.to_optax(model, optimizer)
