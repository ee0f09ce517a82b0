"""`torch.distributed.checkpoint` in one process. test_distributed.py has it on two ranks."""

import copy
import pickle
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint import DefaultLoadPlanner

import torch_ref
from tests.torch_ref.problem import OPTIMIZERS, assert_equal, make_params, train
from tests.torch_ref.resuming import (
    BUILDERS,
    OPTIONS,
    PYTORCHS,
    assert_resumes,
    build,
    config,
    fit,
    load,
    save,
    state_of,
    weights,
)
from torch_ref._config._optimizers import CLASSES

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", BUILDERS)
def test_a_run_resumes_exactly(name, dtype, tmp_path):
    # On two ranks, every builder meets every kind of options.
    kinds = ["flat"] if dtype == torch.bfloat16 else OPTIONS if name in OPTIMIZERS else ["full"]
    assert_resumes(partial(build, name, dtype), tmp_path, kinds)


@pytest.mark.parametrize("name", CLASSES)
def test_a_config_s_optimizer_resumes_for_a_model_of_matrices_alone(name, tmp_path):
    def make(seed=0):
        torch.manual_seed(seed)
        model = nn.Linear(4, 3, bias=False)
        return model, config(name, **({"momentum": 0.9} if name == "sgd" else {}))(model)

    assert_resumes(make, tmp_path, ["flat", "full"])


@pytest.mark.parametrize("name", BUILDERS)
def test_saving_before_the_first_step_changes_nothing(name, tmp_path):
    run, unsaved, resumed = (build(name, torch.bfloat16, seed=seed) for seed in (0, 0, 1))
    load(resumed, save(run, tmp_path, {}), {})
    assert_equal(weights(run[0]), weights(unsaved[0]))
    expected = fit(*run, range(3))
    assert_equal(fit(*resumed, range(3)), expected)
    if name not in PYTORCHS:  # Those count the step that makes their state.
        assert_equal(fit(*unsaved, range(3)), expected)


@pytest.mark.parametrize(("keywords", "gradient"), [({}, 0.0), ({"closure": None}, 1.0)])
def test_a_loop_s_own_first_step_at_a_rate_of_zero_counts(keywords, gradient):
    param = make_params()[0]
    param.grad = torch.full_like(param, gradient)
    optimizer = torch_ref.AdamWScale([param], lr=0.0)
    optimizer.step(**keywords)
    assert optimizer.state[param]["step"] == 1
    with pytest.raises(TypeError, match="closure must be a function"):
        torch_ref.SAM([param], torch.optim.AdamW, lr=0.0).step(**keywords)


def test_prodigy_starts_from_weights_that_are_loaded_after_its_state_is_made():
    run, other = (build("prodigy", torch.float32, seed=seed) for seed in (0, 1))
    state_of(run, {})
    run[0].load_state_dict(other[0].state_dict())
    assert_equal(fit(*run, range(4)), fit(*other, range(4)))


@pytest.mark.parametrize("name", ["lion", "sophia_g", "adamw_scale"])
def test_a_folder_without_the_rounding_loads_as_a_partial_one(name, tmp_path):
    def forget(_, saved):
        for group in saved["param_groups"]:
            del group["rounding"]

    original, resumed = (build(name, torch.float32, seed=seed) for seed in (0, 1))
    fit(*original, range(3))
    original[1].register_state_dict_post_hook(forget)
    planner = DefaultLoadPlanner(allow_partial_load=True)
    load(resumed, save(original, tmp_path, OPTIONS["flat"]), OPTIONS["flat"], planner=planner)
    assert_equal(fit(*resumed, range(3, 5)), fit(*original, range(3, 5)))


def test_a_pickled_xadam_with_the_count_in_its_state_continues():
    original = OPTIMIZERS["xadam"](make_params())
    train(original, range(3))
    released = copy.deepcopy(original)
    released.state["global_step"] = released.param_groups[0].pop("global_step")
    unpickled = pickle.loads(pickle.dumps(released))
    assert_equal(train(unpickled, range(3, 6)), train(original, range(3, 6)))
    assert "global_step" not in unpickled.state


@pytest.mark.parametrize("name", ["muon", "adamw", "sam_adamw", "prodigy"])
def test_a_config_s_checkpoint_with_an_empty_group_continues(name):
    settings = dict(optimizer=name, lr=0.02, lr_scheduler="cosine", total_steps=9)

    def make(params):
        optimizer = torch_ref.get_optimizer(nn.ParameterList(params), settings)
        return optimizer, torch_ref.get_scheduler(optimizer, settings)

    def advance(optimizer, scheduler):
        for step in range(3):
            params = train(optimizer, [step])
            scheduler.step()
        return params

    original = make(make_params()[2:])
    resumed = make(advance(*original))
    saved, position = (copy.deepcopy(part.state_dict()) for part in original)
    saved["param_groups"].insert(0, saved["param_groups"][0] | {"params": [], "weight_decay": 9})
    position |= {key: position[key] * 2 for key in ("base_lrs", "_last_lr")}
    with pytest.raises(ValueError, match="delete those of groups that had no parameters"):
        resumed[1].load_state_dict(position | {"base_lrs": [0.5, 0.02]})
    resumed[1].load_state_dict(position)
    resumed[0].load_state_dict(saved)
    assert_equal(advance(*resumed), advance(*original))


@pytest.mark.parametrize("rank", [1, -1])
def test_xadam_refuses_a_checkpoint_that_lacks_another_rank_s_groups(rank):
    def make(rank):
        groups = [{"params": [param], "rank": i % 2} for i, param in enumerate(make_params())]
        return torch_ref.XAdam(groups, lr=0.1, rank=rank)

    first = make(0)
    for group in first.param_groups:
        group["global_step"] = 3
    make(0).load_state_dict(first.state_dict())
    with pytest.raises(ValueError, match="lacks the state of group 1, which rank 1 holds"):
        make(rank).load_state_dict(first.state_dict())
