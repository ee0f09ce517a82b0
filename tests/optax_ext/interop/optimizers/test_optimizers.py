"""Every optimizer goes on in Flax as it does in PyTorch, and comes back."""

import re

import jax
import numpy as np
import pytest
import torch

import torch_ref
from optax_ext import interop, torch_optim
from optax_ext._runs._description import FUNCTIONS
from optax_ext.interop._optimizers import ADAPTERS
from optax_ext.interop._schedulers._closed_forms import CLOSED_FORMS
from tests.optax_ext.interop import network as net
from tests.optax_ext.interop.setups import SETUPS, SIBLINGS

pytestmark = pytest.mark.usefixtures("x64")
# These only vary a quick case's options or field names, so their long runs are slow tests.
VARIANTS = {f"torch_optim.{x}" for x in ("adam", "adamax", "radam", "rmsprop", "adadelta")}
VARIANTS |= {"sophia", "xadam_one_part", "adafactor_bv_legacy", "prodigyopt_two_decays"}
VARIANTS |= {"prodigy_two_coupled_decays", "schedule_free_sgd", "timm_cautious_lion"}
VARIANTS |= {"schedulefree_adamw", "schedulefree_sgd", "muon", "muon_optimizer", "timm_muon"}


@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=pytest.mark.slow if x in VARIANTS else ()) for x in SETUPS | SIBLINGS],
)
def test_a_moved_run_goes_on_and_comes_back(name):
    setup = (SETUPS | SIBLINGS)[name]
    model, optimizer, scheduler = stayed = setup.make()
    net.train_torch(*stayed, range(30))
    before, start = net.snapshot(*stayed), net.weights(model)

    timing = dict(scheduler=scheduler, steps_per_epoch=1, trial=False)
    run = interop.to_optax(model, optimizer, like=net.abstract()[1], **timing)
    assert net.snapshot(*stayed) == before
    assert run.step == 30
    assert net.uses_layout(run.opt_state) == setup.move.in_layout
    types = jax.tree.map(lambda x: (x.shape, x.dtype), run.opt_state)
    fresh = jax.eval_shape(run.tx.init, run.params)
    assert types == jax.tree.map(lambda x: (x.shape, x.dtype), fresh)

    back = setup.make(seed=1)
    interop.to_torch(
        run.params,
        run.opt_state,
        *back[:2],
        scheduler=back[2],
        steps_per_epoch=1,
        trial=False,
        tx=run.tx,
    )
    if name == "prodigy_frozen_group":  # Its state is blank, and the next step makes it again.
        for param in optimizer.param_groups[1]["params"]:
            assert optimizer.state.pop(param)["step"] == 0
    assert net.snapshot(*back) == net.snapshot(*stayed)

    net.train_torch(*stayed, range(30, 60))
    params, state = net.train_flax(
        run.tx,
        run.params,
        run.opt_state,
        range(30, 60),
        sam=isinstance(optimizer, torch_ref.SAM),
        hessian=hasattr(optimizer, "update_hessian"),
    )
    error = net.error(net.as_weights(params), net.weights(model), start)
    print(f"{name}: {error:.0e}")
    assert error <= setup.bound
    assert not np.array_equal(net.weights(model)["square.weight"], start["square.weight"])

    interop.to_torch(
        params, state, *back[:2], scheduler=back[2], steps_per_epoch=1, trial=False, tx=run.tx
    )
    net.train_torch(*stayed, range(60, 65))
    net.train_torch(*back, range(60, 65))
    assert net.error(net.weights(back[0]), net.weights(model), start) <= setup.bound


@pytest.mark.slow
@pytest.mark.parametrize("name", SETUPS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_no_trial_raises_a_false_alarm(name, dtype, monkeypatch):
    monkeypatch.setattr(net.TorchNet, "double", lambda self: self.to(dtype))
    model, optimizer, scheduler = objects = SETUPS[name].make()
    net.train_torch(*objects, range(3))
    timing, before = dict(scheduler=scheduler, steps_per_epoch=1), net.weights(model, float)
    with jax.enable_x64(False):
        run = interop.to_optax(model, optimizer, like=net.abstract()[1], **timing)
        interop.to_torch(run.params, run.opt_state, model, optimizer, tx=run.tx, **timing)
    np.testing.assert_equal(net.weights(model, float), before)


def test_every_optimizer_has_a_setup():
    classes = {type(setup.make()[1]) for setup in (SETUPS | SIBLINGS).values()}
    tested = {f"{cls.__module__.partition('.')[0]}.{cls.__name__}" for cls in classes}
    in_float64 = [name for name in ADAPTERS if "torchao" not in name]  # See test_torchao.py.
    tested |= {"muon.Muon", "muon.MuonWithAuxAdam", "muon.SingleDeviceMuon"}  # See test_muon.py.
    tested |= {"soap.SOAP"}  # It is in no package: see test_soap.py.
    assert tested == {re.sub(r"\..*\.", ".", name) for name in in_float64} | {"torch_ref.SAM"}
    exported = (getattr(torch_ref, name) for name in torch_ref.__all__)
    assert {x for x in exported if isinstance(x, type)} <= classes
    twins = {x for n, x in vars(torch.optim).items() if n.lower() in torch_optim.__all__}
    assert {x for x in twins if isinstance(x, type)} <= classes


def test_a_saved_run_may_name_every_twin():
    wanted = {adapter.factory for adapter in ADAPTERS.values()}
    wanted |= {x for name, x in vars(torch_optim).items() if name.endswith(("_lr", "_momentum"))}
    assert set(filter(callable, wanted)) <= set(FUNCTIONS.values())


def test_every_twin_of_a_scheduler_has_a_closed_form():
    def key(name):
        return name.rpartition(".")[2].replace("_", "").lower()

    classes = set(map(key, torch.optim.lr_scheduler.__all__))
    classes.remove("reducelronplateau")  # It has a state and no curve.
    assert set(map(key, torch_optim.__all__)) & classes == set(map(key, CLOSED_FORMS)) - {
        "lambdalr",
        "warmuplr",
    }
