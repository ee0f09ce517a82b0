"""The memory that saving and loading a run take: `python -m benchmarks.saving`. It needs Linux.

Each figure is the rise of the peak resident memory (`VmHWM`) during one call, beyond the run's own
arrays, as a share of those. Each run is measured in a new process.
"""

import multiprocessing
import re
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax
import torch

import optax_ext
from benchmarks._markdown import table
from optax_ext import interop

RUNS = {
    "100 equal leaves": ([(1024, 1024)] * 100, torch.float32),
    "One leaf of 100M entries, and 5 of 1M": ([(10240, 9766), *[(1000, 1000)] * 5], torch.float32),
    "The same in bfloat16": ([(10240, 9766), *[(1000, 1000)] * 5], torch.bfloat16),
}


def _rise(call: Callable[[], Any]) -> int:
    def peak() -> int:
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from here.
    start = peak()
    jax.block_until_ready(call())
    return peak() - start


def extra_memory(shapes: list[tuple[int, int]], dtype: torch.dtype) -> tuple[int, float, float]:
    """The bytes of a run of Adam, and the shares of that which a save and a load add."""
    model = torch.nn.ParameterList(torch.rand(shape, dtype=dtype) for shape in shapes)
    optimizer = torch.optim.Adam(model.parameters())
    for param in model:
        param.grad = param.detach()
    optimizer.step()
    run = interop.to_optax(model, optimizer, trial=False)
    size = sum(
        x.nbytes for x in jax.tree.leaves(jax.block_until_ready((run.params, run.opt_state)))
    )
    with tempfile.TemporaryDirectory() as folder:
        saving = _rise(lambda: run.save(folder))
        loading = _rise(lambda: vars(optax_ext.load_run(folder))) - size
    return size, saving / size, loading / size


def main() -> None:
    rows = []
    for name, run in RUNS.items():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            size, *shares = process.submit(extra_memory, *run).result()
        rows.append([name, f"{size / 1e6:,.0f} MB", *(f"{x:.0%}" for x in shares)])
    print(table(["Parameters", "Run", "`save`", "`load_run`"], rows))


if __name__ == "__main__":
    main()
