"""The documented ways into and out of Flax's two training states, and sharded targets."""

import json
import os
import runpy
import subprocess
import sys

import flax.linen as linen
import jax
import numpy as np
import pytest
import torch
from flax import nnx
from flax.training.train_state import TrainState

from optax_ext import interop
from tests.optax_ext.interop import network as net
from tests.optax_ext.interop import small
from tests.optax_ext.interop.setups import SETUPS


@pytest.mark.parametrize("name", ["torch_optim.adam", "prodigy"])
def test_nnx_optimizer(x64, name):
    model, optimizer, scheduler = stayed = SETUPS[name].make()
    net.train_torch(*stayed, range(5))
    graph, like = net.abstract()
    run, start = (
        interop.to_optax(model, optimizer, scheduler=scheduler, like=like, trial=False),
        net.weights(model),
    )

    flax_model = nnx.merge(graph, run.params)
    flax_optimizer = nnx.Optimizer(flax_model, run.tx, wrt=nnx.Param)
    nnx.update(flax_optimizer.opt_state, nnx.state(run.opt_state))
    update = nnx.jit(lambda m, o, grads: o.update(m, grads))
    for step in range(5, 10):
        update(flax_model, flax_optimizer, net.gradient(nnx.state(flax_model), *net.batch(step)))

    back = SETUPS[name].make(seed=1)
    options = dict(scheduler=back[2], steps_per_epoch=1, tx=run.tx, trial=name != "prodigy")
    interop.to_torch(nnx.state(flax_model), flax_optimizer.opt_state, *back[:2], **options)
    net.train_torch(*back, range(10, 15))
    net.train_torch(*stayed, range(5, 15))
    assert net.error(net.weights(back[0]), net.weights(model), start) < 1e-9


@pytest.mark.parametrize("make", [torch.optim.AdamW, torch.optim.Adafactor])
def test_linen_train_state_with_boxed_parameters(x64, make):
    model, other = small.linear(3, 2), small.linear(3, 2, seed=1)
    optimizer, back = (
        make([{"params": [m.weight]}, {"params": [m.bias], "lr": 0.1}]) for m in (model, other)
    )
    small.train(model, optimizer, None, range(4))
    dense = linen.Dense(
        2, kernel_init=linen.with_partitioning(linen.initializers.ones, (None, "x"))
    )
    like = jax.eval_shape(dense.init, jax.random.key(0), np.ones(3))["params"]
    run = interop.to_optax(model, optimizer, like=like, trial=False)
    assert run.params["kernel"].names == (None, "x")

    state = TrainState(run.step, dense.apply, run.params, run.tx, run.opt_state)
    advance = jax.jit(
        lambda s: s.apply_gradients(
            grads=jax.tree.map(lambda p: small.gradient(p, s.step), s.params)
        )
    )
    for _ in range(4):
        state = advance(state)
    interop.to_torch(state.params, state.opt_state, other, back, tx=run.tx)
    small.train(model, optimizer, None, range(4, 10))
    small.train(other, back, None, range(8, 10))
    np.testing.assert_allclose(net.weights(other)["weight"], net.weights(model)["weight"], 1e-12)


@pytest.fixture(scope="module")
def fresh_process():
    flags = {"XLA_FLAGS": "--xla_force_host_platform_device_count=2", "JAX_PLATFORMS": "cpu"}
    done = subprocess.run(
        [sys.executable, "-m", "tests.optax_ext.interop.fresh_process"],
        env=os.environ | flags,
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_without_pytorch_it_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ModuleNotFoundError, match=r"needs PyTorch: pip install 'optax-ext\[torch"):
        runpy.run_path(interop.__file__)


@pytest.mark.slow
def test_it_imports_no_other_framework_or_optimizer_package(fresh_process):
    assert fresh_process["imported"] == []


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_peak_memory_is_the_result_and_about_one_leaf(fresh_process):
    spare = fresh_process["spare_leaves"]
    print(f"leaves beyond the result: {spare}")
    assert all(-1 < leaves < 2 for ways in spare.values() for leaves in ways), spare


@pytest.mark.slow
def test_parameters_and_state_are_sharded_like_the_target(fresh_process):
    assert len(fresh_process["sharded"]) == 5
    for case, found in fresh_process["sharded"].items():
        assert found["kernel"] == [4, 3], case
        assert found["moment"] == ([3, 4] if "layout" in case else [4, 3]), case
        assert found["error"] < 1e-6, case
