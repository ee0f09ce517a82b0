"""The program that each of two gloo ranks runs for test_distributed.py.

A scenario returns (start, end on two ranks, end in one process), each a list of tensors.
One that makes its own comparisons returns empty lists.
"""

import copy
import datetime
import itertools
import sys
import traceback
import warnings
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.nn.utils import parameters_to_vector

import torch_ref
from tests.torch_ref import resuming
from tests.torch_ref.problem import (
    ON_BOTH_PATHS,
    OPTIMIZERS,
    assert_equal,
    assert_same_path,
    bowl,
    make_params,
    pattern,
    train,
)

STEPS, FOLDERS = range(12), itertools.count()
prodigy = partial(torch_ref.Prodigy, d0=0.01, weight_decay=0.1)


def data_parallel(name, rank):
    """Each rank has half of the batch, under DistributedDataParallel."""

    def run(wrap, rows):
        torch.manual_seed(0)
        model = torch.nn.Linear(4, 3).double()
        start = copy.deepcopy(list(model.parameters()))
        return start, fit(name, wrap(model), pattern((8, 4), 0)[rows])

    start, end = run(torch.nn.parallel.DistributedDataParallel, slice(rank, None, 2))
    return start, end, run(lambda model: model, slice(None))[1]


def fsdp2(name, rank):
    """Each rank has half of the batch and half of the rows of each parameter."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.Tanh(), torch.nn.Linear(5, 3))
    model, batch = model.double(), pattern((8, 4), 0)
    start, whole = copy.deepcopy(list(model.parameters())), copy.deepcopy(model)
    end = fit(name, fully_shard(model, mesh=init_device_mesh("cpu", (2,))), batch[rank::2])
    return start, [p.full_tensor() for p in end], fit(name, whole, batch)


def fit(name, model, batch):
    optimizer = ON_BOTH_PATHS[name](model.parameters())

    def closure():
        optimizer.zero_grad()
        (model(batch) - 1).square().mean().backward()

    for _ in range(5):
        if hasattr(optimizer, "update_hessian"):
            closure()
            optimizer.update_hessian()
        optimizer.step(closure=closure)
    return list(model.parameters())


def sam_accumulation(as_bucket_view, rank):
    """SAM's `accumulate` under DistributedDataParallel, whose gradients may live in its buffers."""

    def run(wrap, rows):
        torch.manual_seed(0)
        model = wrap(torch.nn.Linear(4, 3).double())
        start, sam = copy.deepcopy(list(model.parameters())), OPTIMIZERS["sam"](model.parameters())
        for _ in range(3):
            sam.zero_grad()
            for batch in pattern((2, 8, 4), 0)[:, rows]:
                sam.accumulate(lambda x=batch: (model(x) - 1).square().mean().backward())
            sam.base_optimizer.step()
        return start, list(model.parameters())

    wrap = partial(
        torch.nn.parallel.DistributedDataParallel, gradient_as_bucket_view=as_bucket_view
    )
    return *run(wrap, slice(rank, None, 2)), run(lambda model: model, slice(None))[1]


def prodigy_dtensor(case, rank):
    """Uneven rows, columns, a replicated DTensor and a plain tensor, with a reload half way."""
    slice_p, foreach = case
    mesh = init_device_mesh("cpu", (2,))

    def split(tensor):
        how = {(5, 4): Shard(0), (3, 6): Shard(1), (7,): Replicate()}.get(tuple(tensor.shape))
        return distribute_tensor(tensor, mesh, [how], src_data_rank=None) if how else tensor

    def gradient(param, step):
        return param.detach() - split(pattern(param.shape, step % 3 + 9))

    params = [torch.nn.Parameter(split(p.detach())) for p in make_params()]
    first, second = prodigy(params, slice_p=slice_p, foreach=foreach), prodigy(params)
    train(first, STEPS[:6], gradient)
    second.load_state_dict(first.state_dict())
    end = [p.full_tensor() if p.ndim else p for p in train(second, STEPS[6:], gradient)]
    whole = prodigy(make_params(), slice_p=slice_p)
    expected = train(whole, STEPS)
    assert_same_d(second, whole)
    return make_params(), end, expected


def prodigy_shards(kind, rank):
    """Rank 0 holds the matrices and rank 1 the rest, whose gradients are of the given kind."""

    def gradient(param, step):
        if step == 0 or (param.ndim < 2 and kind == "zero"):
            return torch.zeros_like(param)
        return None if param.ndim < 2 and kind == "missing" else bowl(param, step)

    mine = slice(2 * rank, 2 * rank + 2)
    params = make_params()[mine]
    if kind == "detected":
        params[0]._fsdp_flattened = True
    optimizer, whole = prodigy(params, fsdp_in_use=kind != "detected"), prodigy(make_params())
    end, expected = train(optimizer, STEPS, gradient), train(whole, STEPS, gradient)
    assert_same_d(optimizer, whole)
    if kind == "missing" and rank == 1:
        assert_equal(end, expected[mine])
        return [], [], []
    return make_params()[mine], end, expected[mine]


def assert_same_d(optimizer, whole):
    ours, theirs = optimizer.param_groups[0], whole.param_groups[0]
    assert theirs["d"] > 2 * theirs["d0"]
    for key in ("d", "d_numerator", "d_denom", "k"):
        torch.testing.assert_close(ours[key], theirs[key], rtol=1e-12, atol=0)


def xadam_owners(kind, rank):
    """Each rank owns one matrix, and the rest is updated everywhere. Clipping is on."""

    def build(rank):
        params = make_params()
        groups = [{"params": [params[i]], "rank": i} for i in (0, 1)] + [{"params": params[2:]}]
        return params, torch_ref.XAdam(groups, lr=0.02, t_total=40, rank=rank)

    params, optimizer = build(rank)
    other = params[1 - rank]
    if kind == "out_data":
        for param in params:
            param.out_data = torch.zeros_like(param, dtype=torch.float32)

    def gradient(param, step):
        return None if param is other and kind != "all_gradients" else bowl(param, step)

    end, expected = train(optimizer, STEPS, gradient), train(build(-1)[1], STEPS)
    assert [param in optimizer.state for param in params] == [p is not other for p in params]
    if kind == "out_data":
        assert_equal([p.out_data for p in params], [p.float() for p in expected])
        assert_equal(other, make_params()[1 - rank])
        end[1 - rank] = expected[1 - rank]
    return make_params(), end, expected


def sharded(model):
    mesh = init_device_mesh("cpu", (2,))
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def resume(case, rank):
    """Through `torch.distributed.checkpoint`, with each kind of options."""
    name, dtype = case
    kinds = resuming.OPTIONS if dtype == torch.float32 else ["flat"]
    resuming.assert_resumes(partial(resuming.build, name, dtype, sharded), new_folder(), kinds)
    return [], [], []


def reshard(name, rank):
    """From two ranks into one process with plain tensors, and the reverse."""
    runs = {shard: resuming.build(name, torch.float64, shard) for shard in (sharded, unsharded)}
    for run in runs.values():
        resuming.fit(*run, range(3))
    for source, target in itertools.permutations(runs):
        for options in (resuming.OPTIONS[kind] for kind in ("sharded", "full")):
            folder = new_folder()
            if source is sharded or rank == 0 or options:
                saved = resuming.save(runs[source], folder, options, no_dist=source is unsharded)
            dist.barrier()
            moved = resuming.build(name, torch.float64, target, seed=1)
            resuming.load(moved, saved if options else folder, options, no_dist=target is unsharded)
            assert_equal(resuming.contents(*moved), resuming.contents(*runs[source]))
        start = resuming.weights(moved[0])
        ends = [resuming.fit(*run, range(3, 5)) for run in (moved, runs[source])]
        # Joined, since a frozen leaf travels no distance.
        assert_same_path(*([parameters_to_vector(params)] for params in (*ends, start)))
    return [], [], []


def unsharded(model):
    return model


def new_folder():
    """The same one on both ranks."""
    return Path(sys.argv[2]) / f"checkpoint{next(FOLDERS)}"


def rounding(case, rank):
    """Shards of bfloat16 weights are rounded as the whole is."""
    name, foreach = case
    mesh = init_device_mesh("cpu", (2,))

    def split(tensor):
        return distribute_tensor(tensor, mesh, [Shard(tensor.ndim - 1)], src_data_rank=None)

    def gradient(param, step):  # It is replicated, unlike its parameter.
        return distribute_tensor(bowl(param.full_tensor(), step), mesh, src_data_rank=None)

    whole = make_params(torch.bfloat16)[:3]
    params = [torch.nn.Parameter(split(p.detach().clone())) for p in whole]
    layout = (lambda p, t: split(gradient(p, t).to_local())) if foreach else gradient
    end = train(OPTIMIZERS[name](params, foreach=foreach), STEPS[:4], layout)
    assert_equal(resuming.whole(end), train(OPTIMIZERS[name](whole, foreach=foreach), STEPS[:4]))
    return [], [], []


def xadam_owners_resume(kind, rank):
    """Each rank has only its own groups' state, which PyTorch accepts with `strict=False`."""

    def make(seed=0):
        model, _ = resuming.build("xadam", torch.float32, seed=seed)
        groups = [{"params": model[2 * i].parameters(), "rank": i % 2} for i in range(3)]
        return model, torch_ref.XAdam(groups, lr=0.02, t_total=40, rank=rank)

    original, resumed, options = make(), make(seed=1), resuming.OPTIONS[kind] | {"strict": False}
    resuming.fit(*original, range(3))
    saved = resuming.save(original, new_folder(), options)
    if kind == "broadcast":  # Only rank 0's state is in it.
        with (
            pytest.raises(ValueError, match="lacks the state of group 1") if rank else nullcontext()
        ):
            resuming.load(resumed, saved, options)
        return [], [], []
    resuming.load(resumed, saved, options)
    assert_equal(resuming.fit(*resumed, range(3, 5)), resuming.fit(*original, range(3, 5)))
    return [], [], []


def fsdp1(name, rank):
    """An optimizer that needs whole tensors, or a norm over them, refuses FSDP1's flat shards."""
    params = make_params()
    params[0]._fsdp_flattened = True
    with pytest.raises(TypeError, match="fully_shard"):
        train(OPTIMIZERS[name](params), [0])
    assert_equal(params, make_params())
    return [], [], []


SCENARIOS = {
    f"{scenario.__name__}-{case}": partial(scenario, case)
    for scenario, cases in {
        data_parallel: OPTIMIZERS,
        fsdp2: ON_BOTH_PATHS,
        sam_accumulation: (False, True),
        prodigy_dtensor: itertools.product((1, 3), (False, True)),
        prodigy_shards: ("ordinary", "zero", "missing", "detected"),
        xadam_owners: ("all_gradients", "own_gradients", "out_data"),
        resume: [
            *((name, torch.float32) for name in resuming.BUILDERS),
            *((name, torch.bfloat16) for name in (*OPTIMIZERS, "config_muon")),
        ],
        reshard: resuming.BUILDERS,
        rounding: itertools.product(("lion", "sophia_g", "prodigy", "soap"), (False, True)),
        xadam_owners_resume: ("sharded", "flat", "broadcast"),
        fsdp1: ("adafactor_bv", "muon", "soap", "xadam", "adamw_scale", "sam_sophia_g"),
    }.items()
    for case in cases
}


def main(rank, folder):
    dist.init_process_group(
        "gloo",
        init_method=(folder / "store").as_uri(),
        rank=rank,
        world_size=2,
        timeout=datetime.timedelta(seconds=60),
    )
    warnings.filterwarnings("ignore", "torch.distributed is disabled")  # Said of `no_dist=True`.
    results = {}
    for name, scenario in SCENARIOS.items():
        try:
            results[name] = [[p.detach() for p in params] for params in scenario(rank)]
        except Exception:  # One failure is reported as that, and the other scenarios still run.
            results[name] = traceback.format_exc()
    torch.save(results, folder / f"{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
