"""Try the papers' claims and the ways to save memory at a small scale, and write the results."""

import argparse
import json
import sys
from pathlib import Path

try:
    from benchmarks.claims import _experiments, _report
    from benchmarks.claims._sweeps import Sweep
except ModuleNotFoundError as error:
    print(f"claims needs {error.name}: pip install 'optax-ext[examples]'", file=sys.stderr)
    raise SystemExit(2) from None

PARTS = "papers", "memory"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.claims", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--steps", type=int, default=1200, help="on text; thrice that on digits")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--out", type=Path, default="out/claims", help="a folder (%(default)s)")
    args = parser.parse_args()
    if min(args.steps, args.seeds) < 2:
        parser.exit(2, "claims: --steps and --seeds must be at least 2\n")
    try:
        args.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.exit(2, f"claims: --out must be a folder: {error}\n")

    parts, trials = list[str](), dict[str, list[Sweep]]()
    if "papers" in args.parts:
        trials |= (papers := _experiments.papers(args.steps, args.seeds))
        parts += [_report.ranking(measure, runs) for measure, runs in papers.items()]
    if "memory" in args.parts:
        trials |= (memory := _experiments.saving_memory(args.steps, args.seeds))
        share = "Of this model's {:,} parameters, {:.1%} have 8-bit state."
        parts += [_report.costs(memory), share.format(*_experiments.quantised())]
    by_run = {measure: dict(runs) for measure, runs in trials.items()}
    (args.out / "trials.json").write_text(json.dumps(by_run, indent=1))
    text = "\n\n".join(parts)
    (args.out / "table.md").write_text(text + "\n", encoding="utf-8")
    if "papers" in args.parts:
        _report.plot(papers, args.out / "claims.png")
    print(f"{text}\n\nThe results and every trial are in {args.out}")


if __name__ == "__main__":
    main()
