"""A packed run takes the steps of the plain one, is saved, and goes back to PyTorch."""

import dataclasses

import equinox as eqx
import jax
import pytest
import torch
from torch import optim
from torch.optim import lr_scheduler

import optax_ext
import torch_ref
from optax_ext import interop
from tests.optax_ext.interop.network import snapshot
from tests.optax_ext.interop.setups import SETUPS
from tests.optax_ext.problem import assert_identical, assert_same_path, run

pytestmark = pytest.mark.usefixtures("x64")
QUICK = ("prodigy_two_coupled_decays", "torch_optim.adam")
TRIED = ("prodigy_two_coupled_decays", "torch_optim.adamw", "adafactor_bv", "sophia", "sam")


def make(setup, steps):
    torch.manual_seed(steps)
    model = torch.nn.ModuleList(torch.nn.Linear(5, 4, dtype=torch.float64) for _ in range(4))
    weights = [layer.weight for layer in model]
    groups = [{"params": weights[:2]}, {"params": weights[2:], **setup.move.second_group}]
    scheduler = setup.scheduler(optimizer := setup.optimizer_for(groups))

    def closure():
        for weight in weights:
            weight.grad = torch.sin(3 * weight.detach())

    for _ in range(steps):
        closure()
        optimizer.step(closure if isinstance(optimizer, torch_ref.SAM) else None)
        scheduler.step()
    return model, optimizer, scheduler


def assert_packs_and_goes_on(plain, tolerance=1e-9):
    packed = plain.packed()
    assert len(jax.tree.leaves(packed.opt_state)) < len(jax.tree.leaves(plain.opt_state))
    found, wanted = (run(x.tx, x.params, state=x.opt_state)[0] for x in (packed, plain))
    trees = ({k: x for k, x in t.items() if "weight" in k} for t in (found, wanted, plain.params))
    assert_same_path(*trees, tolerance)
    return packed


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in QUICK else pytest.mark.slow)
        for name in SETUPS
        if not name.startswith(("prodigy_frozen", "muon", "timm_muon", "soap"))  # None has a pack.
    ],
)
def test_a_packed_run_goes_on_and_comes_back(name):
    model, optimizer, scheduler = stayed = make(SETUPS[name], 4)
    plain = interop.to_optax(model, optimizer, scheduler=scheduler, steps_per_epoch=1, trial=False)
    packed = assert_packs_and_goes_on(plain, SETUPS[name].bound)
    back = make(SETUPS[name], 0)
    options = dict(scheduler=back[2], steps_per_epoch=1, tx=packed.tx, trial=name in TRIED)
    interop.to_torch(packed.params, packed.opt_state, *back[:2], **options)
    assert [x.tolist() for x in back[0].parameters()] == [x.tolist() for x in model.parameters()]
    assert snapshot(*back[1:]) == snapshot(*stayed[1:])


def test_a_packed_run_under_a_plateau_is_saved_and_loaded(tmp_path):
    setup = SETUPS["torch_optim.adamw"]._replace(scheduler=lr_scheduler.ReduceLROnPlateau)
    model, optimizer, scheduler = make(setup, 0)
    packed = assert_packs_and_goes_on(
        interop.to_optax(model, optimizer, scheduler=scheduler, trial=False)
    )
    params, state = run(packed.tx, packed.params, 1, packed.opt_state)
    dataclasses.replace(packed, params=params, opt_state=state).save(tmp_path / "run")
    loaded = optax_ext.load_run(tmp_path / "run", params)
    assert_identical(loaded.opt_state, state)
    assert_identical(loaded.packed().opt_state, state)


def test_a_run_in_an_equinox_module_is_packed():
    model, _, _ = make(SETUPS["lion"], 0)
    like = [eqx.nn.Linear(5, 4, key=jax.random.key(0)) for _ in model]
    moved = interop.to_optax(model, optim.Adam(model.parameters()), like=like, trial=False)
    packed = moved.packed()
    found, wanted = (run(x.tx, x.params, 1, x.opt_state)[0] for x in (packed, moved))
    assert len(packed.opt_state.mu.packs) == 2
    assert_same_path(found, wanted, moved.params)


def test_a_groups_label_named_pack_is_no_option():
    model = torch.nn.ModuleList(torch.nn.Linear(2, 2) for _ in range(2))
    optimizer = optim.Adam([{"params": model.parameters(), "pack": "encoder"}])
    assert "pack" not in repr(interop.to_optax(model, optimizer, trial=False))


def test_a_run_without_its_own_tx_is_refused():
    model = torch.nn.Linear(2, 2)
    with pytest.raises(ValueError, match="cannot be packed, because it has no tx"):
        interop.to_optax(model).packed()
    moved = interop.to_optax(model, optim.Adam(model.parameters()), trial=False)
    with pytest.raises(ValueError, match="not the one that it came with"):
        dataclasses.replace(moved, tx=optax_ext.lion()).packed()
