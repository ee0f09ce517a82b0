"""The foreach path and the blocks against whole tensors, one at a time, and what a step costs."""

import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import torch_ref
from benchmarks.speed._sources import peak_bytes
from tests.torch_ref.problem import (
    LEAVES,
    OPTIMIZERS,
    SHAPES,
    VARIANTS,
    assert_equal,
    assert_same_path,
    bowl,
    make_params,
    params_of,
    train,
)
from torch_ref._fast import Leaves, _leaves, norm


def sometimes(param, step):
    """Some leaves miss a step, so that counts differ within a batch."""
    full_rank = bowl(param, step) * param.detach().cos()  # Or rounding would choose SOAP's basis.
    return None if step == 1 and param.detach().sum() > 0 else full_rank


@pytest.mark.parametrize("name", VARIANTS)
def test_every_path_takes_the_per_tensor_steps(name, monkeypatch):
    def run(**options):
        return train(VARIANTS[name](make_params(shapes=LEAVES), **options), range(9), sometimes)

    expected = run(foreach=False)
    monkeypatch.setattr(_leaves, "MOST_THREADS", 1)
    monkeypatch.setattr(_leaves, "_batch_size", lambda _: _leaves.CPU_BLOCK)  # As on a GPU.
    for block in 128, 8:
        monkeypatch.setattr(_leaves, "CPU_BLOCK", block)
        assert_same_path(run(foreach=True), expected, make_params(shapes=LEAVES), 1e-12)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["sophia", "adamw_scale"])
def test_counts_that_stay_on_the_device_give_the_same_steps(name, dtype, monkeypatch):
    def run(foreach):
        optimizer = OPTIMIZERS[name](make_params(dtype, LEAVES), foreach=foreach)
        return train(optimizer, range(4), sometimes)

    expected = run(foreach=False)
    monkeypatch.setattr("torch_ref._optimizer.count_", lambda steps: [n.add_(1) for n in steps])
    for foreach in False, True:
        assert_same_path(run(foreach), expected, make_params(dtype, LEAVES), 1e-5)


@pytest.mark.parametrize(("threads", "blocks"), [(1, 64), (2, 32), (8, 8), (64, 8)])
def test_a_block_grows_with_the_threads_up_to_a_limit(threads, blocks, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    leaves = Leaves([(torch.empty(4096, 4096),) * 2], {"params": [], "foreach": False})
    with torch.no_grad():
        found = [theta.numel() for theta, _ in leaves]
    assert found == [2**24 // blocks] * blocks


@torch.no_grad()
def test_the_norm_of_the_largest_block_keeps_its_digits():
    x = torch.rand(2**21, generator=torch.Generator().manual_seed(0))
    assert abs(norm([x]).item() / x.double().norm().item() - 1) < 3e-7


@pytest.mark.parametrize(
    ("name", "dtype", "most"),
    [
        *[(name, torch.float32, 2) for name in ("Lion", "Prodigy", "AdamWScale")],
        *[(name, torch.bfloat16, 3.5) for name in ("Lion", "Prodigy", "AdamWScale")],
    ],
    ids=str,
)
def test_a_leaf_that_is_not_cut_takes_few_float32_temporaries(name, dtype, most):
    param = torch.nn.Parameter(torch.ones(128, 128, dtype=dtype))
    param.grad = torch.ones_like(param)
    optimizer = getattr(torch_ref, name)([param], weight_decay=0.1)
    optimizer.step()
    assert round(peak_bytes(optimizer.step) / (4 * param.numel()), 1) == most


@pytest.mark.parametrize("name", ["lion", "prodigy", "adamw_scale", "sophia_g", "xadam"])
def test_a_large_leaf_s_temporaries_are_smaller_than_it_on_many_threads(name, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    monkeypatch.setattr(_leaves, "CPU_BLOCK", 2**12)
    param = torch.nn.Parameter(torch.ones(128, 128))
    param.grad = torch.ones_like(param)
    optimizer = OPTIMIZERS[name]([param])
    optimizer.step()
    assert round(peak_bytes(optimizer.step) / param.nbytes, 2) <= 1


@pytest.mark.parametrize("foreach", [False, True])
def test_prodigy_s_moments_follow_a_gradient_that_its_slices_miss(foreach):
    param = torch.nn.Parameter(torch.ones(2))
    param.grad = torch.tensor([0.0, 1.0])
    optimizer = torch_ref.Prodigy([param], betas=(0.5, 0.75), d0=1, slice_p=2, foreach=foreach)
    optimizer.step()
    moments = [optimizer.state[param][key].tolist() for key in ("exp_avg", "exp_avg_sq")]
    assert (param.tolist(), moments) == ([1, 1], [[0, 0.5], [0, 0.25]])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("name", [name for name in VARIANTS if not name.startswith("sam")])
def test_a_step_to_the_nearest_is_the_float32_step_rounded_once(name, foreach, dtype):
    def run(dtype):
        optimizer = VARIANTS[name](make_params(dtype), foreach=foreach, rounding="nearest")
        if "adafactor" in name:
            optimizer.param_groups[0]["eps"] = 1e-7
        return train(optimizer, [0])

    assert_equal(run(dtype), [p.to(dtype) for p in run(torch.float32)])


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("name", ["lion", "sophia", "sophia_g"])
def test_a_bounded_step_survives_an_infinite_gradient(name, foreach):
    optimizer = OPTIMIZERS[name](make_params(), foreach=foreach)
    train(optimizer, [1], lambda p, _: torch.full_like(p, torch.inf))
    assert all(p.isfinite().all() for p in train(optimizer, range(2, 4)))


class Watch(TorchDispatchMode):
    """Names every operation, and counts reads from the meta device, which it answers with ones.

    Like a GPU, it takes a tensor from the host only as a 0-d operand, and not in a foreach list.
    """

    def __init__(self):
        super().__init__()
        self.names, self.reads = [], 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        self.names.append(name)
        listed = [x for arg in args if isinstance(arg, list) for x in arg if torch.is_tensor(x)]
        single = [x for x in (*args, *kwargs.values()) if torch.is_tensor(x)]
        if any(x.is_meta for x in listed + single):
            assert all(x.is_meta for x in listed), name
            assert all(x.is_meta or x.ndim == 0 for x in single), name
            assert not name.endswith("_") or listed or args[0].is_meta, name
        to_host = name == "_to_copy" and kwargs.get("device") == torch.device("cpu")
        if (to_host or name == "_local_scalar_dense") and args[0].is_meta:
            self.reads += 1
            return op(torch.ones_like(args[0], device="cpu"), **kwargs)
        return op(*args, **kwargs)


def on_device(name, copies=1, later=(), dtype=torch.float32, **options):
    """An optimizer of two groups, whose tensors are on the meta device, after its first step."""
    shapes = [SHAPES[0], SHAPES[0], SHAPES[2], SHAPES[2]] * copies
    params = [torch.nn.Parameter(torch.ones(s, dtype=dtype, device="meta")) for s in shapes]
    optimizer = VARIANTS[name]([{"params": params[::2]}, {"params": params[1::2]}], **options)
    for group in optimizer.param_groups:
        group.update(later)  # Options that the constructor would have to read.
    grads = [torch.ones_like(param) for param in params]

    def backward():
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad

    def watch(method="step"):
        backward()
        with Watch() as seen:
            optimizer.step(closure=backward) if method == "step" else getattr(optimizer, method)()
        return seen

    watch()
    return watch


READERS = {name for name in VARIANTS if name.startswith(("prodigy", "xadam"))} - {"xadam_admax"}


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("name", VARIANTS)
def test_a_step_reads_from_the_device_once_or_never(name, foreach):
    dtype = torch.bfloat16 if name in OPTIMIZERS else torch.float32
    assert on_device(name, dtype=dtype, foreach=foreach)().reads == (name in READERS)


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("name", [x for x in OPTIMIZERS if not x.startswith(("prodigy", "sched"))])
def test_a_rate_that_is_a_tensor_on_either_side_costs_no_read(name, foreach):
    for device in ("cpu", "meta"):
        rate = torch.tensor(0.1, dtype=torch.float64, device=device)
        assert on_device(name, later={"lr": rate}, foreach=foreach)().reads == (name in READERS)


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("name", ["sophia", "sophia_g", "adamw_scale", "adamw_scale_compound"])
def test_a_capturable_step_never_reads_to_round(name, foreach):
    assert on_device(name, dtype=torch.bfloat16, capturable=True, foreach=foreach)().reads == 0


def test_a_hessian_estimate_reads_from_the_device_once():
    assert on_device("sophia_g")("update_hessian").reads == 1


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_foreach_is_the_default_on_its_devices_alone(name, monkeypatch):
    def uses_foreach(**options):
        kernels = {"_foreach_mul_", "_foreach_copy_", "_foreach_sub"}
        return bool(kernels & {*on_device(name, 2, **options)().names})

    assert not uses_foreach(foreach=None)
    monkeypatch.setattr(_leaves, "FOREACH_DEVICES", ("meta",))
    assert uses_foreach(foreach=None)
    assert not uses_foreach(foreach=False)
    # timm's default is False, and so is the option in the table for schedule-free.
    assert uses_foreach() == (not name.startswith(("adafactor_bv", "schedule_free")))


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_more_leaves_take_no_more_arithmetic_calls_with_foreach(name):
    def calls(copies):
        names = on_device(name, copies, foreach=True)().names
        arithmetic = ("_foreach", "mul", "div", "sqrt", "rsqrt", "sum", "mean", "linalg", "lerp")
        return sum(op.startswith(arithmetic) for op in names)

    assert 0 < calls(2) == calls(3)


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_autograd_sees_a_step_and_can_use_what_it_leaves(name, foreach, monkeypatch):
    monkeypatch.setattr(_leaves, "CPU_BLOCK", 1)
    optimizer = OPTIMIZERS[name](make_params(), foreach=foreach)
    losses = [param.square().sum() for param in params_of(optimizer)]
    train(optimizer, range(2))
    for loss in losses:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    states = [state for state in optimizer.state.values() if isinstance(state, dict)]
    kept = [x for each in (*states, *optimizer.param_groups) for x in each.values()]
    assert not any(x.is_inference() for x in kept if torch.is_tensor(x))


def test_a_differentiable_step_ignores_foreach():
    param = torch.ones(3, requires_grad=True).clone()
    param.grad = torch.ones(3)
    with Watch() as seen:
        torch_ref.AdamWScale([param], differentiable=True, foreach=True).step()
    assert not any(op.startswith("_foreach") for op in seen.names)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_checkpoint_without_foreach_keeps_the_constructor_s(name):
    original = OPTIMIZERS[name](make_params())
    middle = train(original, range(3))
    saved = copy.deepcopy(original.state_dict())
    del saved["param_groups"][0]["foreach"]
    resumed = OPTIMIZERS[name]([torch.nn.Parameter(p.clone()) for p in middle], foreach=True)
    resumed.load_state_dict(saved)
    assert resumed.param_groups[0]["foreach"] is True
    train(original, range(3, 6))
    assert_same_path(train(resumed, range(3, 6)), params_of(original), middle)
