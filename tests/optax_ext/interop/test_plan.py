"""The plan that both directions start from."""

import pytest
import torch
from torch import optim

from optax_ext import interop
from optax_ext.interop._links import map_model
from optax_ext.interop._plan import make_plans
from optax_ext.interop._problems import Problems
from tests.optax_ext.interop import small
from tests.optax_ext.interop.setups import SETUPS

pytestmark = pytest.mark.usefixtures("x64")


def planned(model, *optimizers):
    problems = Problems()
    mapping = map_model(model, small.like(), None, problems)
    return make_plans(mapping, [(*x, None) for x in optimizers], problems), problems


def test_a_plan_takes_any_number_of_optimizers():
    model = small.linear()
    assert planned(model) == ([], [])

    muon, adamw = optim.Muon([model.weight]), optim.AdamW([model.bias])
    plans, problems = planned(model, (muon, optim.lr_scheduler.StepLR(muon, 1)), (adamw, None))
    found = [(each.adapter.optimizer, each.members[0][0].name) for each in plans]
    assert (found, problems) == ([(muon, "weight"), (adamw, "bias")], [])
    assert "twice" in planned(model, (adamw, None), (optim.SGD([model.bias]), None))[1][0]


@pytest.mark.parametrize("name", SETUPS)
def test_an_option_that_no_adapter_knows_is_refused(name):
    """As when a new PyTorch gives the class one more."""
    model, optimizer, scheduler = objects = SETUPS[name].make()
    for options in (optimizer.defaults, *optimizer.param_groups):
        options["cautious"] = True
    text = small.refusal(lambda: interop.to_optax(model, optimizer, scheduler=scheduler), *objects)
    assert "has cautious, an option that is not known here" in text


def test_it_is_refused_on_the_way_back_too():
    model = small.linear()
    optimizer = optim.Adam(model.parameters())
    run = interop.to_optax(model, optimizer)
    optimizer.defaults["cautious"] = True
    back = lambda: interop.to_torch(run.params, run.opt_state, model, optimizer, tx=run.tx)  # noqa: E731
    assert "has cautious" in small.refusal(back, model, optimizer)


def test_a_label_on_a_group_is_no_option():
    model = small.linear()
    optimizer = torch.optim.Adam([{"params": model.named_parameters(), "name": "all", "depth": 2}])
    optimizer.param_groups[0]["mask"] = torch.ones(3)
    run = interop.to_optax(model, optimizer)
    interop.to_torch(run.params, run.opt_state, model, optimizer, tx=run.tx)
    assert small.drift(run, model, optimizer, None, range(3)) < 1e-12
