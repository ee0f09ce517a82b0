"""`torch_ref` beside the classes that it replaces, on the CPU."""

import json
import pkgutil
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks.optimizer_table import TABLE
from benchmarks.timing import Contender, Figures, Shape, eager
from benchmarks.timm_files import from_timm


class Source(NamedTuple):
    name: str
    load: Callable[[], Any]  # Imports the class.
    ratio: float  # The target: torch_ref's step time over this one's, at most.


def _importable(name: str, path: str, ratio: float) -> Source:
    return Source(name, partial(pkgutil.resolve_name, path), ratio)


SOURCES = {
    "lion": _importable("lion-pytorch", "lion_pytorch:Lion", 0.8),
    "prodigy": _importable("prodigyopt", "prodigyopt:Prodigy", 1.0),
    "adafactor_bv": Source(
        "timm", partial(from_timm, "optim.adafactor_bv", "AdafactorBigVision"), 1.0
    ),
    "adamw_scale": _importable("`torch.optim.AdamW`", "torch.optim:AdamW", 1.15),
    "schedule_free_adamw": _importable("schedulefree", "schedulefree:AdamWScheduleFree", 1.0),
    "schedule_free_sgd": _importable("schedulefree", "schedulefree:SGDScheduleFree", 1.0),
}
# schedulefree takes the gradients for its scratch memory, and ours leaves them alone.
WEIGHED = [name for name, source in SOURCES.items() if source.name != "schedulefree"]
# SOAP's own source is in no package.
FOR_MATRICES = {
    "muon": _importable("muon-optimizer", "muon:SingleDeviceMuon", 1.0),
    "soap": _importable("pytorch_optimizer", "pytorch_optimizer:SOAP", 1.0),
}


def optimizers(
    name: str, shapes: list[Shape], dtype: str = "float32"
) -> Iterator[tuple[str, torch.optim.Optimizer]]:
    """The source and both paths of ours, each on its own copy of one model."""
    row = TABLE[name]
    classes = {
        "source": SOURCES[name].load(),
        "per-tensor": partial(row.torch_class, foreach=False),
        "foreach": partial(row.torch_class, foreach=True),
    }
    for key, make in classes.items():
        yield key, make(_model(shapes, dtype), lr=row.peer.rate, **row.peer.options)


def _model(shapes: list[Shape], dtype: str) -> list[torch.nn.Parameter]:
    generator, params = torch.Generator().manual_seed(0), []
    for shape in shapes:
        value, grad = (torch.rand(2, *shape, generator=generator) - 0.5).to(getattr(torch, dtype))
        params.append(torch.nn.Parameter(0.1 * value))
        params[-1].grad = 0.01 * grad
    return params


def roundings(name: str, shapes: list[Shape]) -> dict[str, Contender]:
    """Ours on bfloat16 weights, with each kind of rounding."""
    row = TABLE[name]
    make = partial(row.torch_class, lr=row.peer.rate, **row.peer.options)
    kinds = "nearest", "stochastic"
    return {kind: eager(make(_model(shapes, "bfloat16"), rounding=kind)) for kind in kinds}


def contenders(name: str, shapes: list[Shape]) -> dict[str, Contender]:
    return {key: eager(optimizer) for key, optimizer in optimizers(name, shapes)}


def on_matrices(name: str, shapes: list[Shape]) -> dict[str, Contender]:
    """The source and ours with their defaults, under which both Muons iterate in bfloat16."""
    options = {"layouts": "oi"} if name == "muon" else {}
    classes = FOR_MATRICES[name].load(), partial(TABLE[name].torch_class, **options)
    source, ours = (make(_model(shapes, "float32"), lr=TABLE[name].peer.rate) for make in classes)
    return {"source": eager(source), "torch_ref": eager(ours)}


def peak_bytes(function: Callable[[], object]) -> int:
    """The most memory that a call holds at once, with the copies that kernels make inside."""
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True, acc_events=True) as run:
        function()
    with tempfile.TemporaryDirectory() as folder:
        run.export_chrome_trace(str(path := Path(folder, "trace.json")))
        events = json.loads(path.read_text())["traceEvents"]
    changes = sorted((x for x in events if x["name"] == "[memory]"), key=lambda x: x["ts"])
    return max(accumulate((x["args"]["Bytes"] for x in changes), initial=0))


def temporaries(name: str, shapes: list[Shape], dtype: str) -> dict[str, Figures]:
    """The peak of a step that finds its state made."""
    found = {}
    for key, optimizer in optimizers(name, shapes, dtype):
        contender = eager(optimizer)
        contender.figures.temporary_bytes = peak_bytes(contender.step)
        found[key] = contender.figures
    return found
