"""Facts that need a process of their own: its imports, its peak memory, and two devices."""

import json
import re
import sys
from functools import partial
from pathlib import Path

import jax
import numpy as np
import optax
import torch
from jax.sharding import AxisType, NamedSharding

from optax_ext import interop


def step(model, optimizer):
    for p in model.parameters():
        p.grad = p.detach()
    optimizer.step()


def peak():
    """Unlike `getrusage`, this does not start from the parent process's peak."""
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def spare_leaves(width, depth):
    """How far the peak rises beyond the result, in leaves. Each leaf stacks `depth` layers."""

    def make():
        def layer():
            linears = (torch.nn.Linear(width, width // depth, bias=False) for _ in range(6))
            return torch.nn.Sequential(*linears)

        model = torch.nn.ModuleDict({"blocks": torch.nn.ModuleList(layer() for _ in range(depth))})
        return model, torch.optim.SGD(model.parameters(), momentum=0.9)

    (model, optimizer), back, leaf = make(), make(), 4 * width**2
    step(model, optimizer)
    stack, shape = ({"blocks": 0}, (depth,)) if depth > 1 else (None, ())
    like = [{"kernel": jax.ShapeDtypeStruct((*shape, width, width // depth), np.float32)}] * 6
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from here.
    start = peak()
    run = interop.to_optax(
        model, optimizer, like={"blocks": like if stack else [like]}, stack=stack
    )
    there = peak()
    interop.to_torch(run.params, run.opt_state, *back, stack=stack, tx=run.tx, trial=False)
    return [(there - start) / leaf - 12, (peak() - start) / leaf - 18]


def sharded(make, target):
    model = torch.nn.Linear(4, 6)
    optimizer = make(model.parameters())
    step(model, optimizer)
    run = interop.to_optax(model, optimizer, like=target)
    updates, state = jax.jit(run.tx.update)(run.params, run.opt_state, run.params)
    step(model, optimizer)
    wanted = model.weight.detach().clone()
    interop.to_torch(optax.apply_updates(run.params, updates), state, model, optimizer, tx=run.tx)
    kernel, moment = (
        next(x for x in jax.tree.leaves(tree) if x.size == 24)
        for tree in (run.params, run.opt_state)
    )
    return {
        "kernel": kernel.addressable_shards[0].data.shape,
        "moment": moment.addressable_shards[0].data.shape,
        "error": (model.weight - wanted).abs().max().item(),
    }


def sharded_cases():
    from flax import nnx

    import torch_ref

    sliced = partial(torch_ref.Prodigy, slice_p=2, d0=1e-2)
    for kind in (AxisType.Auto, AxisType.Explicit):
        mesh = jax.make_mesh((2,), ("x",), (kind,))
        like = {
            "kernel": jax.device_put(np.zeros((4, 6)), NamedSharding(mesh, jax.P(None, "x"))),
            "bias": jax.ShapeDtypeStruct((6,), np.float32, sharding=NamedSharding(mesh, jax.P())),
        }
        yield kind.name, sharded(torch.optim.Adam, like)
        yield f"{kind.name}, in layout", sharded(sliced, like)
    with jax.set_mesh(jax.make_mesh((2,), ("x",), (AxisType.Auto,))):
        init = nnx.with_partitioning(nnx.initializers.ones, (None, "x"))
        flax = nnx.eval_shape(lambda: nnx.Linear(4, 6, kernel_init=init, rngs=nnx.Rngs(0)))
        yield "abstract NNX", sharded(torch.optim.Adam, nnx.state(flax))


if __name__ == "__main__":
    facts = {}
    if sys.platform == "linux":
        spare_leaves(2, 2)  # Loads the compiler.
        facts["spare_leaves"] = {"plain": spare_leaves(3000, 1), "stacked": spare_leaves(3000, 6)}
    others = {"flax", "torch_ref", "prodigyopt", "lion_pytorch", "transformers"}
    facts["imported"] = sorted(others & set(sys.modules))
    facts["sharded"] = dict(sharded_cases())
    print(json.dumps(facts))
