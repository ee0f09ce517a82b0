"""SOAP's matrices follow their axes into Flax, and its source's class moves too."""

import sys
import types

import jax
import numpy as np
import pytest
import pytorch_optimizer
import torch
from torch import nn

import optax_ext
import torch_ref
from optax_ext import interop
from tests.optax_ext.interop import moves, small
from tests.optax_ext.interop.network import error, snapshot, uses_layout, weights

pytestmark = pytest.mark.usefixtures("x64")


class Source(pytorch_optimizer.SOAP):
    """The source is in no package. This is its descendant, with the source's options and state."""

    def __init__(self, params, data_format="channels_first", **options):
        own = torch_ref.SOAP([torch.ones(1)], **options).defaults
        own = {k: x for k, x in own.items() if k not in ("data_format", "foreach", "rounding")}
        torch.optim.Optimizer.__init__(self, params, own)
        self._data_format = self.data_format = data_format
        self.maximize = False

    @torch.no_grad()
    def step(self):
        groups = self.param_groups
        for group, param in [(x, p) for x in groups for p in x["params"]]:
            state, merging = self.state[param], (group["merge_dims"], group["max_precond_dim"])
            if state:
                state["exp_avg"] = self.project(state["exp_avg"], state, *merging, "backward")
            calls = state.get("step", -1) + 1
            names = dict(max_precondition_dim=merging[1], normalize_gradient=False, step=calls)
            self.param_groups = [group | names | {"params": [param], "shampoo_beta": None}]
            super().step()
            state.update(step=calls, exp_avg=self.project(state["exp_avg"], state, *merging))
        self.param_groups = groups


@pytest.fixture
def source(monkeypatch):
    monkeypatch.setitem(sys.modules, "soap", types.SimpleNamespace(SOAP=Source))
    return Source


def convolution(kind, seed=0, **options):
    """Axes of three sizes, of which the longest is not rotated."""
    torch.manual_seed(seed)
    model = nn.Conv2d(7, 3, (2, 3), bias=False).double()
    return model, kind(model.parameters(), lr=0.01, max_precond_dim=6, **options)


LIKE = small.shapes(kernel=(2, 3, 7, 3))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, dict(merge_dims=True, data_format="channels_last")])
@pytest.mark.parametrize("is_source", [False, True])
def test_a_run_goes_on_in_flax_and_comes_back(is_source, options, source):
    kind = source if is_source else torch_ref.SOAP
    stayed, back = (convolution(kind, seed, **options) for seed in (0, 1))
    small.train(*stayed, None, range(8))
    run, start = interop.to_optax(*stayed, like=LIKE), weights(stayed[0])
    assert uses_layout(run.opt_state) == bool(options)
    interop.to_torch(run.params, run.opt_state, *back, tx=run.tx)
    assert snapshot(*back) == snapshot(*stayed)

    small.train(*stayed, None, range(8, 14))
    end, _ = small.go_on(run, range(8, 14))
    found = {"weight": np.transpose(end["kernel"], (3, 2, 0, 1))}
    assert error(found, weights(stayed[0]), start) < (1e-5 if is_source else 1e-9)  # A float32 QR.


@pytest.mark.parametrize("kinds", [(Source, torch_ref.SOAP), (torch_ref.SOAP, Source)])
def test_each_class_continues_from_the_other_s_checkpoint(kinds):
    first, second = (convolution(kind) for kind in kinds)
    small.train(*first, None, range(8))
    start, saved = weights(first[0]), first[1].state_dict()
    second[0].load_state_dict(first[0].state_dict())
    second[1].load_state_dict(jax.tree.map(lambda x: x * 1, saved))  # PyTorch would share memory.
    for objects in first, second:
        small.train(*objects, None, range(8, 14))
    assert error(weights(second[0]), weights(first[0]), start) < 1e-5


def test_an_option_that_the_source_no_longer_reads_is_refused(source):
    model, optimizer = convolution(source)
    small.train(model, optimizer, None, range(2))
    optimizer.param_groups[0]["precondition_frequency"] = 5
    with pytest.raises(ValueError, match="steps with precondition_frequency=10, as at its first"):
        interop.to_optax(model, optimizer, like=LIKE)


@pytest.mark.parametrize(
    ("in_flax", "in_torch", "message"),
    [
        (dict(precondition_1d=True), {}, "no place for gram of bias"),
        ({}, dict(precondition_1d=True), r"GG_0 of bias: bias.0 must have shape"),
    ],
)
def test_matrices_on_one_side_alone_are_refused(in_flax, in_torch, message):
    _, params, state = moves.native(optax_ext.soap(**in_flax), steps=0)
    model = small.linear()
    with pytest.raises(ValueError, match=message):
        interop.to_torch(params, state, model, torch_ref.SOAP(model.parameters(), **in_torch))
