"""Stochastic rounding of half-precision weights, against its definition written out in NumPy."""

import copy
import pickle

import numpy as np
import pytest
import torch

import torch_ref
from tests.torch_ref.problem import OPTIMIZERS, assert_equal, bowl, make_params, params_of, train
from torch_ref._fast import _leaves
from torch_ref._rounding import round_

HALVES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
STOCHASTIC = [name for name in OPTIMIZERS if not name.startswith("schedule_free")]
PLAIN = [name for name in STOCHASTIC if not name.startswith("sam")]


def fmix(x):
    x ^= x >> 16
    x = x * 0x85EBCA6B % 2**32
    x ^= x >> 13
    x = x * 0xC2B2AE35 % 2**32
    return x ^ x >> 16


def by_definition(weight, grad, target, n):
    dtype, dropped = weight.dtype, 16 if weight.dtype == torch.bfloat16 else 13
    w, g, t = (x.detach().float().flatten().numpy() for x in (weight, grad, target))
    a, b, c = (np.uint32(fmix((3 * n + k) % 2**32) | 1) for k in range(3))
    noise = a + b * g.view(np.uint32) + c * w.view(np.uint32)
    is_subnormal = (abs(t) < 2**-14) & (dtype == torch.float16)
    shift = np.copysign(is_subnormal * np.float32(2**-14), t)
    bits = (t + shift).view(np.uint32) + (noise >> 32 - dropped)
    new = (bits >> dropped << dropped).view(np.float32) - shift
    update = torch.from_numpy(new - w).to(dtype)
    return (torch.from_numpy(w) + update.float()).to(dtype).view_as(weight)


@torch.no_grad()
def stored(weight, grad, target, n):
    weight = weight.clone()
    round_(weight, target.clone(), grad, n, torch.empty_like(target))
    return weight


@HALVES
@pytest.mark.parametrize("n", [1, 2, 1000, 2**31 - 1])
@pytest.mark.parametrize("wide_gradient", [False, True])
def test_every_size_of_weight_and_step_follows_the_definition(dtype, n, wide_gradient):
    generator = torch.Generator().manual_seed(0)
    normal = torch.randn(3, 20_000, generator=generator)
    weight, grad, step = normal * 10 ** (11 * torch.rand(normal.shape, generator=generator) - 8)
    weight, grad = weight.to(dtype), grad if wide_gradient else grad.to(dtype)
    expected = by_definition(weight, grad, weight + step, n)
    for count in (n, float(n), torch.tensor(n, dtype=torch.float64)):
        assert_equal(stored(weight, grad, weight + step, count), expected)


@HALVES
@pytest.mark.parametrize(("foreach", "block"), [(False, 2**18), (True, 2**18), (False, 8)])
@pytest.mark.parametrize("name", PLAIN)
def test_a_step_is_the_float32_step_rounded_once(name, foreach, block, dtype, monkeypatch):
    monkeypatch.setattr(_leaves, "CPU_BLOCK", block)
    monkeypatch.setattr(_leaves, "MOST_THREADS", 1)
    options = {"foreach": foreach} | ({"eps": 1e-7} if name == "adafactor_bv" else {})
    halves, wides = make_params(dtype), make_params(torch.float32)
    for params in (halves, wides):
        params[0].data = params[0].data.T.contiguous().T
    half, wide = (OPTIMIZERS[name](params, **options) for params in (halves, wides))
    counts = dict.fromkeys(halves, 0)
    for step in range(5):
        before = [param.detach().clone() for param in halves]
        grads = {param: bowl(param, step) for param in halves}
        if step == 2:  # The counts within a batch then differ.
            grads[halves[1]] = None
        for param, twin in zip(halves, wides, strict=True):
            twin.data.copy_(param)
            grads[twin] = None if grads[param] is None else grads[param].float()
        for optimizer in (half, wide):
            optimizer.param_groups[0]["lr"] = OPTIMIZERS[name].keywords["lr"] if step else 0.0
            train(optimizer, [step], lambda param, _, grads=grads: grads[param])
        for param, old, target in zip(halves, before, wides, strict=True):
            if param.grad is not None:
                counts[param] += 1
                n = step + 1 if name in ("prodigy", "xadam") else counts[param]
                assert_equal(param, by_definition(old, param.grad, target, n))


@HALVES
@pytest.mark.parametrize("weight", [1.0, -3e-6])
def test_the_mean_over_steps_is_the_target(dtype, weight):
    weight = torch.tensor([weight]).to(dtype)
    gap = torch.nextafter(weight, torch.ones_like(weight) * 2).float() - weight
    moved = [stored(weight, weight, weight + gap / 4, n) != weight for n in range(1, 2001)]
    assert torch.cat(moved).float().mean() == pytest.approx(0.25, abs=0.03)


@HALVES
def test_a_zero_step_changes_no_weight(dtype):
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    every = every[every.isfinite()]
    assert_equal(stored(every, every.flip(0), every.float(), 7), every)


@HALVES
def test_a_target_that_is_not_finite_stays_so(dtype):
    bits = [0x7F800000, 0x7F800001, 0x7FC00000, 0x7FFFFFFF]
    target = torch.tensor([*bits, *(x - 2**31 for x in bits)], dtype=torch.int32)
    weight = torch.ones(8, dtype=dtype)
    for n in range(1, 9):
        result = stored(weight, weight, target.view(torch.float32), n)
        assert result.isinf().tolist() == [True, False, False, False] * 2
        assert not result.isfinite().any()


@pytest.mark.parametrize(
    ("kind", "options"), [(torch_ref.Lion, {"lr": 1e-3}), (torch_ref.Prodigy, {})]
)
def test_bfloat16_weights_train_by_default_and_not_to_the_nearest(kind, options):
    def remaining(**rounding):
        generator = torch.Generator().manual_seed(0)
        start, offset = torch.rand(2, 512, generator=generator)
        param = torch.nn.Parameter((1 + start).bfloat16())
        optimizer, goal = kind([param], **options, **rounding), param.detach() + offset / 4
        train(optimizer, range(500), lambda p, _: (p.detach() - goal).bfloat16())
        return (param - goal).square().mean() / (offset / 4).square().mean()

    assert remaining() < 0.02
    assert remaining(rounding="nearest") > 0.99


def test_lion_counts_steps_only_where_it_rounds_stochastically():
    params = [make_params(dtype)[0] for dtype in (torch.float32, torch.bfloat16, torch.bfloat16)]
    optimizer = torch_ref.Lion(
        [{"params": params[:2]}, {"params": params[2:], "rounding": "nearest"}]
    )
    train(optimizer, range(2))
    optimizer.param_groups[1]["rounding"] = "stochastic"
    assert [optimizer.state[p].get("step") for p in params] == [None, 2, None]
    train(optimizer, [2])
    assert [optimizer.state[p].get("step") for p in params] == [None, 3, 1]


@pytest.mark.parametrize("name", STOCHASTIC)
def test_what_was_stored_without_the_option_continues_to_the_nearest(name):
    original = OPTIMIZERS[name](make_params(torch.bfloat16), rounding="nearest")
    middle = train(original, range(3))
    released = copy.deepcopy(original)
    for options in (released.defaults, *released.param_groups):
        del options["rounding"]
        options.pop("idle_steps", None)
    unpickled = pickle.loads(pickle.dumps(released))
    loaded = OPTIMIZERS[name]([torch.nn.Parameter(p) for p in middle], rounding="nearest")
    loaded.load_state_dict(released.state_dict())
    expected = train(original, range(3, 6))
    assert_equal([train(x, range(3, 6)) for x in (unpickled, loaded)], [expected] * 2)

    default = OPTIMIZERS[name](make_params(torch.bfloat16))
    default.load_state_dict(released.state_dict())
    assert default.param_groups[0]["rounding"] == "stochastic"


@pytest.mark.parametrize("name", STOCHASTIC)
def test_another_rounding_is_refused(name):
    with pytest.raises(ValueError, match="rounding must be one of stochastic, nearest, got 'up'"):
        OPTIMIZERS[name](make_params(), rounding="up")


def test_a_differentiable_step_rounds_alike_and_passes_gradients_through():
    def run(differentiable):
        start = make_params(torch.bfloat16)[0]
        param = start.clone() if differentiable else start
        param.grad = bowl(param, 0)
        options = dict(lr=0.01, weight_decay=0.0, scale_lr=False, differentiable=differentiable)
        torch_ref.AdamWScale([param], **options).step()
        return param, torch.autograd.grad(param.sum(), start)

    assert_equal(run(True), run(False))


@pytest.mark.parametrize(
    ("config", "rounding"),
    [
        ({"optimizer": "lion"}, "stochastic"),
        ({"optimizer": "lion", "rounding": "nearest"}, "nearest"),
        ({"optimizer": "prodigy", "optimizer_kwargs": {"rounding": "nearest"}}, "nearest"),
        ({"optimizer": "adamw"}, "nearest"),  # It stands for torch.optim's class.
    ],
)
def test_a_config_s_rounding_reaches_the_class(config, rounding):
    optimizer = torch_ref.get_optimizer(torch.nn.Linear(2, 2).bfloat16(), config)
    assert {group["rounding"] for group in optimizer.param_groups} == {rounding}
    assert len(params_of(optimizer)) == 2
