"""Time steps and compiles beside stock Optax, and torch_ref beside the classes that it replaces."""

import argparse
import contextlib
import gc
import json
import os
import platform
import re
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

import jax
import optax
import torch

from benchmarks._optimizers import MATCHES
from benchmarks.speed import _measuring as measure
from benchmarks.speed import _report
from benchmarks.timing import GROWTH, MATRICES, MODELS, OTHERS, QUICK, Figures, Model

PARTS = {
    "base": "large leaves, beside stock Optax",
    "matrices": "Muon and SOAP in both frameworks, beside their peers",
    "memory": "8-bit state beside float32, and stochastic rounding beside nearest",
    "torch_ref": "its time and temporaries, beside its sources', and the cost of its rounding",
    "many": "small leaves, packed and not",
    "growth": "compile time, on 500 and on 2,000 leaves",
    "large": "as base, on the tenfold model (not by default)",
}


def parts(
    args: argparse.Namespace, models: Mapping[str, Model]
) -> Iterator[tuple[str, measure.Measured]]:
    """Each chosen part, under the name that its figures are kept by."""
    names = args.optimizers or measure.TIMED
    for part in args.parts:
        if part == "torch_ref":
            yield "torch_ref, Large leaves", measure.references(models["base"], names)
            yield "torch_ref, Many leaves", measure.references(models["many"], names)
            yield "rounding, Large leaves", measure.roundings(models["base"], names)
            yield "rounding, Many leaves", measure.roundings(models["many"], names)
            for dtype in _report.BYTES:
                yield f"temporaries, {dtype}", measure.temporaries(models["one leaf"], dtype, names)
        elif part == "matrices":
            for key in MATRICES:
                yield f"matrices, {key}", measure.matrices(models[key], names)
        elif part == "memory":
            yield part, measure.less_memory(models["base"], names)
        elif part == "many":
            yield part, measure.many_leaves(models[part], names)
        elif part == "growth":
            few, many = (models[key] for key in GROWTH)
            yield part, measure.growth(few, many, args.optimizers or measure.GROWING)
        else:
            yield part, measure.large_leaves(models[part], names, args.torch_compile)


def describe() -> dict[str, str]:
    """The machine and the versions."""
    processor = platform.machine()
    with contextlib.suppress(OSError, IndexError):
        processor = re.findall(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())[0]
    return {
        "Processor": processor,
        "Cores": str(os.cpu_count()),
        "JAX": jax.__version__,
        "Optax": optax.__version__,
        "PyTorch": torch.__version__,
        "PyTorch's threads": str(torch.get_num_threads()),
    }


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.speed", description=__doc__)
    add = parser.add_argument
    meanings = "; ".join(f"{name}: {meaning}" for name, meaning in PARTS.items())
    add("--parts", nargs="+", choices=PARTS, default=[*PARTS][:-1], help=meanings)
    add("--optimizers", nargs="+", choices=measure.TIMED, metavar="NAME", help="%(choices)s")
    add("--torch-compile", action="store_true", help="on large leaves, also torch_ref compiled")
    add("--quick", action="store_true", help="tiny models, whose figures mean nothing")
    add("--out", type=Path, default=Path("out/speed"))
    args = parser.parse_args(argv)
    if jax.default_backend() != "cpu" or torch.cuda.is_available():
        parser.error("this times a CPU: set CUDA_VISIBLE_DEVICES='', or run benchmarks.gpu")
    return args


def write(
    found: Mapping[str, _report.Part], models: Mapping[str, Model], about: dict[str, str], out: Path
) -> None:
    """Write the tables to speed.md, and every sample to speed.json."""
    if not all(MATCHES[name].matrices_only for name in found.get("base", {})):
        about = about | {
            "Add, GB/s": f"{_report.bandwidth(found['base'], models['base']) / 1e9:.0f}"
        }
    (out / "speed.md").write_text(_report.markdown(found, models, about), encoding="utf-8")
    (out / "speed.json").write_text(json.dumps({"about": about, **found}, default=asdict, indent=1))


def main(argv: Sequence[str] | None = None) -> None:
    args, start = parse(argv), time.perf_counter()
    args.out.mkdir(parents=True, exist_ok=True)
    models, about = QUICK if args.quick else MODELS | OTHERS, describe()
    found: dict[str, dict[str, dict[str, Figures]]] = {}
    gc.freeze()  # Or each collection would walk the frameworks' own objects again.
    try:
        for part, results in parts(args, models):
            for name, figures in results:
                found.setdefault(part, {})[name] = figures
                write(found, models, about | {"Minutes": "unfinished"}, args.out)
                print(f"[{time.perf_counter() - start:3.0f} s] {part}: {name}", flush=True)
    finally:
        gc.unfreeze()
    write(found, models, about | {"Minutes": f"{(time.perf_counter() - start) / 60:.1f}"}, args.out)
    print(f"\n{(args.out / 'speed.md').read_text(encoding='utf-8')}")
    print(f"Wrote speed.md and speed.json in {args.out}")


if __name__ == "__main__":
    jax.config.update("jax_enable_compilation_cache", False)
    with tempfile.TemporaryDirectory() as cold:
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", cold)
        main()
