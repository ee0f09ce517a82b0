"""The checker's own pairs, with both sides on the device."""

import functools
from collections.abc import Collection

import torch

from benchmarks.gpu._jobs import Job, Record
from parity_tests._optimizer._stepping import jax_device
from parity_tests.pairs import load_pairs

pairs = functools.cache(load_pairs)


def check(name: str, case: str, dtype: str, steps: int, device: str) -> Record:
    """Compare one case. Only float64 looks ahead, since that is done in float64 anyway."""
    pair = pairs()[name]
    chosen = next(each for each in pair.cases if each.description == case)
    settings = {} if dtype == "float64" else {"horizon": 0}
    report = pair.compare(chosen, steps=steps, dtype=dtype, device=device, **settings)
    on_device = jax_device(torch.device(device)).platform == ("cpu" if device == "cpu" else "gpu")
    ok = report.ok and on_device
    figures = ("max_error", "floor_multiple", "horizon", "not_reached")
    data = report.to_dict()
    record = {"ok": ok, "computed_on": report.device, **{key: data[key] for key in figures}}
    return record if ok else record | {"error": str(report)}


def jobs(names: Collection[str] | None, steps: int, device: str) -> list[Job]:
    """Every case in float64 and in float32, and each pair's first case in bfloat16."""
    return [
        Job(
            "pairs",
            check,
            dict(name=name, case=case.description, dtype=dtype, steps=steps, device=device),
        )
        for dtype, count in {"float64": None, "float32": None, "bfloat16": 1}.items()
        for name, pair in pairs().items()
        if not names or name in names
        for case in pair.cases[:count]
    ]
