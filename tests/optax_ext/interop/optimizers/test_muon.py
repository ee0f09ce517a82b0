"""What is particular to moving a Muon: Flax's own layouts, and the classes of its sources."""

from functools import partial

import jax
import muon as source
import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import optax_ext
import torch_ref
from benchmarks.timm_files import from_timm
from optax_ext import interop
from tests.optax_ext.interop import small
from tests.optax_ext.interop.network import uses_layout, weights

pytestmark = pytest.mark.usefixtures("x64")
TIMM = from_timm("optim.muon", "Muon")


@pytest.mark.slow
def test_a_run_begun_in_flax_goes_to_pytorch_and_is_saved(tmp_path):
    """NorMuon's means must follow split heads, a convolution, and a Linear after a Flatten."""
    layers = dict(conv=nn.Conv2d(2, 3, 2), query=nn.Linear(4, 6), flat=nn.Linear(12, 13))
    model = nn.ModuleDict(layers | {"head": nn.Linear(13, 5)}).double()
    like = small.shapes(
        conv=dict(kernel=(2, 2, 2, 3), bias=(3,)),
        query=dict(kernel=(4, 2, 3), bias=(2, 3)),
        flat=dict(kernel=(12, 13), bias=(13,)),
        head=dict(kernel=(13, 5), bias=(5,)),
    )
    mapping = {"layouts": {"flat.weight": interop.Layout((2, 3, 1, 0), unflatten=(13, 3, 2, 2))}}
    options = dict(normuon_beta=0.9, weight_decay=0.1, ns_dtype="float32")
    tx, params = optax_ext.muon(**options), interop.to_optax(model, like=like, **mapping).params
    native = interop.Run(params=params, tx=tx, opt_state=tx.init(params), buffers={}, step=0)
    optimizer = torch_ref.Muon(model, **options)
    interop.to_torch(*small.go_on(native, range(3)), model, optimizer, tx=tx, **mapping)

    run = interop.to_optax(model, optimizer, like=like, **mapping)
    assert not uses_layout(run.opt_state)
    run.save(tmp_path / "run")
    loaded = optax_ext.load_run(tmp_path / "run", like=run.params)
    small.train(model, optimizer, None, range(3, 6))
    wanted = small.go_on(native, range(6))[0]
    in_torch = interop.to_optax(model, like=like, **mapping).params
    for found in small.go_on(loaded, range(3, 6))[0], in_torch:
        jax.tree.map(partial(np.testing.assert_allclose, rtol=0, atol=1e-12), found, wanted)


@pytest.fixture
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def aux(params):
    return source.MuonWithAuxAdam([dict(params=params, use_muon=True)])


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        source.SingleDeviceMuon,
        source.Muon,
        aux,
        partial(TIMM, ns_coefficients="polar_express", adjust_lr_fn="rms_to_rms", nesterov=True),
    ],
)
def test_each_source_s_class_goes_on_with_a_long_matrix(make, one_rank):
    model = small.linear(8, 40)
    model.bias.requires_grad_(False)
    optimizer = make([model.weight])
    small.train(model, optimizer, None, range(3))
    run, before = interop.to_optax(model, optimizer, like=small.like(8, 40)), weights(model)
    interop.to_torch(run.params, run.opt_state, model, optimizer, tx=run.tx)
    np.testing.assert_equal(weights(model), before)
    small.train(model, optimizer, None, range(3, 6))
    found, wanted = small.go_on(run, range(3, 6))[0]["kernel"].T, weights(model)["weight"]
    error = np.linalg.norm(found - wanted) / np.linalg.norm(wanted - before["weight"])
    assert error < 0.1  # Both round to bfloat16, in different places.


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (partial(TIMM, algo="adamuon"), "uses algo='adamuon'"),
        (partial(TIMM, scale_eps=True), "uses scale_eps=True"),
        (partial(TIMM, conv_mode="batched"), "uses conv_mode='batched'"),
        (partial(TIMM, nesterov=True), "uses NAdamW"),
        (source.Muon, "gather the ranks' states into a SingleDeviceMuon"),
    ],
)
def test_what_ours_lacks_is_refused(make, message):
    model = nn.Conv2d(4, 4, 2, dtype=torch.float64)
    optimizer = make(list(model.parameters()))
    assert message in small.refusal(lambda: interop.to_optax(model, optimizer), model, optimizer)
