"""Both Muons against muon-optimizer, timm's and nanochat's, with the settings in the docs."""

import copy
import re
from functools import partial
from pathlib import Path

import muon as source
import numpy as np
import optax
import pytest
import torch

import optax_ext
import torch_ref
from benchmarks.timm_files import from_timm
from parity_tests import compare
from parity_tests._float64 import Lifting
from parity_tests._optimizer._problem import bowl, starting_point
from parity_tests._optimizer._stepping import OptaxRunner, Sides, TorchRunner
from parity_tests.suite.matrix_runs import replay_error
from parity_tests.suite.one_side import trajectory


def from_the_docs(name):
    page = (Path(__file__).parents[2] / "docs" / "train" / "muon.md").read_text(encoding="utf-8")
    return eval(re.search(rf"^{name} = (dict\(.*?^\))", page, re.S | re.M)[1])


def with_use_muon(params):
    matrices, rest = ([p for p in params.values() if (p.ndim > 1) == x] for x in (True, False))
    return [
        dict(params=matrices, use_muon=True, weight_decay=0.1),
        dict(params=rest, use_muon=False, weight_decay=0.1),
    ]


# The source, our options for the same steps, and the leaves. "tiny" shows where eps is.
SOURCES = {
    "muon-optimizer": (
        lambda params: source.SingleDeviceMuonWithAuxAdam(with_use_muon(params)),
        dict(layouts="b...oi"),
        {"tall": (12, 5), "tiny experts": (2, 4, 5), "tiny bias": (7,)},
    ),
    "timm": (
        lambda params: from_timm("optim.muon", "Muon")(params.values(), weight_decay=0.1),
        from_the_docs("TIMM") | dict(layouts="oi..."),
        {"tiny": (6, 4), "conv": (4, 2, 3, 2), "tiny bias": (7,)},
    ),
}


@pytest.mark.parametrize("name", SOURCES)
def test_optax_takes_the_source_s_steps(name):
    theirs, options, leaves = SOURCES[name]
    tx = optax_ext.muon(weight_decay=0.1, **options)
    report = compare(theirs, tx, steps=30, leaves=leaves, named=True, diagnose=False)
    assert report.lifted
    assert report.max_error < 1e-9


@pytest.mark.parametrize("name", SOURCES)
def test_torch_ref_takes_the_source_s_steps(name):
    theirs, options, leaves = SOURCES[name]
    start = starting_point(leaves, rng := np.random.default_rng(0))
    gradients = bowl(start, rng)

    def end(make):
        sides = Sides(make, None, named=True, lifting=Lifting())
        return [*trajectory(TorchRunner, sides, start, gradients, 30)][-1]

    found = end(lambda params: torch_ref.Muon(params.values(), weight_decay=0.1, **options))
    for key, wanted in end(theirs).items():
        assert np.linalg.norm(found[key] - wanted) < 1e-9 * np.linalg.norm(wanted - start[key])


def test_an_optimizer_that_fails_on_the_built_in_leaves_is_told_of_them():
    with pytest.raises(RuntimeError, match=r"conv \(17, 2, 1, 17\).* leaves= or model="):
        compare(source.SingleDeviceMuon, optax.sgd(0.1), steps=1)


@pytest.mark.parametrize("runner", [OptaxRunner, TorchRunner])
def test_nanochat_s_recorded_run_is_reproduced(runner, device, x64):
    options = from_the_docs("NANOCHAT") | dict(weight_decay=0.2, layouts="oi", ns_dtype="float32")
    warm_up = optax.linear_schedule(0.85, 0.95, 20)

    def momentum(step):
        return warm_up(np.float64(step) if isinstance(step, int) else step.astype(float))

    def set_momentum(step, optimizer):
        optimizer.param_groups[0]["momentum"] = float(momentum(step))

    tx = optax_ext.muon(momentum=momentum, **options)
    sides = Sides(partial(torch_ref.Muon, **options), tx, torch_hook=set_momentum)
    error = replay_error("nanochat_muon", runner, sides, device)
    assert error < 1e-9


@pytest.mark.parametrize(
    "kinds",
    [
        (source.SingleDeviceMuonWithAuxAdam, torch_ref.Muon),
        (torch_ref.Muon, source.SingleDeviceMuonWithAuxAdam),
    ],
    ids=["from the source", "to the source"],
)
def test_a_checkpoint_continues_in_the_other_class(kinds):
    def train(optimizer, params):
        for _ in range(4):
            for param in params.values():
                param.grad = torch.sin(3 * param.detach())
            optimizer.step()

    start = starting_point({"tall": (6, 4), "bias": (4,)}, np.random.default_rng(0))
    with Lifting().in_torch():
        params = {key: torch.nn.Parameter(torch.tensor(x)) for key, x in start.items()}
        train(first := kinds[0](with_use_muon(params)), params)
        second = kinds[1](with_use_muon(others := copy.deepcopy(params)))
        second.load_state_dict(copy.deepcopy(first.state_dict()))
        train(first, params)
        train(second, others)
    torch.testing.assert_close(others, params, rtol=0, atol=1e-12)
