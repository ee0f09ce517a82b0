"""The peak memory of a check with `float64=False`, beside that of the port's own gradient step.

    python -m benchmarks.sharded_memory record out/mlp.safetensors
    python -m benchmarks.sharded_memory step out/mlp.safetensors
    python -m benchmarks.sharded_memory check out/mlp.safetensors

The port is sharded over 4 virtual devices, and holds weights of its own. Its check also finds a
missing `psum`. Each step prints its peak resident memory. It is for Linux.
"""

import argparse
import functools
import resource
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import P

from parity_tests import compare_recording, record_model

_WIDTH, _DEPTH = 1024, 12  # 101 million weights.
_BATCH = np.random.default_rng(0).normal(size=(128, _WIDTH)).astype(np.float32)


def record(path: Path) -> None:
    from torch import nn

    sizes = {"up": (_WIDTH, 4 * _WIDTH), "down": (4 * _WIDTH, _WIDTH)}
    layers = ({k: nn.Linear(*x, bias=False) for k, x in sizes.items()} for _ in range(_DEPTH))

    def loss(model: Any, x: Any) -> Any:
        for block in model:
            x = x + block.down(block.up(x).tanh())
        return x.square().mean()

    model = nn.ModuleList(map(nn.ModuleDict, layers))
    record_model(path, model, [_BATCH], torch_loss=loss, float64=False)


def _params() -> Any:
    def layer(rows: int, columns: int, spec: Any) -> Any:
        return {"kernel": jax.device_put(np.full((rows, columns), 1e-3, np.float32), spec)}

    up, down = (_WIDTH, 4 * _WIDTH, P(None, "model")), (4 * _WIDTH, _WIDTH, P("model"))
    return [{"up": layer(*up), "down": layer(*down)} for _ in range(_DEPTH)]


def _loss(params: Any, x: Any, *, sums: bool = True) -> Any:
    @jax.shard_map(in_specs=(P(), P(None, "model"), P("model")), out_specs=P(), check_vma=sums)
    def mlp(x: Any, up: Any, down: Any) -> Any:
        part = jnp.tanh(x @ up) @ down
        return jax.lax.psum(part, "model") if sums else part

    for block in params:
        x = x + mlp(x, block["up"]["kernel"], block["down"]["kernel"])
    return jnp.square(x).mean()


def step(_: Path) -> None:
    jax.block_until_ready(jax.jit(jax.value_and_grad(_loss))(_params(), _BATCH))


def check(path: Path) -> None:
    params = _params()
    for sums in (True, False):
        print(compare_recording(path, params, jax_loss=functools.partial(_loss, sums=sums)))


def _peak() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


if __name__ == "__main__":
    steps = {each.__name__: each for each in (record, step, check)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=steps)
    parser.add_argument("path", type=Path)
    args = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", 4)
    with jax.set_mesh(jax.make_mesh((4,), ("model",), (jax.sharding.AxisType.Auto,))):
        before = _peak()
        steps[args.step](args.path)
    print(f"The peak is {_peak() / 1e9:.2f} GB, up from {before / 1e9:.2f} GB")
