"""Compile every optimizer for an H100 or a TPU v5e, and check the optimized programs."""

import argparse
import json
import math
import subprocess
import sys
from pathlib import Path

import jax

from benchmarks._markdown import table
from benchmarks._optimizers import MATCHES
from benchmarks.accelerators import _compilers
from benchmarks.accelerators._checks import Check
from benchmarks.accelerators._worker import PLANTED

Rows = dict[str, dict[str, Check]]

LEGEND = """\
Compiled for these devices with JAX {version}; nothing ran on them. Each program is one donated step
on two matrices of 134M entries and a bias. A cell is a figure, with its bound in brackets.

- undonated: parameter and state buffers that no result reuses.
- host calls: callbacks and transfers to the host.
- temporaries: scratch memory, as a share of one float32 matrix.
- lost roundings: roundings to 16 bits, between a gradient and its parameter, that the compiler
  removed or is free to skip.
- fusions: the bound is the count of stock Optax's counterpart.
- exchange: on four chips, with one matrix of 2M entries split by rows and one by columns, the
  largest array that travels, as a share of one matrix.
- packed fusions: with `pack=True`, on 64 matrices of 16K entries in two shapes. The bound allows
  one for each leaf on an H100, two on a TPU, and 40 more. Stock Optax's count is beside it.
- 8-bit temporaries: with `state_dtype="8bit"`, the scratch memory of a step on 12 matrices of 42M
  entries, in float32 matrices. A copy of one whole slot of the state would be 12.
- 8-bit exchange: as for exchange, and with two more matrices whose blocks cross the chips.
- planted faults: for each check, a transformation that it must refuse."""


def compile_all(targets: list[str], names: list[str], out: Path) -> dict[str, Rows]:
    """Run one worker for each compiler, side by side."""
    environments = {t: _compilers.environment(t, _compilers.locate(t)) for t in targets}
    out.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, "-m", "benchmarks.accelerators._worker"]
    workers = {
        target: subprocess.Popen([*command, target, str(out), *names], env=environment)
        for target, environment in environments.items()
    }
    if broken := [_compilers.NAMES[t] for t, worker in workers.items() if worker.wait()]:
        raise SystemExit(f"Compiling for {' and '.join(broken)} failed: see the error above")
    results = {}
    for target in targets:
        rows = json.loads((out / f"{target}.json").read_text())
        results[target] = {
            name: {check: Check(*pair) for check, pair in row.items()} for name, row in rows.items()
        }
    return results


def _as_expected(name: str, check: Check) -> bool:
    return check.ok != (name == PLANTED)


def failures(results: dict[str, Rows]) -> list[str]:
    """The checks that an optimizer failed or that a planted fault passed."""
    return [
        f"{_compilers.NAMES[target]}, {name}: {label} is {check.value:.3g} against a bound of "
        f"{check.bound:.3g}"
        for target, rows in results.items()
        for name, row in rows.items()
        for label, check in row.items()
        if not _as_expected(name, check)
    ]


def markdown(results: dict[str, Rows]) -> str:
    """A table for each device, and the reasons for the wider bounds."""

    def cell(name: str, check: Check | None) -> str:
        if check is None:
            return "not compiled"
        bound = f" ({round(check.bound, 3):g})" if math.isfinite(check.bound) else ""
        text = f"{round(check.value, 3):g}{bound}"
        return text if _as_expected(name, check) else f"**{text} FAILED**"

    parts = ["# Accelerators", LEGEND.format(version=jax.__version__)]
    for target, rows in results.items():
        labels = [*dict.fromkeys(label for row in rows.values() for label in row)]
        lines = [[name, *(cell(name, row.get(x)) for x in labels)] for name, row in rows.items()]
        parts += [f"## {_compilers.NAMES[target]}", table(["", *labels], lines)]
    bounds = {name: MATCHES[name].bounds for name in rows if name != PLANTED}
    if reasons := [f"- {name}: {x.reason}" for name, x in bounds.items() if x.reason]:
        parts += ["## Wider bounds", "\n".join(reasons)]
    return "\n\n".join(parts) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.accelerators", description=__doc__)
    parser.add_argument(
        "--targets",
        nargs="+",
        choices=_compilers.NAMES,
        default=["cuda"],
        help="cuda by default; tpu needs the package libtpu, which this command does not install",
    )
    parser.add_argument(
        "--optimizers",
        nargs="+",
        choices=MATCHES,
        default=MATCHES,
        metavar="NAME",
        help=", ".join(MATCHES),
    )
    parser.add_argument(
        "--out", type=Path, default=Path("out/accelerators"), help="for the table and the HLO"
    )
    args = parser.parse_args()
    results = compile_all(list(args.targets), list(args.optimizers), args.out)
    report = markdown(results)
    print(report)
    (args.out / "accelerators.md").write_text(report, encoding="utf-8")
    if failed := failures(results):
        raise SystemExit("\n".join([*failed, f"The optimized programs are in {args.out}"]))


if __name__ == "__main__":
    main()
