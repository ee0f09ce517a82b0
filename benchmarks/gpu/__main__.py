"""Check every pair and move runs on a GPU, then time the steps there."""

import argparse
import json
import os
import platform
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import jax
import optax
import torch

from benchmarks.gpu import _jobs, _moves, _pairs, _steps
from benchmarks.gpu._summary import markdown
from benchmarks.optimizer_table import TABLE
from benchmarks.timing import MODELS
from parity_tests._optimizer import DEFAULT_STEPS
from parity_tests.pairs import left_out

STAGES = ("pairs", "moves", "steps")
_CHECKS_SHARE = 0.6  # Of the time, if the timings are still to come.


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.gpu", description=__doc__, epilog="Exits 1 if any job failed."
    )
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="a pair or an optimizer (default: all)")
    add("--stages", nargs="+", choices=STAGES, default=STAGES)
    add("--steps", type=int, default=DEFAULT_STEPS, help="for each case (default: %(default)s)")
    add("--models", nargs="+", choices=MODELS, default=["large", "many"], help="to be timed")
    add("--minutes", type=float, default=7.5, help="then what is left fails (default: 7.5)")
    add(
        "--workers",
        type=int,
        default=min(16, os.cpu_count() or 1),
        help="processes for the checks, each with about 1 GB of the card; 0 runs all in this one",
    )
    add("--quick", action="store_true", help="tiny models, and a CPU will do: to try the program")
    add("--out", type=Path, default=Path("out/gpu.json"))
    args = parser.parse_args(argv)
    if unknown := set(args.names) - {*_pairs.pairs(), *TABLE}:
        parser.error(f"no pair or optimizer is called {', '.join(sorted(unknown))}")
    if args.steps < 1 or args.workers < 0 or not 0 < args.minutes < float("inf"):
        parser.error("--steps and --minutes must be positive, and --workers at least 0")
    found = {"PyTorch": torch.cuda.is_available(), "JAX": jax.default_backend() == "gpu"}
    lacking = [framework for framework, has_gpu in found.items() if not has_gpu]
    if len(lacking) == 1 or (lacking and not args.quick):
        parser.error(f"there is no GPU in {' or '.join(lacking)}")
    args.device = "cpu" if lacking else "cuda"
    return args


def _save(data: object, path: Path) -> None:
    """Replace the file in one move, so that a run which is killed leaves a whole one."""
    draft = path.with_name(f"{path.name}.partial")
    draft.write_text(json.dumps(data, indent=1), encoding="utf-8")
    draft.replace(path)


def main(argv: Sequence[str] | None = None) -> int:
    start, args = time.monotonic(), parse(argv)
    jobs = [
        *_moves.jobs(args.names, args.device),
        *_pairs.jobs(args.names, args.steps, args.device),
        *_steps.jobs(args.names, args.models, args.quick, args.device),
    ]
    jobs = [job for job in jobs if job.stage in args.stages]
    if not jobs:
        raise SystemExit(f"{' and '.join(args.stages)} have no job for {', '.join(args.names)}")
    timings = [job for job in jobs if job.stage == "steps"]
    checks = [job for job in jobs if job.stage != "steps"]

    about = {module.__name__: module.__version__ for module in (torch, jax, optax)}
    about |= {"python": platform.python_version(), "device": jax.devices()[0].device_kind}
    about |= {f"left out, {family}": why for family, why in left_out().items()}
    print(*(f"{key}: {value}" for key, value in about.items()), sep="\n", flush=True)
    records: list[_jobs.Record] = []
    data = {"about": about, "jobs": len(jobs), "ok": False, "records": records}
    args.out.parent.mkdir(parents=True, exist_ok=True)
    _save(data, args.out)
    for some, workers, share in (
        (checks, args.workers, _CHECKS_SHARE if timings else 1),
        (timings, min(args.workers, 1), 1),
    ):
        seconds = 60 * args.minutes * share - (time.monotonic() - start)
        for record in _jobs.run(some, workers, seconds):
            records.append(record | {"ended_at": time.monotonic() - start})
            _save(data, args.out)
        print(f"[{time.monotonic() - start:3.0f} s] {len(records)} of {len(jobs)} jobs", flush=True)
    ok = all(record["ok"] for record in records)
    _save(data | {"ok": ok}, args.out)
    print(markdown(records), f"Wrote {args.out}", sep="\n")
    return 0 if ok else 1


if __name__ == "__main__":
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # For the workers, which fill the cores.
    sys.exit(main())
