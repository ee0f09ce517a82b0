"""What is compared with what."""

import functools
from typing import Any

import jax
import optax

import optax_ext
from benchmarks.claims import _tasks as tasks
from benchmarks.claims._sweeps import Sweep, sweep


def _decayed(factory: Any, decay: float, **options: Any) -> tasks.Factory:
    return functools.partial(
        factory, weight_decay=decay, weight_decay_mask=optax_ext.decay_mask, **options
    )


# Lion and SophiaG run at lower rates than AdamW, so they get more decay.
ADAMW = _decayed(optax_ext.adamw_scale, 0.1, scale_lr=False)
NEAREST_ADAMW = _decayed(optax_ext.adamw_scale, 0.1, scale_lr=False, rounding="nearest")
LION, PRODIGY = _decayed(optax_ext.lion, 0.5), _decayed(optax_ext.prodigy, 0.1)
GUARDED_PRODIGY = _decayed(optax_ext.prodigy, 0.1, use_bias_correction=True, safeguard_warmup=True)
SOPHIA_G = _decayed(optax_ext.sophia_g, 0.2, batch_size=tasks.BATCH * tasks.CONTEXT)
MUON, SOAP = _decayed(optax_ext.muon, 0.1), _decayed(optax_ext.soap, 0.1)
MATCHED_MUON = _decayed(optax_ext.muon, 0.1, adjust_lr_fn="match_rms_adamw")
SCHEDULE_FREE = _decayed(optax_ext.schedule_free_adamw, 0.1)

WIDE = 64  # The least width at which every matrix of the block gets 8-bit state.
# The dtype of the weights, the optimizer's options, and whether `stochastic_rounding` is around it.
WAYS: dict[str, tuple[str, dict[str, str], bool]] = {
    "8-bit state": ("float32", {"state_dtype": "8bit"}, False),
    "stochastic bfloat16 state": ("float32", {"state_dtype": "bfloat16"}, True),
    "plain bfloat16 state": ("float32", {"state_dtype": "bfloat16"}, False),
    "bfloat16 weights": ("bfloat16", {}, False),
    "bfloat16 weights, rounded to the nearest": ("bfloat16", {"rounding": "nearest"}, False),
    "bfloat16 weights and 8-bit state": ("bfloat16", {"state_dtype": "8bit"}, False),
}


def cautious_adamw(rate: optax.Schedule) -> Any:
    return optax.chain(
        optax_ext.cautious(optax.scale_by_adam()),
        optax.add_decayed_weights(0.1, optax_ext.decay_mask),
        optax.scale_by_learning_rate(rate),
    )


def papers(steps: int, seeds: int) -> dict[str, list[Sweep]]:
    """Sweeps by what they measure. The first of each list is the baseline."""
    run = functools.partial(sweep, seeds=seeds)

    def sgd(rate: optax.Schedule) -> Any:
        return optax.sgd(rate, momentum=0.9)

    def sam(rho: float) -> tasks.Trial:
        return tasks.noisy_digits(lambda rate: optax_ext.sam(sgd(rate), rho=rho), 3 * steps)

    def bfloat16(name: str, factory: tasks.Factory) -> Sweep:
        return run(name, tasks.prose(factory, steps, dtype="bfloat16"), tuned.best, tune=False)

    tuned = run("AdamW", tasks.prose(ADAMW, steps), 0.02)
    return {
        "Held-out loss": [
            tuned,
            run("SOAP", tasks.prose(SOAP, steps), 0.02),
            run("Muon", tasks.prose(MUON, steps), 0.02),
            run("Muon, match_rms_adamw", tasks.prose(MATCHED_MUON, steps), 0.02),
            run("Cautious AdamW", tasks.prose(cautious_adamw, steps), 0.02),
            run("Schedule-free AdamW", tasks.prose(SCHEDULE_FREE, steps, schedule_free=True), 0.02),
            run("Prodigy, untuned", tasks.prose(PRODIGY, steps), 1.0, tune=False),
            run("Prodigy, warm-up options", tasks.prose(GUARDED_PRODIGY, steps), 1.0, tune=False),
            run("Lion", tasks.prose(LION, steps), 0.004),
            run("SophiaG", tasks.prose(SOPHIA_G, steps, hessian=True), 0.004),
            run("SophiaG, half the steps", tasks.prose(SOPHIA_G, steps // 2, hessian=True), 0.004),
            bfloat16("AdamW, bfloat16 + master", lambda r: optax_ext.master_weights(ADAMW(r))),
            bfloat16("AdamW, plain bfloat16", NEAREST_ADAMW),
        ],
        "Error with noisy labels, %": [
            run("SGD", tasks.noisy_digits(sgd, 3 * steps), 0.02),
            run("SAM, ρ = 0.05", sam(0.05), 0.02),
            run("SAM, ρ = 0.2", sam(0.2), 0.02),
        ],
    }


def saving_memory(steps: int, seeds: int) -> dict[str, list[Sweep]]:
    """For each optimizer, float32 and then each way to save memory, at float32's best rate."""
    run = functools.partial(sweep, seeds=seeds)

    def compare(name: str, factory: Any, rate: float, tune: bool = True) -> list[Sweep]:
        def trial(dtype: str, options: dict[str, str], stochastic: bool) -> tasks.Trial:
            own = functools.partial(factory, **options)
            return tasks.prose(own, steps, width=WIDE, dtype=dtype, stochastic=stochastic)

        baseline = run(f"{name}, float32", trial("float32", {}, False), rate, tune=tune)
        others = (
            run(f"{name}, {k}", trial(*x), baseline.best, tune=False) for k, x in WAYS.items()
        )
        return [baseline, *others]

    return {
        "AdamW": compare("AdamW", ADAMW, 0.01),
        "Lion": compare("Lion", LION, 0.001),
        "Prodigy": compare("Prodigy", GUARDED_PRODIGY, 1.0, tune=False),
    }


def quantised() -> tuple[int, float]:
    """How many parameters the wide transformer has, and the share of them that gets 8-bit codes."""
    _, params = tasks.language_model(0, WIDE)
    state = jax.eval_shape(optax_ext.lion(state_dtype="8bit").init, params)
    size = optax.tree.size(params)
    return size, sum(x.size for x in jax.tree.leaves(state) if x.dtype == "uint8") / size
