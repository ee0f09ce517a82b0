"""The checker with both sides on a GPU."""

import json
import os
import subprocess
import sys
from functools import partial

import jax
import optax
import pytest
import torch
from torch import nn, optim

from benchmarks.optimizer_table import TABLE
from benchmarks.timing import kernels
from optax_ext import torch_optim
from parity_tests import assert_parity, compare
from parity_tests.__main__ import main

SHORT = dict(steps=30, horizon=0, leaves={"tall": (6, 4), "zero": (5,)})


def twins_with(option):
    return [name for name, row in TABLE.items() if row.is_twin and option in kernels(name, "cuda")]


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_both_sides_keep_their_state_on_the_gpu(dtype):
    seen = set()

    def torch_hook(step, optimizer):
        seen.update(str(state["exp_avg"].device) for state in optimizer.state.values())

    def optax_hook(step, grads, state, params):
        seen.update(x.device.platform for x in jax.tree.leaves(state.mu))
        return grads, state

    hooks = dict(torch_hook=torch_hook, optax_hook=optax_hook)
    assert_parity(optim.AdamW, torch_optim.adamw(), dtype=dtype, **hooks, **SHORT)
    assert seen == {"cuda:0", "gpu"}


def test_the_table_names_the_gpu_twice(capsys, tmp_path):
    path = tmp_path / "reports.json"
    assert main(f"check torch_optim.clip_grad_value --device cuda --json {path}".split()) == 0
    assert capsys.readouterr().out.count("cuda:0") == 2
    (report,) = json.loads(path.read_text())["reports"]
    assert report["device"] == {"torch": "cuda:0", "jax": "cuda:0"}


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("name", twins_with("fused"))
def test_fused_kernels_match_the_twin(name, dtype):
    row, options = TABLE[name], {"weight_decay": 0.1, **TABLE[name].peer.options}
    make = partial(row.torch_class, lr=0.01, fused=True, **options)
    assert_parity(make, row.factory(0.01, **options), dtype=dtype, **SHORT)


@pytest.mark.parametrize("name", twins_with("capturable"))
def test_capturable_differs_from_the_twin_by_rounding_at_most(name):
    row = TABLE[name]
    report = compare(partial(row.torch_class, lr=0.01, capturable=True), row.factory(0.01), **SHORT)
    assert report.ok or [finding.kind for finding in report.findings] == ["Rounding"], report


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_a_model_with_dropout_is_compared_and_the_generator_put_back(dtype):
    model = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Dropout(0.3), nn.Linear(8, 2))
    problem = dict(model=model, loss=lambda m, x: m(x).square().mean(), batches=[torch.eye(5)])
    before = torch.cuda.get_rng_state()
    assert_parity(optim.AdamW, torch_optim.adamw(), dtype=dtype, steps=20, horizon=0, **problem)
    report = compare(optim.AdamW, optax.adamw(1e-3), dtype=dtype, steps=20, **problem)
    assert [finding.kind for finding in report.findings] == ["Weight decay"]
    assert torch.equal(torch.cuda.get_rng_state(), before)


def test_the_command_leaves_the_cards_memory_to_pytorch():
    program = (
        "import jax; from parity_tests.__main__ import main;"
        "main('check torch_optim.clip_grad_value --steps 2 --horizon 0 --device cuda'.split());"
        "print(jax.devices()[0].memory_stats()['pool_bytes'])"
    )
    environment = {k: v for k, v in os.environ.items() if k != "XLA_PYTHON_CLIENT_PREALLOCATE"}
    command = [sys.executable, "-c", program]
    output = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert 0 < int(output.stdout.split()[-1]) < 2**30
