"""What the sources offer besides a plain step: attributes, functions and ways of being called."""

import copy
import math
import pickle

import prodigyopt
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.optim import lr_scheduler

import torch_ref
from tests.torch_ref.problem import (
    OPTIMIZERS,
    assert_equal,
    assert_same_path,
    bowl,
    make_params,
    params_of,
    train,
)


def set_gradients(optimizer, step=0):
    for param in params_of(optimizer):
        param.grad = bowl(param, step)


def test_xadam_takes_a_closure_or_none_in_first_place():
    optimizer = OPTIMIZERS["xadam"](make_params())
    set_gradients(optimizer)
    assert optimizer.step(None) == 1
    assert optimizer.step(lambda: set_gradients(optimizer, 1)) == 1 - 1 / 40
    assert_equal(params_of(optimizer), train(OPTIMIZERS["xadam"](make_params()), range(2)))
    with pytest.raises(TypeError, match="step takes one closure"):
        optimizer.step(print, closure=print)


def test_xadam_takes_a_fractional_length():
    optimizer = torch_ref.XAdam(make_params(), lr=0.1, t_total=2.5, warmup=0.5)
    assert [optimizer.step() for _ in range(6)] == pytest.approx([0, 0.8, 0.2, 0.4, 0.4, 0])


@pytest.mark.parametrize(
    ("given", "shown"), [(None, ""), ("", ""), ("Adam", "adam"), ("AdMax", "admax")]
)
def test_xadam_s_opt_type_can_be_read_and_set(given, shown):
    built = torch_ref.XAdam(make_params(), lr=0.1, opt_type=given)
    changed = torch_ref.XAdam(make_params(), lr=0.1, opt_type="" if shown == "admax" else "admax")
    changed.opt_type = given
    assert built.opt_type == changed.opt_type == pickle.loads(pickle.dumps(built)).opt_type == shown
    assert_equal(train(changed, range(2)), train(built, range(2)))
    built.load_state_dict(torch_ref.XAdam(make_params(), lr=0.1, opt_type="admax").state_dict())
    assert built.opt_type == "admax"


def test_xadam_s_helpers_add_up_to_an_unclipped_step():
    options = dict(lr=0.1, t_total=20, warmup=0.1, with_radam=True, b2=0.9)
    whole = torch_ref.XAdam(make_params(), max_grad_norm=-1, **options)
    parts = torch_ref.XAdam(make_params(), max_grad_norm=1e-3, **options)
    group = parts.param_groups[0]
    first = group["params"][0]
    zeros = torch.zeros_like(first)
    assert_equal(parts.get_state(first), {"step": 0, "next_m": zeros, "next_v": zeros})
    for step in range(8):
        set_gradients(whole, step)
        set_gradients(parts, step)
        assert whole.step(4, 0.5) == parts.get_group_lr_sch(group, step)
        for param in group["params"]:
            parts.update_param(group, param, 4, 0.5)
    assert_same_path(params_of(parts), params_of(whole), make_params(), 0)
    assert (whole.last_grad_scale, parts.get_state(first)["step"]) == (4, 8)
    assert parts.get_group_lr_sch(group | {"t_total": -1}, 7) == 1


def test_xadam_s_step_follows_the_global_step_and_not_update_param():
    class Overridden(torch_ref.XAdam):
        def update_param(self, *args):
            raise AssertionError

    late = Overridden(make_params(), lr=0.1, t_total=4)
    train(late, range(2), lambda *_: None)
    assert_equal(train(late, [0]), train(torch_ref.XAdam(make_params(), lr=0.05), [0]))


@pytest.mark.parametrize(
    ("eps_mode", "moment", "direction"),
    [
        (0, 4.75, 3 / math.sqrt(4.75 + 0.5)),
        (1, 4.75, 3 / (math.sqrt(4.75) + 0.5)),
        (2, 4.75, 3),
        (17, 4, 3 / (4 + 0.5)),
        (18, 4, 3 / (4 + 0.5)),
    ],
)
def test_functional_adamw_follows_its_formulas(eps_mode, moment, direction):
    p, out, m, v, g = (torch.tensor([x], dtype=torch.float64) for x in (3, 0, 2, 1, 8))
    torch_ref.adamw(p, out, m, v, g, 0.1, 0.5, 0.75, 0.5, 2, 1, eps_mode, 3.0, 0.25)
    wanted = 3 - 0.3 * (direction + 0.25 * 3)
    assert [x.item() for x in (p, out, m, v, g)] == pytest.approx([wanted, wanted, 3, moment, 8])
    torch_ref.adamw(p, torch.tensor([]), m, v, g, 0.1, 0.5, 0.75, 0.5, 1, 2)
    with pytest.raises(ValueError, match="eps_mode must be 0, 1 or 2"):
        torch_ref.adamw(p, None, m, v, g, 0.1, 0.5, 0.75, 0.5, 1, 2, eps_mode=3)


def test_functional_sophia_takes_capturable_after_the_lists():
    options = dict(beta1=0.5, beta2=0.5, rho=0.25, lr=1.0, weight_decay=0.0)
    p, m, n, one = torch.zeros(1), torch.zeros(1), torch.zeros(()), torch.ones(1)
    torch_ref.sophia([p], [one], [m], [one], [n], True, **options)
    torch_ref.sophia([p], [one], [m], [one], [n], capturable=False, **options)
    assert (p.item(), n.item()) == (-0.5, 2)


def test_prodigy_has_every_public_attribute_of_prodigyopt_s():
    theirs, ours = (kind(make_params(), d0=0.5) for kind in (prodigyopt.Prodigy, torch_ref.Prodigy))
    assert {name for name in dir(theirs) if not name.startswith("_")} <= set(dir(ours))
    for name in ("d0", "supports_flat_params", "supports_memory_efficient_fp16"):
        assert getattr(ours, name) == getattr(theirs, name)


def test_what_is_left_out_of_the_sources():
    for option in ("use_triton", "decoupled_weight_decay"):
        with pytest.raises(TypeError, match=option):
            torch_ref.Lion(make_params(), **{option: True})
    assert not {"sophiag", "warmup_linear"} & set(dir(torch_ref))


def test_adamw_scale_is_an_adamw_whose_scaling_can_be_switched_off():
    params = make_params()
    optimizer = torch_ref.AdamWScale(params[:2])
    assert isinstance(optimizer, torch.optim.AdamW)
    assert optimizer.scale_lr is True
    optimizer.scale_lr = False
    optimizer.add_param_group({"params": params[2:]})
    assert copy.deepcopy(optimizer).scale_lr is False
    expected = train(torch.optim.AdamW(make_params()), range(3))
    assert_same_path(train(optimizer, range(3)), expected, make_params())
    with pytest.raises(TypeError, match="scale_lr must be True or False"):
        optimizer.scale_lr = "no"


@pytest.mark.parametrize("name", ["adamw_scale", "sam", "lion", "sophia_g", "adafactor_bv"])
@pytest.mark.parametrize("foreach", [False, True])
def test_a_group_may_span_two_devices(name, foreach):
    # These tensors have a device and no data, so mixing devices raises as it would with two GPUs.
    with FakeTensorMode():
        params = [torch.ones(3, 3, device=device) for device in ("meta", "cpu")]
        optimizer = OPTIMIZERS[name](params, foreach=foreach)
        optimizer.param_groups[0]["lr"] = torch.ones((), device="meta")

        def backward():
            for param in params:
                param.grad = torch.ones_like(param)

        for _ in range(2):
            backward()
            optimizer.step(backward)
    assert [optimizer.state[p]["exp_avg"].device.type for p in params] == ["meta", "cpu"]


CONFIG = dict(warmup_steps=4, total_steps=14, lr_scheduler_kwargs=dict(eta_min=0.01, power=2.0))
DECAYS = {
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 10, 0.01),
    "linear": lambda optimizer: lr_scheduler.LinearLR(optimizer, 1.0, 0.1, 10),
    "polynomial": lambda optimizer: lr_scheduler.PolynomialLR(optimizer, 10, 2.0),
}


def scheduled(name, rate=1.0):
    optimizer = torch.optim.SGD(make_params(), lr=rate)
    return torch_ref.get_scheduler(optimizer, dict(CONFIG, lr_scheduler=name))


def rates(scheduler, steps, cut_at=None):
    group, found = scheduler.optimizer.param_groups[0], []
    for step in steps:
        if step == cut_at:
            group["lr"] /= 10
        found.append(float(group["lr"]))
        scheduler.optimizer.step()
        scheduler.step()
    return found


@pytest.mark.parametrize("cut_at", [2, 4, 7, 14])
@pytest.mark.parametrize("name", DECAYS)
def test_a_rate_cut_by_hand_is_carried_on_as_by_pytorch_s_schedulers(name, cut_at):
    optimizer = torch.optim.SGD(make_params(), lr=1.0)
    stages = [lr_scheduler.LinearLR(optimizer, 1e-8, 1.0, 4), DECAYS[name](optimizer)]
    expected = rates(lr_scheduler.SequentialLR(optimizer, stages, [4]), range(18), cut_at)
    assert rates(scheduled(name), range(18), cut_at) == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("kind", [float, torch.tensor])
def test_a_constant_rate_keeps_a_cut_from_its_warm_up(kind):
    found = rates(scheduled("constant", kind(1.0)), range(7), cut_at=2)
    assert found[1:] == pytest.approx([0.25, 0.05, 0.075, 0.1, 0.1, 0.1])


@pytest.mark.parametrize("order", ["optimizer first", "scheduler first", "scheduler made later"])
def test_a_cut_survives_a_checkpoint(order):
    original, resumed = scheduled("cosine"), scheduled("cosine")
    rates(original, range(8), cut_at=6)
    if order == "scheduler first":
        resumed.load_state_dict(original.state_dict())
    resumed.optimizer.load_state_dict(original.optimizer.state_dict())
    if order == "scheduler made later":
        resumed = torch_ref.get_scheduler(resumed.optimizer, dict(CONFIG, lr_scheduler="cosine"))
    if order != "scheduler first":
        resumed.load_state_dict(original.state_dict())
    assert rates(resumed, range(8, 13), cut_at=8) == rates(original, range(8, 13), cut_at=8)


@pytest.mark.parametrize("seek", ["by stepping", "by last_epoch"])
def test_a_loaded_rate_is_not_taken_for_a_cut(seek):
    original, resumed = scheduled("linear"), scheduled("linear")
    rates(original, range(2))
    resumed.optimizer.load_state_dict(original.optimizer.state_dict())
    if seek == "by stepping":
        rates(resumed, range(2))
    else:
        resumed.last_epoch = 2
    assert rates(resumed, range(4)) == rates(original, range(4))


@pytest.mark.parametrize("cut_at", [None, 6])
def test_new_base_rates_move_the_curve_once(cut_at):
    scheduler = scheduled("linear")
    rates(scheduler, range(6))
    scheduler.base_lrs = [0.1]
    expected = rates(scheduled("linear", 0.1), range(10))[7:]
    assert rates(scheduler, range(6, 10), cut_at)[1:] == pytest.approx(expected)
