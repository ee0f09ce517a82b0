"""SAM's two passes, and its departures from the original."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

import torch_ref
from tests.torch_ref.problem import assert_equal, bowl, make_params, train


def make_model():
    torch.manual_seed(0)
    first = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 8))
    return nn.Sequential(first, nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Linear(8, 1)).double()


def closure_of(model):
    def closure():
        loss = model(torch.randn(16, 4, dtype=torch.float64)).square().mean()
        loss.backward()
        return loss

    return closure


def test_rho_zero_equals_a_plain_step_with_dropout_and_batch_norm():
    plain = make_model()
    optimizer, expected = torch.optim.Adam(plain.parameters()), []
    for _ in range(3):
        optimizer.zero_grad()
        expected.append(optimizer.step(closure_of(plain)))
    model = make_model()
    sam = torch_ref.SAM(model.parameters(), torch.optim.Adam, rho=0.0)
    assert_equal([sam.step(closure_of(model), model=model) for _ in range(3)], expected)
    assert_equal(model.state_dict(), plain.state_dict())


def test_both_passes_share_a_dropout_mask_and_each_step_has_a_new_one():
    model, masks = make_model(), []
    model[2].register_forward_hook(lambda _, __, output: masks.append(output == 0))
    sam = torch_ref.SAM(model.parameters(), torch.optim.SGD, rho=0.5, lr=0.1)
    for _ in range(2):
        sam.step(closure_of(model))
    assert len(masks) == 4
    assert_equal(masks[0::2], masks[1::2])
    assert not torch.equal(masks[0], masks[2])


@pytest.mark.parametrize("own_first_pass", [False, True])
def test_batch_norm_keeps_the_first_pass_s_statistics(own_first_pass):
    once = make_model()
    closure_of(once)()
    model = make_model()
    sam = torch_ref.SAM(model.parameters(), torch.optim.SGD, rho=0.5, lr=0.1)
    if own_first_pass:
        closure_of(model)()
    assert sam.step(closure_of(model), model=model) > 0
    assert_equal(list(model.buffers()), list(once.buffers()))
    assert not torch.equal(model[3].weight, once[3].weight)


@pytest.mark.parametrize("adaptive", [False, True])
def test_the_perturbation_is_exact_in_float64(adaptive):
    params, start = make_params(), [p.detach() for p in make_params()]
    for param in params:
        param.grad = bowl(param, 0)
    torch_ref.SAM(params, torch.optim.SGD, rho=0.3, adaptive=adaptive).first_step()
    theta, g, moved = (
        torch.cat([x.detach().flatten() for x in xs])
        for xs in (start, [p.grad for p in params], params)
    )
    w = theta.abs() if adaptive else 1
    expected = theta + 0.3 * w**2 * g / ((w * g).norm() + 1e-12)
    torch.testing.assert_close(moved, expected, rtol=0, atol=1e-15)


def test_a_checkpoint_holds_the_base_optimizer_s_state():
    make = partial(torch_ref.SAM, base_optimizer=torch.optim.Adam, lr=0.1)
    first = make(make_params())
    second = make([nn.Parameter(p) for p in train(first, range(5))])
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    assert second.param_groups is second.base_optimizer.param_groups
    assert_equal(train(second, range(5, 10)), train(make(make_params()), range(10)))


def test_sam_s_rho_is_not_the_base_optimizer_s():
    base = partial(torch_ref.Sophia, lr=0.1, rho=2.0)
    sam = torch_ref.SAM(make_params(), base, rho=0.0)
    assert_equal(train(sam, range(4)), train(base(make_params()), range(4)))
    sam.add_param_group({"params": make_params(), "sam_rho": 0.5})
    assert [(g["rho"], g["sam_rho"]) for g in sam.param_groups] == [(2.0, 0.0), (2.0, 0.5)]


def test_a_group_sets_its_own_rho():
    params = make_params()
    sam = torch_ref.SAM([{"params": params[:2]}, {"params": params[2:], "rho": 0}], torch.optim.SGD)
    for param in params:
        param.grad = bowl(param, 0)
    sam.first_step()
    assert [torch.equal(*pair) for pair in zip(params, make_params(), strict=True)] == [0, 0, 1, 1]
    with pytest.raises(ValueError, match="rho must be a finite number >= 0, got -1"):
        sam.add_param_group({"params": make_params(), "rho": -1})


def test_weights_are_restored_when_a_gradient_is_missing_in_one_pass():
    params, start = make_params(), make_params()
    sam = torch_ref.SAM(params, torch.optim.SGD, rho=0.5, lr=1.0)
    params[0].grad = torch.ones_like(params[0])
    sam.first_step(zero_grad=True)
    params[1].grad = torch.ones_like(params[1])
    sam.second_step(zero_grad=True)
    assert_equal(params, [start[0], start[1] - 1, *start[2:]])
    assert all(p.grad is None for p in params)


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_weights_are_restored_when_the_closure_raises(error):
    model = make_model()
    before, calls = copy.deepcopy(list(model.parameters())), []
    sam = torch_ref.SAM(model.parameters(), torch.optim.SGD, lr=0.1)

    def closure():
        calls.append(closure_of(model)())
        if len(calls) == 2:
            raise error("out of memory")

    with pytest.raises(error, match="out of memory"):
        sam.step(closure, model=model)
    assert_equal(list(model.parameters()), before)
    sam.step(closure, model=model)
    assert (len(calls), model[1].num_batches_tracked) == (4, 2)


def test_two_steps_by_hand_equal_step_and_do_not_upset_a_scheduler():
    make = partial(torch_ref.SAM, base_optimizer=torch_ref.SophiaG, lr=0.1)
    params = make_params()
    sam = make(params)
    scheduler = torch.optim.lr_scheduler.StepLR(sam, 1)
    for param in params:
        param.grad = bowl(param, 0)
    sam.update_hessian()
    sam.first_step(zero_grad=True)
    for param in params:
        param.grad = bowl(param, 0)
    sam.second_step(bs=900)
    scheduler.step()  # Warnings are errors.
    assert_equal(params, train(make(make_params(), bs=900), [0]))


def test_misuse_is_refused():
    params = make_params()
    with pytest.raises(TypeError, match=r"base_optimizer must be an optimizer class.*type SGD"):
        torch_ref.SAM(params, torch.optim.SGD(params))
    sam = torch_ref.SAM(params, torch.optim.SGD)
    with pytest.raises(TypeError, match=r"closure must be a function.*got None"):
        sam.step()
    with pytest.raises(RuntimeError, match="second_step must follow first_step"):
        sam.second_step()
    sam.first_step()
    with pytest.raises(RuntimeError, match="first_step was called twice"):
        sam.first_step()


def test_accumulate_adds_up_each_micro_batch_s_sharp_gradient():
    # Alone, with a rate of 0, a step leaves its second gradient to the base optimizer's hooks.
    model, seen = make_model(), []
    sam = torch_ref.SAM(model.parameters(), torch.optim.SGD, rho=0.5, lr=0.0)
    sam.base_optimizer.register_step_pre_hook(
        lambda *_: seen.append([p.grad.clone() for p in model.parameters()])
    )
    losses = [sam.step(closure_of(model), model=model) for _ in range(2)]
    twin = make_model()
    sam = torch_ref.SAM(twin.parameters(), torch.optim.SGD, rho=0.5)
    assert_equal([sam.accumulate(closure_of(twin), model=twin) for _ in range(2)], losses)
    assert_equal([p.grad for p in twin.parameters()], [a + b for a, b in zip(*seen, strict=True)])
    assert_equal(twin.state_dict(), model.state_dict())


@pytest.mark.parametrize("failing_pass", [1, 2])
def test_a_forward_pass_that_fails_leaves_the_weights_and_the_sum(failing_pass):
    model, calls = make_model(), []
    sam = torch_ref.SAM(model.parameters(), torch.optim.SGD)
    sam.accumulate(closure_of(model))
    before = [(p.detach().clone(), p.grad.clone()) for p in model.parameters()]

    def closure():
        calls.append(None)
        if len(calls) == failing_pass:
            raise MemoryError
        closure_of(model)()

    with pytest.raises(MemoryError):
        sam.accumulate(closure)
    assert_equal([(p, p.grad) for p in model.parameters()], before)
