"""Behaviour that belongs to one optimizer, and the departures that only PyTorch has."""

import copy
import inspect
import math

import pytest
import torch

import torch_ref
from tests.torch_ref.problem import (
    OPTIMIZERS,
    assert_equal,
    assert_same_path,
    bowl,
    make_params,
    train,
)

SOPHIA = "lr=0.0001, betas=(0.965, 0.99), rho=0.04, weight_decay=0.1, maximize=False, "
SIGNATURES = {
    "Lion": "lr=0.0001, betas=(0.9, 0.99), weight_decay=0.0, maximize=False, foreach=None",
    "Sophia": SOPHIA + "capturable=False, bs=5120, foreach=None",
    "SophiaG": SOPHIA + "capturable=False, bs=5120, foreach=None",
    "AdafactorBigVision": "lr=1.0, min_dim_size_to_factor=16, decay_rate=0.8, decay_offset=0, "
    "beta2_cap=0.999, momentum=0.9, momentum_dtype=torch.bfloat16, eps=None, weight_decay=0.0, "
    "clipping_threshold=None, unscaled_wd=False, caution=False, foreach=False, legacy=False",
    "XAdam": "lr, warmup=-1, t_total=-1, schedule='warmup_linear', b1=0.9, b2=0.999, e=1e-08, "
    "weight_decay_rate=0.01, lr_ends=0.0, max_grad_norm=1.0, with_radam=False, radam_th=4, "
    "opt_type=None, rank=-1, foreach=None",
    "AdamWScale": "lr=0.001, betas=(0.9, 0.999), eps=1e-08, weight_decay=0.01, amsgrad=False, "
    "maximize=False, foreach=None, capturable=False, differentiable=False, fused=None, "
    "scale_lr=True, compound=False",
    "SAM": "base_optimizer, rho=0.05, adaptive=False, base_kwargs",
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_arguments_are_in_the_source_s_order(name):
    arguments = list(inspect.signature(getattr(torch_ref, name)).parameters.values())[1:]
    found = [a.name if a.default is a.empty else f"{a.name}={a.default!r}" for a in arguments]
    added = "" if name == "SAM" else ", rounding='stochastic'"
    assert ", ".join(found) == SIGNATURES[name] + added


def test_functional_lion_equals_the_class():
    params, moments = make_params(), [torch.zeros_like(p) for p in make_params()]
    options = dict(beta1=0.9, beta2=0.99, lr=0.02, weight_decay=0.1, maximize=True)
    for step in range(4):
        torch_ref.lion(params, [bowl(p, step) for p in params], moments, **options)
    assert_equal(params, train(OPTIMIZERS["lion"](make_params(), maximize=True), range(4)))
    with pytest.raises(ValueError, match="exp_avgs must have 4 entries, got 1"):
        torch_ref.lion(params, params, moments[:1], **options)
    with pytest.raises(ValueError, match=r"beta2 must be a number in \[0, 1\), got 1"):
        torch_ref.lion(params, params, moments, **options | {"beta2": 1})


def test_functional_sophia_equals_the_class():
    optimizer = OPTIMIZERS["sophia"](make_params(), maximize=True)
    params = train(optimizer, [0])
    states = copy.deepcopy(list(optimizer.state.values()))
    lists = [[state[key] for state in states] for key in ("exp_avg", "hessian", "step")]
    options = dict(beta1=0.965, beta2=0.99, rho=3.0, lr=0.02, weight_decay=0.1, maximize=True)
    torch_ref.sophia(params, [bowl(p, 1) for p in params], *lists, **options)
    assert_equal(params, train(optimizer, [1]))
    with pytest.raises(TypeError, match="state_steps must be one-element tensors"):
        torch_ref.sophia(params, params, *lists[:2], [1] * 4, **options)


@pytest.mark.parametrize("name", ["sophia", "sophia_g", "sam_sophia_g"])
@pytest.mark.parametrize("bad", [math.nan, math.inf, 1e200])
def test_a_non_finite_estimate_leaves_every_hessian_alone_and_is_counted(name, bad):
    params = make_params()
    optimizer = OPTIMIZERS[name]([{"params": params[:2]}, {"params": params[2:]}])
    train(optimizer, [0])
    before = copy.deepcopy(optimizer.state_dict()["state"])
    params[2].grad[3] = bad
    optimizer.update_hessian()
    assert_equal(optimizer.state_dict()["state"], before)
    train(optimizer, [2])
    assert not torch.equal(optimizer.state[params[0]]["hessian"], before[0]["hessian"])
    assert [group["skipped_estimates"] for group in optimizer.state_dict()["param_groups"]] == [
        1,
        1,
    ]


def test_sophia_g_s_step_takes_a_batch_size():
    def run(step_options, **options):
        optimizer = torch_ref.SophiaG(make_params(), **options)
        train(optimizer, [0], lambda p, _: torch.zeros_like(p))
        for param in optimizer.state:
            param.grad = bowl(param, 0)
        optimizer.update_hessian()
        optimizer.step(**step_options)
        return list(optimizer.state)

    assert_equal(run({"bs": 700}), run({}, bs=700))
    assert_equal(run({"bs": 5120}, bs=700), run({}))
    assert not torch.equal(run({"bs": 700})[0], run({})[0])
    with pytest.raises(ValueError, match="bs must be a finite number > 0, got 0"):
        run({"bs": 0})


def test_prodigy_freezes_a_group_and_ignores_it():
    params = make_params()
    optimizer = OPTIMIZERS["prodigy"]([{"params": params[:2]}, {"params": params[2:]}])
    middle = train(optimizer, range(3))
    alone = copy.deepcopy(optimizer)
    optimizer.param_groups[1]["lr"] = 0
    expected = train(alone, range(3, 6), lambda p, t: bowl(p, t) if p.ndim == 2 else None)
    assert_equal(train(optimizer, range(3, 6)), expected)
    assert_equal(params[2:], middle[2:])


def test_prodigy_refuses_two_rates_before_anything_changes():
    params = make_params()
    optimizer = torch_ref.Prodigy([{"params": params[:2]}, {"params": params[2:], "lr": 0.5}])
    with pytest.raises(ValueError, match=r"lr must be the same in every group.*\[1.0, 0.5\]"):
        train(optimizer, [0])
    assert not optimizer.state
    assert_equal(params, make_params())


def test_prodigy_s_coupled_decay_leaves_the_gradient_alone_and_prints_nothing(capsys):
    for decouple in (False, True):
        params = make_params()
        train(torch_ref.Prodigy(params, weight_decay=0.1, decouple=decouple), [0])
        assert_equal([p.grad for p in params], [bowl(p, 0) for p in make_params()])
    assert capsys.readouterr() == ("", "")


def test_prodigy_s_k_counts_only_steps_that_were_taken():
    optimizer = torch_ref.Prodigy(make_params(), betas=(0.0, 0.9))
    group = optimizer.param_groups[0]
    train(optimizer, [0], lambda p, _: torch.zeros_like(p))
    group["lr"] = 0.0
    train(optimizer, [1])
    group["lr"] = 1.0
    train(optimizer, [2])
    state = optimizer.state[group["params"][0]]
    assert (group["k"], state["step"]) == (1, 1)
    assert state.keys() == {"step", "s", "p0", "exp_avg_sq"}


ADAFACTOR_OPTIONS = dict(
    lr=0.3,
    min_dim_size_to_factor=3,
    decay_rate=0.5,
    decay_offset=2,
    beta2_cap=0.2,
    momentum=None,
    momentum_dtype="float16",
    eps=1e-3,
    weight_decay=0.3,
    clipping_threshold=0.5,
    unscaled_wd=True,
    caution=True,
)


@pytest.mark.parametrize("option", ADAFACTOR_OPTIONS)
def test_adafactor_takes_every_option_per_group(option):
    def run(group, **options):
        options = {"lr": 0.1, "weight_decay": 0.1} | options
        groups = [{"params": make_params()} | group]
        return train(torch_ref.AdafactorBigVision(groups, **options), range(5))

    change = {option: ADAFACTOR_OPTIONS[option]}
    assert_equal(run(change), run({}, **change))
    assert not torch.equal(run(change)[0], run({})[0])


def test_adafactor_keeps_a_zero_row_finite_beside_huge_gradients():
    grad = torch.full((20, 30), 1e15)
    grad[3], grad[:, 5] = 0, 0
    optimizer = torch_ref.AdafactorBigVision(make_params(torch.float32, [grad.shape]))
    assert train(optimizer, range(3), lambda *_: grad)[0].isfinite().all()


@pytest.mark.parametrize(("legacy", "equal"), [(False, True), (True, False)])
def test_adafactor_commutes_with_transposing_unless_legacy(legacy, equal):
    grad = bowl(torch.zeros(30, 20, dtype=torch.float64), 0) * torch.arange(1, 31)[:, None]

    def update(grad):
        params = [torch.nn.Parameter(torch.zeros_like(grad))]
        optimizer = torch_ref.AdafactorBigVision(params, momentum=None, legacy=legacy)
        return train(optimizer, [0], lambda *_: grad)[0]

    assert torch.allclose(update(grad), update(grad.T).T, rtol=1e-12) == equal


def test_adafactor_decides_eps_for_each_leaf():
    params = [make_params(torch.float16)[2], make_params(torch.float32)[2]]
    optimizer = torch_ref.AdafactorBigVision(params)
    train(optimizer, [0], lambda p, _: torch.zeros_like(p))
    floors = [optimizer.state[p]["exp_avg_sq"][0].item() for p in params]
    assert floors == pytest.approx([1e-7, 1e-30], rel=1e-6, abs=0)


def test_xadam_s_scales_and_returned_factor():
    scaled = torch_ref.XAdam(make_params(), lr=0.1, t_total=4, warmup=0.5)
    plain = torch_ref.XAdam(make_params(), lr=0.2, t_total=4, warmup=0.5)
    factors = []
    for step in range(5):
        for param in scaled.param_groups[0]["params"]:
            param.grad = 8 * bowl(param, step)
        factors.append(scaled.step(8, 2))
        assert_equal(scaled.param_groups[0]["params"], train(plain, [step]))
    assert factors == [0.0, 0.5, 0.5, 0.25, 0.0]
    assert scaled.param_groups[0]["global_step"] == 5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((0,), "grad_scale must be a finite number > 0, got 0"),
        ((1, math.nan), "lr_scale must be a finite number >= 0, got nan"),
        (("2",), "grad_scale must be a finite number > 0, got '2'"),
    ],
)
def test_xadam_refuses_bad_step_arguments(arguments, message):
    optimizer = torch_ref.XAdam(make_params(), lr=0.1)
    with pytest.raises((TypeError, ValueError), match=message):
        optimizer.step(*arguments)
    assert not optimizer.state


def test_xadam_copies_to_out_data():
    params = make_params()
    params[0].out_data = torch.zeros(5, 4, dtype=torch.float16)
    params[1].out_data = None
    assert_equal(params[0].out_data, train(OPTIMIZERS["xadam"](params), [0])[0].half())


def test_xadam_needs_no_rank_and_no_process_group():
    expected = train(torch_ref.XAdam(make_params(), lr=0.1), range(2))
    for group, rank in [({}, 3), ({"rank": 3}, -1), ({"rank": 0}, 0)]:
        optimizer = torch_ref.XAdam([{"params": make_params()} | group], lr=0.1, rank=rank)
        assert_equal(train(copy.deepcopy(optimizer), range(2)), expected)


@pytest.mark.parametrize(
    ("owner", "rank", "message"),
    [(1, 0, "below the number of processes, 1, got 1"), (0, 1, "this process's rank, 0")],
)
def test_xadam_refuses_a_rank_that_does_not_exist(owner, rank, message):
    optimizer = torch_ref.XAdam([{"params": make_params(), "rank": owner}], lr=0.1, rank=rank)
    with pytest.raises(ValueError, match=message):
        train(optimizer, [0])


def test_xadam_s_default_warmup_is_none():
    optimizer = torch_ref.XAdam(make_params(), lr=0.1, t_total=4, schedule="warmup_linear_shift")
    assert [optimizer.step() for _ in range(3)] == [1.0, 0.75, 0.5]


def test_xadam_refuses_a_warmup_without_a_length():
    with pytest.raises(ValueError, match=r"warmup=0.1 needs t_total > 0, got t_total=-1"):
        torch_ref.XAdam(make_params(), lr=0.1, warmup=0.1)


def test_adamw_scale_leaves_the_group_s_rate_alone():
    for compound in (False, True):
        optimizer = torch_ref.AdamWScale(make_params(), lr=0.1, compound=compound)
        train(optimizer, range(3))
        assert optimizer.param_groups[0]["lr"] == 0.1


def test_adamw_scale_takes_each_group_s_norm_after_the_closure():
    params = [torch.nn.Parameter(torch.tensor(x, dtype=torch.float64)) for x in (0.0, 4.0, 99.0)]
    groups = [{"params": params[:1]}, {"params": params[1:]}]
    optimizer = torch_ref.AdamWScale(groups, lr=1.0, eps=0.0, weight_decay=0.0)

    def closure():
        params[0].data.fill_(2.0)
        (params[0] + params[1]).backward()

    optimizer.step(closure)
    assert [p.item() for p in params] == pytest.approx([2 - 1 / 2, 4 - 1 / 4, 99])


@pytest.mark.parametrize("options", [{}, {"amsgrad": True}, {"compound": True}], ids=str)
def test_adamw_scale_is_differentiable_on_request(options):
    def two_steps(start, grad):
        param = start.clone()
        optimizer = torch_ref.AdamWScale([param], lr=0.1, differentiable=True, **options)
        for factor in (1.0, -0.01):
            param.grad = factor * grad
            optimizer.step()
        return param

    start, grad = (p.detach().add(2).requires_grad_() for p in make_params(shapes=[(3,), (3,)]))
    assert torch.autograd.gradcheck(two_steps, (start, grad))


def test_adamw_scale_without_scaling_is_adamw():
    betas = (torch.tensor(0.8, dtype=torch.float64), torch.tensor(0.9, dtype=torch.float64))
    options = dict(lr=0.1, betas=betas, amsgrad=True, maximize=True)
    ours = train(torch_ref.AdamWScale(make_params(), scale_lr=False, **options), range(9))
    theirs = train(torch.optim.AdamW(make_params(), **options | {"betas": (0.8, 0.9)}), range(9))
    assert_same_path(ours, theirs, make_params())
