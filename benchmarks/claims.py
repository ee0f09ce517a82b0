"""Try the papers' claims at a small scale, and write one table and one plot.

Every tuned optimizer gets the same search: five rates a factor of two apart, extended until the
best mean over the seeds has a worse neighbour on each side.
"""

import argparse
import functools
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

import optax_ext

try:
    from matplotlib.figure import Figure

    from benchmarks import _claims_tasks as tasks
except ModuleNotFoundError as error:
    print(f"claims needs {error.name}: pip install 'optax-ext[examples]'", file=sys.stderr)
    raise SystemExit(2) from None

MOST_RATES = 10


class Sweep(NamedTuple):
    name: str
    trials: dict[float, list[dict[str, float]]]  # By rate, then by seed.

    def scores(self, rate: float) -> np.ndarray:
        return np.array([trial["score"] for trial in self.trials[rate]])

    @property
    def best(self) -> float:
        """The rate with the lowest mean score. One that diverged on any seed ranks last."""
        return min(self.trials, key=lambda r: np.nan_to_num(self.scores(r).mean(), nan=np.inf))

    @property
    def at_edge(self) -> bool:
        return len(self.trials) > 1 and self.best in (min(self.trials), max(self.trials))


def sweep(name: str, trial: tasks.Trial, rate: float, *, seeds: int, tune: bool = True) -> Sweep:
    """Run one rate, or if `tune` a search that starts around it."""
    result = Sweep(name, {})

    def add(rate: float) -> None:
        result.trials[rate] = [trial(rate, seed) for seed in range(seeds)]
        print(f"{name}, rate {rate:g}: {result.scores(rate).round(3)}", file=sys.stderr)

    for power in range(-2, 3) if tune else [0]:
        add(rate * 2.0**power)
    while result.at_edge and len(result.trials) < MOST_RATES:
        add(result.best * (2 if result.best == max(result.trials) else 0.5))
    return result


def experiments(steps: int, seeds: int) -> dict[str, list[Sweep]]:
    """Sweeps by what they measure. The first of each list is the baseline."""
    run = functools.partial(sweep, seeds=seeds)

    def decayed(factory: Any, decay: float, **options: Any) -> tasks.Factory:
        return lambda rate: factory(
            rate, weight_decay=decay, weight_decay_mask=optax_ext.decay_mask, **options
        )

    # Lion and SophiaG run at lower rates than AdamW, so they get more decay.
    adamw = decayed(optax_ext.adamw_scale, 0.1, scale_lr=False)
    lion, prodigy = decayed(optax_ext.lion, 0.5), decayed(optax_ext.prodigy, 0.1)
    guarded = decayed(optax_ext.prodigy, 0.1, use_bias_correction=True, safeguard_warmup=True)
    sophia_g = decayed(optax_ext.sophia_g, 0.2, batch_size=tasks.BATCH * tasks.CONTEXT)

    def sgd(rate: optax.Schedule) -> Any:
        return optax.sgd(rate, momentum=0.9)

    def sam(rho: float) -> tasks.Trial:
        return tasks.noisy_digits(lambda rate: optax_ext.sam(sgd(rate), rho=rho), 3 * steps)

    def bfloat16(name: str, factory: tasks.Factory) -> Sweep:
        return run(name, tasks.prose(factory, steps, dtype="bfloat16"), tuned.best, tune=False)

    tuned = run("AdamW", tasks.prose(adamw, steps), 0.02)
    return {
        "Held-out loss": [
            tuned,
            run("Prodigy, untuned", tasks.prose(prodigy, steps), 1.0, tune=False),
            run("Prodigy, warm-up options", tasks.prose(guarded, steps), 1.0, tune=False),
            run("Lion", tasks.prose(lion, steps), 0.004),
            run("SophiaG", tasks.prose(sophia_g, steps, hessian=True), 0.004),
            run("SophiaG, half the steps", tasks.prose(sophia_g, steps // 2, hessian=True), 0.004),
            bfloat16("AdamW, bfloat16 + master", lambda r: optax_ext.master_weights(adamw(r))),
            bfloat16("AdamW, plain bfloat16", adamw),
        ],
        "Error with noisy labels, %": [
            run("SGD", tasks.noisy_digits(sgd, 3 * steps), 0.02),
            run("SAM, ρ = 0.05", sam(0.05), 0.02),
            run("SAM, ρ = 0.2", sam(0.2), 0.02),
        ],
    }


def state_bytes() -> dict[str, float]:
    """Bytes of optimizer state for each parameter of the transformer."""
    _, params = tasks.language_model(0)

    def measure(tx: Any, dtype: str = "float32") -> float:
        state = jax.eval_shape(lambda: tx.init(optax.tree.cast(params, dtype)))
        size = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state))
        return size / optax.tree.size(params)

    names = "adamw adamw_scale xadam sam_adamw sophia sophia_g lion prodigy adafactor_bv".split()  # noqa: SIM905
    built = {n: optax_ext.get_optimizer({"optimizer": n, "learning_rate": 1}) for n in names}
    return {name: measure(tx) for name, tx in built.items()} | {
        "adafactor_bv, momentum=None": measure(optax_ext.adafactor_bv(momentum=None)),
        "prodigy, slice_p=11": measure(optax_ext.prodigy(slice_p=11)),
        "lion, state_dtype=bfloat16": measure(optax_ext.lion(state_dtype="bfloat16")),
        "adamw, bfloat16 + master": measure(optax_ext.master_weights(built["adamw"]), "bfloat16"),
    }


def table(results: dict[str, list[Sweep]], sizes: dict[str, float]) -> Iterator[str]:
    """Markdown lines. A ± is the standard deviation over seeds, paired for a difference."""

    def spread(values: np.ndarray, sign: str = "") -> str:
        return f"{values.mean():{sign}.3f} ± {values.std(ddof=1):.3f}"

    yield "| Measure | Run | Rate | Result | Minus the baseline | Seeds better |"
    yield "|---|---|---|---|---|---|"
    for measure, (baseline, *others) in results.items():
        for run in [baseline, *others]:
            scores = run.scores(run.best)
            gaps = scores - baseline.scores(baseline.best)
            rate = f"{run.best:g}" + (" (edge of the sweep)" if run.at_edge else "")
            versus = f"{spread(gaps, '+')} | {np.sum(gaps < 0)} of {len(gaps)}"
            label, versus = (measure, "baseline |") if run is baseline else ("", versus)
            yield f"| {label} | {run.name} | {rate} | {spread(scores)} | {versus} |"
    for index, (name, size) in enumerate(sizes.items()):
        yield f"| {'' if index else 'State, bytes per parameter'} | `{name}` | | {size:.1f} | | |"


def plot(results: dict[str, list[Sweep]], path: Path) -> None:
    figure = Figure(figsize=(11, 5.4), layout="constrained")
    for axes, (measure, runs) in zip(figure.subplots(1, 2), results.items(), strict=True):
        for index, run in enumerate(runs):
            rates, style = sorted(run.trials), dict(color=f"C{index}", label=run.name)
            scores = np.array([run.scores(rate) for rate in rates])
            if len(rates) > 1:
                axes.plot(rates, scores.mean(1), marker=".", **style)
                axes.fill_between(rates, scores.min(1), scores.max(1), fc=f"C{index}", alpha=0.15)
            elif rates[0] in runs[0].trials:
                axes.plot(rates, scores.mean(1), "x+"[index % 2], markersize=10, **style)
            else:  # Prodigy's rate is not on this scale.
                axes.axhline(scores.mean(), linestyle="--", **style)
        axes.set(xscale="log", xlabel="peak learning rate", title=measure)
        axes.tick_params(which="minor", labelbottom=False)
        axes.legend(fontsize="small", ncols=2, loc="upper center", bbox_to_anchor=(0.5, -0.15))
    figure.suptitle("Lower is better. Lines are means over seeds, and bands their range.", size=10)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.claims", description=__doc__)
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

    results = experiments(args.steps, args.seeds)
    trials = {measure: dict(runs) for measure, runs in results.items()}
    (args.out / "trials.json").write_text(json.dumps(trials, indent=1))
    text = "\n".join(table(results, state_bytes()))
    (args.out / "table.md").write_text(text + "\n", encoding="utf-8")
    plot(results, args.out / "claims.png")
    print(f"{text}\n\nThe table, the plot and every trial are in {args.out}")


if __name__ == "__main__":
    main()
