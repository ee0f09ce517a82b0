"""Time every optimizer's step beside stock Optax, PyTorch and the memory bandwidth."""

import argparse
import gc
import math
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path

import jax
import optax

from benchmarks._optimizers import MATCHES
from benchmarks.speed import _report
from benchmarks.speed._jax_side import JaxSide
from benchmarks.speed._models import MODELS, QUICK, Model
from benchmarks.speed._results import Result, verdicts
from benchmarks.speed._timing import interleave

TIMED = [name for name, match in MATCHES.items() if match.ratio]
MUON = "torch_optim.muon"


def measure(label: str, model: Model, names: list[str], pytorch: str) -> Iterator[Result]:
    """Time optimizers on one model. Only one optimizer's states are in memory at a time."""
    jax_side, torch_side = JaxSide(model.shapes), None
    if pytorch != "none":
        from benchmarks.speed._torch_side import TorchSide

        torch_side = TorchSide(jax_side.params, jax_side.grads, compiled=pytorch == "all")
    sizes = [math.prod(shape) for shape in model.shapes]
    for name in names:
        twin = name.startswith("torch_optim.")  # These have no target for compile time.
        contenders = jax_side.contenders(MATCHES[name], 1 if twin else model.compiles)
        contenders["add in jax"] = jax_side.add()
        if torch_side:
            contenders |= torch_side.contenders(name)
        interleave(list(contenders.values()), model.rounds)
        figures = {key: contender.figures for key, contender in contenders.items()}
        del contenders
        gc.collect()
        yield Result(label, name, sum(sizes), len(sizes), max(sizes), figures)


def run(args: argparse.Namespace, about: dict[str, str]) -> Iterator[Result]:
    """Every chosen optimizer on every chosen model. What is left out is noted in `about`."""
    for label, model in (QUICK if args.quick else MODELS).items():
        if label not in args.models:
            continue
        names = [name for name in TIMED if name in (args.optimizers or TIMED)]
        on_cpu = jax.default_backend() == "cpu"
        if label == "large" and on_cpu and not (args.optimizers or args.quick):
            names.remove(MUON)
            about["left out"] = f"{MUON} on the large model, 10 TFLOP a step; name it to run it"
        if general := [name for name in names if not MATCHES[name].matrices_only]:
            yield from measure(label, model, general, args.pytorch)
        if special := [name for name in names if MATCHES[name].matrices_only]:
            matrices = model._replace(shapes=[s for s in model.shapes if len(s) == 2])
            about["matrices only"] = ", ".join(special)
            yield from measure(label, matrices, special, "none")


def describe(pytorch: str) -> dict[str, str]:
    """Versions and devices, with a warning if only one framework sees an accelerator."""
    about = {"jax": jax.__version__, "optax": optax.__version__}
    about |= {"jax device": jax.devices()[0].device_kind, "cpu cores": str(os.cpu_count())}
    if pytorch != "none":
        from benchmarks.speed import _torch_side

        about |= _torch_side.describe()
        if jax.default_backend() != ("gpu" if _torch_side.ON_GPU else "cpu"):
            about["warning"] = "JAX and PyTorch see different devices, and are not compared"
    return about


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.speed", description=__doc__)
    parser.add_argument(
        "--models",
        nargs="+",
        choices=MODELS,
        default=MODELS,
        help="27.8M parameters in 76 leaves, ten times as many, or 580 small leaves",
    )
    parser.add_argument(
        "--optimizers", nargs="+", choices=TIMED, metavar="NAME", help=", ".join(TIMED)
    )
    parser.add_argument(
        "--pytorch",
        choices=["all", "eager", "none"],
        default="eager",
        help="all adds torch.compile, which is slow to compile (default: eager)",
    )
    parser.add_argument("--quick", action="store_true", help="tiny models, to try the program")
    parser.add_argument("--out", type=Path, default=Path("out/speed"))
    args = parser.parse_args(argv)
    if args.pytorch != "none" and not find_spec("torch"):
        parser.error("needs PyTorch: pip install 'optax-ext[torch]', or pass --pytorch none")
    return args


def main(argv: Sequence[str] | None = None) -> None:
    args, start = parse(argv), time.perf_counter()
    args.out.mkdir(parents=True, exist_ok=True)
    about, results = describe(args.pytorch), []
    if args.quick:
        about["quick"] = "tiny models, whose figures mean nothing"
    print(*(f"{key}: {value}" for key, value in about.items()), sep="\n")
    gc.freeze()  # Or each collection would walk the frameworks' own objects again.
    try:
        for result in run(args, about):
            results.append(result)
            times = ", ".join(f"{k} {1e3 * x.seconds:.1f}" for k, x in result.contenders.items())
            elapsed = time.perf_counter() - start
            print(f"[{elapsed:3.0f} s] {result.model}, {result.optimizer}: {times} ms", flush=True)
    except BaseException:
        about["incomplete"] = "the run stopped early"
        raise
    finally:
        gc.unfreeze()
        if results:
            _report.write(results, verdicts(results, "warning" not in about), about, args.out)
    print((args.out / "speed.md").read_text(encoding="utf-8"))
    print(f"Wrote speed.md, speed.json and speed.png in {args.out}")


if __name__ == "__main__":
    jax.config.update("jax_enable_compilation_cache", False)
    with tempfile.TemporaryDirectory() as cold:
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", cold)
        main()
