"""The program that each of two gloo ranks runs for test_distributed.py.

A scenario returns (start, end on two ranks, end in one process), each a list of tensors.
"""

import copy
import datetime
import itertools
import sys
import traceback
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import torch_ref
from tests.torch_ref.problem import (
    ON_BOTH_PATHS,
    OPTIMIZERS,
    assert_equal,
    bowl,
    make_params,
    pattern,
    train,
)

STEPS = range(12)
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


SCENARIOS = {
    f"{scenario.__name__}-{case}": partial(scenario, case)
    for scenario, cases in {
        data_parallel: OPTIMIZERS,
        fsdp2: ON_BOTH_PATHS,
        sam_accumulation: (False, True),
        prodigy_dtensor: itertools.product((1, 3), (False, True)),
        prodigy_shards: ("ordinary", "zero", "missing", "detected"),
        xadam_owners: ("all_gradients", "own_gradients", "out_data"),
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
