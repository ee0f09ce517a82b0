"""What every optimizer in torch_ref owes to a PyTorch training loop."""

import copy
import io
import pickle

import pytest
import torch

import torch_ref
from tests.torch_ref.problem import (
    ON_BOTH_PATHS,
    OPTIMIZERS,
    assert_equal,
    assert_same_path,
    bowl,
    make_params,
    moving,
    params_of,
    train,
)

HALVES = [torch.bfloat16, torch.float16]


@pytest.fixture(params=ON_BOTH_PATHS)
def make(request):
    return ON_BOTH_PATHS[request.param]


def snapshot(optimizer):
    return copy.deepcopy([params_of(optimizer), optimizer.state_dict()])


def test_every_exported_class_has_a_row():
    exported = [getattr(torch_ref, name) for name in torch_ref.__all__]
    assert {row.func for row in OPTIMIZERS.values()} == {x for x in exported if isinstance(x, type)}


def test_a_group_has_its_own_decay(make):
    key = "weight_decay_rate" if make.func is torch_ref.XAdam else "weight_decay"
    params = make_params(shapes=[(5, 4), (5, 4)])
    params[1].data.copy_(params[0])
    optimizer = make([{"params": params[:1], key: 0.5}, {"params": params[1:], key: 0.0}])
    decayed, plain = train(moving(optimizer), [0])
    decays_last = make.func is torch_ref.SOAP
    shrinkage = (plain - decayed) / (plain if decays_last else make_params()[0].detach())
    shrinkage = shrinkage[shrinkage.isfinite()]
    assert shrinkage.min() > 1e-3
    torch.testing.assert_close(shrinkage.min(), shrinkage.max())


def test_a_group_with_no_rate_stays_still(make):
    params, start = make_params(), make_params()
    end = train(make([{"params": params[:2]}, {"params": params[2:], "lr": 0}]), range(3))
    assert_equal(end[2:], start[2:])
    assert not torch.equal(end[0], start[0])


def test_an_empty_group_changes_nothing(make):
    optimizer = make([{"params": []}, {"params": make_params()}])
    assert_equal(train(optimizer, range(3)), train(make(make_params()), range(3)))


# A schedule-free group counts its own steps, as test_schedule_free.py shows.
@pytest.mark.parametrize("make", [x for x in ON_BOTH_PATHS if "schedule" not in x], indirect=True)
def test_a_group_added_later_equals_one_that_had_no_gradients(make):
    early, late = make_params(), make_params()
    whole = make([{"params": early[:2]}, {"params": early[2:]}])
    train(whole, range(3), lambda p, step: bowl(p, step) if p.ndim == 2 else None)
    assert_equal(early[2:], make_params()[2:])
    assert not any(param in whole.state for param in early[2:])
    grown = make(late[:2])
    train(grown, range(3))
    grown.add_param_group({"params": late[2:]})
    assert_equal(train(grown, range(3, 6)), train(whole, range(3, 6)))
    assert not torch.equal(late[2], make_params()[2])


def test_a_step_with_no_gradients_changes_no_weight(make):
    assert_equal(train(make(make_params()), range(2), lambda *_: None), make_params())


def test_a_scheduler_sets_the_rate(make):
    scheduled, manual = make(make_params()), make(make_params())
    scheduler = torch.optim.lr_scheduler.LambdaLR(scheduled, lambda t: t / 4)
    for step in range(4):
        manual.param_groups[0]["lr"] = make.keywords["lr"] * (step / 4)
        assert_equal(train(scheduled, [step]), train(manual, [step]))
        scheduler.step()
    assert not torch.equal(params_of(scheduled)[0], train(make(make_params()), range(4))[0])


def test_a_tensor_rate_equals_a_float(make):
    rate = torch.tensor(make.keywords["lr"], dtype=torch.float64)
    expected = train(make(make_params()), range(3))
    assert_same_path(train(make(make_params(), lr=rate), range(3)), expected, make_params())


def test_a_closure_runs_with_autograd_on(make):
    params = make_params()
    optimizer, losses = moving(make(params)), []

    def closure():
        losses.append(sum(p.square().sum() for p in params))
        losses[-1].backward()
        return losses[-1]

    with torch.no_grad():
        result = optimizer.step(closure=closure)
    assert result == (1.0 if make.func is torch_ref.XAdam else losses[0])
    assert sum(p.square().sum() for p in params) < losses[0]


def test_grad_scaler_unscales_and_skips(make):
    def run(enabled, overflows):
        params = make_params(torch.float32)
        optimizer, scaler = make(params), torch.amp.GradScaler("cpu", 1024.0, enabled=enabled)
        for overflow in overflows:
            factor = torch.inf if overflow else 1.0
            optimizer.zero_grad()
            scaler.scale(factor * sum(p.square().sum() for p in params)).backward()
            if isinstance(optimizer, torch_ref.SAM):
                optimizer.first_step(zero_grad=True)
                scaler.scale(factor * sum(p.square().sum() for p in params)).backward()
                optimizer.restore()
            scaler.step(getattr(optimizer, "base_optimizer", optimizer))
            scaler.update()
        return params

    assert_equal(run(True, [False, True, False]), run(False, [False, False]))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_continues_alone(make, clone):
    optimizer = make(make_params())
    train(optimizer, range(3))
    twin = clone(optimizer)
    assert_equal(train(twin, range(3, 6)), train(optimizer, range(3, 6)))
    twin.add_param_group({"params": make_params()})
    assert len(optimizer.param_groups) == 1


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, *HALVES], ids=str)
def test_save_and_load_is_exact(make, dtype):
    optimizer = make(make_params(dtype))
    middle = train(optimizer, range(5))
    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    file.seek(0)
    resumed = make([torch.nn.Parameter(p) for p in middle], lr=123.0)
    resumed.load_state_dict(torch.load(file, weights_only=True))
    assert_equal(resumed.state_dict(), optimizer.state_dict())
    assert_equal(train(resumed, range(5, 10)), train(optimizer, range(5, 10)))


def test_loading_shares_no_memory(make):
    source = make(make_params())
    train(source, range(2))
    before = snapshot(source)
    loaded = make(make_params())
    loaded.load_state_dict(source.state_dict())
    train(loaded, range(2))
    assert_equal(snapshot(source), before)


def test_hooks_run(make):
    optimizer, calls = make(make_params()), []
    optimizer.register_step_post_hook(lambda *_: calls.append("step"))
    optimizer.register_state_dict_pre_hook(lambda _: calls.append("save"))
    optimizer.register_load_state_dict_pre_hook(lambda _, saved: calls.append(saved["state"][0]))
    train(optimizer, [0])
    saved = optimizer.state_dict()
    optimizer.load_state_dict(saved)
    assert_equal(calls, ["step", "save", saved["state"][0]])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda saved: saved["param_groups"][0].update(lr=-1.0), "lr must be"),
        (lambda saved: saved["param_groups"][0]["params"].pop(), "groups of sizes"),
        (lambda saved: saved["param_groups"][0]["params"].reverse(), "in state_dict must have"),
    ],
)
def test_a_checkpoint_that_does_not_fit_changes_nothing(make, spoil, message):
    optimizer = make(make_params())
    train(optimizer, range(2))
    before, saved = snapshot(optimizer), copy.deepcopy(optimizer.state_dict())
    spoil(saved)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)
    assert_equal(snapshot(optimizer), before)


def test_a_step_leaves_the_gradients_alone(make):
    params = make_params()
    grads = {p: 10 * bowl(p, 0) for p in params}
    expected = copy.deepcopy(list(grads.values()))
    train(make(params), range(2), lambda p, _: grads[p])
    assert_equal([p.grad for p in params], expected)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_half_precision_has_float32_state_and_stays_finite(make, dtype):
    optimizer = make(make_params(dtype))
    sizes = [0.0, 300.0, 0.0, 300.0]
    end = train(optimizer, range(4), lambda p, step: torch.full_like(p, sizes[step]))
    assert all(p.dtype == dtype and p.isfinite().all() for p in end)
    assert not torch.equal(end[0], make_params(dtype)[0])
    group = optimizer.param_groups[0]
    for key, value in optimizer.state[group["params"][0]].items():
        if key != "step":
            wanted = group.get("momentum_dtype") if key == "exp_avg" else None
            assert value.dtype == (wanted or torch.float32), key
            assert value.isfinite().all(), key


def test_mixed_dtypes_share_an_optimizer(make):
    dtypes = [torch.bfloat16, torch.float64, torch.float16, torch.float32]
    params = [make_params(dtype)[i] for i, dtype in enumerate(dtypes)]
    steps = range(1, 4)  # The gradient of step 0 has low rank, so rounding would pick SOAP's basis.
    end = train(make(params, rounding="nearest"), steps)
    assert [p.dtype for p in end] == dtypes
    expected = train(make(make_params()), steps)
    torch.testing.assert_close([p.double() for p in end], expected, atol=0.01, rtol=0)


def test_a_zero_first_gradient_and_rate_stay_finite(make):
    optimizer = make(make_params())
    train(optimizer, [0], lambda p, _: torch.zeros_like(p))
    optimizer.param_groups[0]["lr"] = 0.0
    train(optimizer, [1])
    optimizer.param_groups[0]["lr"] = make.keywords["lr"]
    assert all(p.isfinite().all() for p in train(optimizer, range(2, 4)))


@pytest.mark.parametrize("warm_steps", [0, 2])
def test_nan_in_a_gradient_reaches_its_weight(make, warm_steps):
    def poisoned(param, step):
        grad = bowl(param, step)
        grad.view(-1)[-1] = torch.nan
        return grad

    optimizer = make(make_params())
    train(moving(optimizer), range(warm_steps))
    assert all(p.view(-1)[-1].isnan() for p in train(optimizer, [2], poisoned))


def test_memory_layout_does_not_matter(make):
    params = make_params()
    params[0] = torch.nn.Parameter(params[0].detach().T.contiguous().T)
    expected = train(make(make_params()), range(3))
    assert_same_path(train(make(params), range(3)), expected, make_params())


def test_an_empty_tensor_is_harmless(make):
    params = [*make_params(), torch.nn.Parameter(torch.zeros(0, 4, dtype=torch.float64))]
    assert_equal(train(make(params), range(3))[:-1], train(make(make_params()), range(3)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_leaves_with_no_entries_have_finite_state(make, dtype):
    optimizer = make(make_params(dtype, [(0,), (0, 20), (20, 0), (20, 0, 20), (0, 20, 20), (3,)]))
    optimizer.param_groups[0].update(clipping_threshold=1.0, caution=True)  # Adafactor's means.
    assert train(optimizer, range(3))[-1].isfinite().all()
    for state in optimizer.state.values():
        assert all(torch.as_tensor(value).isfinite().all() for value in state.values())


@pytest.mark.parametrize(
    "bad",
    [
        torch.zeros(2, dtype=torch.complex64, requires_grad=True),
        torch.eye(2).to_sparse().requires_grad_(),
    ],
    ids=["complex64", "sparse"],
)
def test_a_bad_parameter_is_refused(make, bad):
    message = "params must be dense, real floating-point tensors, got torch.(complex|sparse)"
    with pytest.raises(TypeError, match=message):
        make([bad])
    optimizer = make(make_params())
    with pytest.raises(TypeError, match=message):
        optimizer.add_param_group({"params": [bad]})
    assert len(optimizer.param_groups) == 1


@pytest.mark.parametrize("dtype", [torch.int64, torch.bool, torch.complex64], ids=str)
def test_a_frozen_parameter_of_any_dtype_is_skipped(make, dtype):
    frozen = [torch.nn.Parameter(torch.ones(2, dtype=dtype), requires_grad=False) for _ in range(2)]
    optimizer = make([frozen[0], *make_params()])
    optimizer.add_param_group({"params": frozen[1]})
    end = train(optimizer, range(2), lambda p, t: bowl(p, t) if p.requires_grad else None)
    optimizer.load_state_dict(optimizer.state_dict())
    assert_equal(end[1:-1], train(make(make_params()), range(2)))
    assert all(param.eq(1).all() and param not in optimizer.state for param in frozen)
    frozen[0].grad = torch.ones_like(frozen[0])
    with pytest.raises(TypeError, match="gradients must be dense, real floating-point"):
        optimizer.step(closure=lambda: None)


def test_a_bad_option_in_a_group_is_refused(make):
    with pytest.raises(ValueError, match=r"lr must be a finite number >= 0, got nan"):
        make([{"params": make_params(), "lr": torch.nan}])
    optimizer = make(make_params())
    with pytest.raises(TypeError, match=r"lr must be a finite number >= 0, got '1e-3'"):
        optimizer.add_param_group({"params": make_params(), "lr": "1e-3"})
    assert len(optimizer.param_groups) == 1


def test_a_sparse_gradient_is_refused_before_anything_changes(make):
    optimizer = make(make_params())
    train(optimizer, [0])
    before = snapshot(optimizer)
    with pytest.raises(TypeError, match=r"gradients must be dense.*sparse_coo of shape \(7,\)"):
        train(optimizer, [1], lambda p, t: bowl(p, t).to_sparse() if p.ndim == 1 else bowl(p, t))
    assert_equal(snapshot(optimizer), before)


@pytest.mark.parametrize(
    ("name", "option"),
    [
        ("adamw_scale", "fused"),
        ("adamw_scale_compound", "capturable"),
        ("sophia", "capturable"),
        ("sophia_g", "capturable"),
        ("prodigy", "fsdp_in_use"),
    ],
)
def test_execution_options_do_not_change_the_result(name, option):
    make = OPTIMIZERS[name]
    expected = train(make(make_params()), range(4))
    assert_equal(train(make(make_params(), **{option: True}), range(4)), expected)


@pytest.mark.parametrize("name", ["sophia", "sophia_g", "adamw_scale", "adamw_scale_compound"])
@pytest.mark.parametrize("foreach", [False, True])
def test_a_capturable_step_reads_nothing_back(name, foreach):
    # Reading a value from a tensor on the meta device raises.
    params = [torch.nn.Parameter(p.to("meta")) for p in make_params()]
    optimizer = OPTIMIZERS[name](params, capturable=True, foreach=foreach)
    optimizer.param_groups[0]["lr"] = torch.ones((), device="meta")
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer.step()
    optimizer.step()
    assert all(optimizer.state[param]["step"].is_meta for param in params)
