"""Other people's PyTorch optimizers against their namesakes in Optax.

Each cause was read from the two sources, and is proved by a mended pair that matches. A hint is
right if its label is among the row's, and wrong if it is any other but Unknown. The whole table:

    python -m tests.parity_tests.optimizer.namesakes
"""

import collections
import sys
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
import pytorch_optimizer as po
import schedulefree
from optax import contrib

from benchmarks.timm_files import from_timm
from parity_tests import compare


class Namesakes(NamedTuple):
    make_torch: object
    tx: object
    cause: str
    labels: set
    torch_mend: dict = {}  # noqa: RUF012
    mended_tx: object = None
    mended_options: dict = {}  # noqa: RUF012
    options: dict = {}  # noqa: RUF012

    def compare(self, **options):
        return compare(self.make_torch, self.tx, **self.options | options)

    def compare_mended(self, **options):
        make_torch = partial(self.make_torch, **self.torch_mend)
        options = self.options | self.mended_options | options
        return compare(make_torch, self.mended_tx or self.tx, **options)

    def grade(self, report):
        named = {hint.partition(":")[0].split(" by ")[0] for hint in report.hints} - {"Unknown"}
        if report.ok:
            return "missed"
        return "wrong" if named - self.labels else "right" if named else "Unknown"


def timm(module, name, **options):
    return partial(from_timm(f"optim.{module}", name), **options)


def yogi_from(first_moment):
    tx = optax.yogi(1e-2)

    def init(params):
        return optax.tree.set(tx.init(params), mu=optax.tree.full_like(params, first_moment))

    return optax.GradientTransformation(init, tx.update)


def nadamw_as_in_timm():
    adam = optax.scale_by_adam()

    def update(grads, state, params):
        _, state = adam.update(grads, state)
        ahead = optax.tree.update_moment(grads, state.mu, 0.9, 1)
        m = optax.tree.bias_correction(ahead, 0.9, state.count)
        v = optax.tree.bias_correction(state.nu, 0.999, state.count)
        steps = jax.tree.map(lambda m, v, p: m / (jnp.sqrt(v) + 1e-8) + 0.01 * p, m, v, params)
        return optax.tree.scale(-1e-3, steps), state

    return optax.GradientTransformation(adam.init, update)


def schedule_free_from_one(direction, peak):
    """The wrapper counts from 1 and the optimizer inside from 0, so each needs its own ramp."""
    ramp = optax.linear_schedule(0, peak, 5)
    inner = optax.chain(direction, optax.scale_by_learning_rate(lambda t: ramp(t + 1)))
    return contrib.schedule_free(inner, ramp)


RMS = optax.scale_by_rms(0.999, eps_in_sqrt=False, bias_correction=True)
WARM_UP = {"Schedule off", "Schedule", "Step size"}
NO_SCALAR = {"leaves": {"tall": (24, 17), "wide": (16, 21), "bias": (7,), "tiny": (3, 4)}}

NAMESAKES = {
    "timm AdaBelief": Namesakes(
        timm("adabelief", "AdaBelief"),
        optax.adabelief(1e-3),
        "timm rectifies as RAdam does, with plain momentum for the first five steps",
        {"Step size", "Different algorithms"},
        {"rectify": False},
    ),
    "timm Lamb": Namesakes(
        timm("lamb", "Lamb"),
        optax.lamb(1e-3, weight_decay=0.01),
        "timm clips the gradient's norm to 1",
        {"Clipping"},
        {"max_grad_norm": None},
    ),
    "timm Lamb, no decay": Namesakes(
        timm("lamb", "Lamb", weight_decay=0, max_grad_norm=None),
        optax.lamb(1e-3),
        "timm applies the trust ratio only where there is decay",
        {"Weight size"},
        {"always_adapt": True},
    ),
    "timm Lamb, no clipping": Namesakes(
        timm("lamb", "Lamb", max_grad_norm=None),
        optax.lamb(1e-3),
        "the default decay is 0.01 against 0",
        {"Weight decay"},
        mended_tx=optax.lamb(1e-3, weight_decay=0.01),
    ),
    "timm Lars": Namesakes(
        timm("lars", "Lars", lr=0.1, momentum=0.9),
        optax.lars(0.1, eps=1e-8),
        "timm applies the trust ratio only where there is decay",
        {"Weight size"},
        {"always_adapt": True},
    ),
    "timm RAdamLegacy": Namesakes(
        timm("radam", "RAdamLegacy"),
        optax.radam(1e-3),
        "timm adds eps before the bias correction, and rounds the weights to float32",
        {"Eps", "Rounding"},
        {"eps": 0.0},
        optax.radam(1e-3, eps=0.0),
        {"dtype": "float32", "min_tolerance": 1e-2, "leaves": {"zero": (5, 3), "tiny zero": (3,)}},
    ),
    "timm RMSpropTF": Namesakes(
        timm("rmsprop_tf", "RMSpropTF"),
        optax.rmsprop(1e-2, eps=1e-10),
        "the mean square starts at 1 against 0",
        {"Eps", "Second moment"},
        mended_tx=optax.rmsprop(1e-2, eps=1e-10, initial_scale=1.0),
    ),
    "timm NvNovoGrad": Namesakes(
        timm("nvnovograd", "NvNovoGrad"),
        optax.novograd(1e-3, b1=0.95, eps=1e-8),
        "the default b2 is 0.98 against 0.25, and timm keeps that moment in float32",
        {"Second moment"},
        mended_tx=optax.novograd(1e-3, b1=0.95, b2=0.98, eps=1e-8),
        mended_options={"min_tolerance": 1e-6},
    ),
    "timm NAdamW": Namesakes(
        timm("nadamw", "NAdamW", weight_decay=0.01),
        optax.nadamw(1e-3, weight_decay=0.01),
        "Optax corrects the momentum's share for step t + 1, and timm for step t",
        {"Momentum", "Bias correction"},
        mended_tx=nadamw_as_in_timm(),
    ),
    "timm SGDW": Namesakes(
        timm("sgdw", "SGDW", lr=0.05, momentum=0.9, weight_decay=0.01),
        optax.chain(optax.add_decayed_weights(0.01), optax.sgd(0.05, 0.9)),
        "timm's decay does not go through the momentum",
        {"Coupled decay"},
        mended_tx=optax.chain(optax.sgd(0.05, 0.9), optax.add_decayed_weights(-0.05 * 0.01)),
    ),
    "pytorch_optimizer Yogi": Namesakes(
        po.Yogi,
        optax.yogi(1e-2),
        "the first moment starts at 1e-6 against 0",
        {"Momentum"},
        mended_tx=yogi_from(1e-6),
    ),
    "pytorch_optimizer Fromage": Namesakes(
        po.Fromage,
        optax.fromage(1e-2),
        "Optax raises the norms of the weights and of the gradient to at least 1e-6",
        {"Weight size", "Eps", "Threshold"},
        mended_tx=optax.fromage(1e-2, min_norm=0.0),
    ),
    "pytorch_optimizer SignSGD": Namesakes(
        po.SignSGD,
        optax.sign_sgd(1e-3),
        "the default momentum is 0.9 against none",
        {"Momentum"},
        {"momentum": 0.0},
    ),
    "pytorch_optimizer AdEMAMix": Namesakes(
        partial(po.AdEMAMix, weight_decay=0.1),
        contrib.ademamix(1e-3, weight_decay=0.1),
        "the decay is coupled by default",
        {"Coupled decay"},
        {"weight_decouple": True},
    ),
    "pytorch_optimizer AdEMAMix, warmed up": Namesakes(
        partial(po.AdEMAMix, t_alpha_beta3=100),
        contrib.ademamix(1e-3),
        "the slow momentum's weight and decay rise over 100 steps",
        {"Momentum"},
        {"t_alpha_beta3": None},
    ),
    "pytorch_optimizer AdaMax": Namesakes(
        partial(po.AdaMax, weight_decay=0.1),
        optax.adamaxw(1e-3, weight_decay=0.1),
        "the decay is coupled by default",
        {"Coupled decay"},
        {"weight_decouple": True},
    ),
    "pytorch_optimizer SM3": Namesakes(
        po.SM3,
        optax.sm3(0.1),
        "the default momentum is 0 against 0.9, and eps 1e-30 against 1e-8",
        {"Momentum", "Eps"},
        {"momentum": 0.9, "eps": 1e-8},
        options=NO_SCALAR,  # Optax's takes none.
    ),
    "pytorch_optimizer Lion": Namesakes(
        po.Lion,
        optax.lion(1e-4),
        "the default decay is 0 against 1e-3",
        {"Weight decay"},
        {"weight_decay": 1e-3},
    ),
    "pytorch_optimizer AdaBelief": Namesakes(
        partial(po.AdaBelief, ams_bound=True),
        optax.adabelief(1e-3),
        "Optax keeps no running maximum",
        {"Second moment"},
        {"ams_bound": False},
    ),
    "schedulefree AdamW": Namesakes(
        partial(schedulefree.AdamWScheduleFree, warmup_steps=5),
        contrib.schedule_free_adamw(0.0025, warmup_steps=5),
        "Optax's warm-up begins at 0, a step later",
        WARM_UP,
        mended_tx=schedule_free_from_one(RMS, 0.0025),
    ),
    "schedulefree SGD": Namesakes(
        partial(schedulefree.SGDScheduleFree, lr=0.1, warmup_steps=5),
        contrib.schedule_free_sgd(0.1, warmup_steps=5),
        "Optax's warm-up begins at 0, a step later",
        WARM_UP,
        mended_tx=schedule_free_from_one(optax.identity(), 0.1),
    ),
}
if hasattr(contrib, "madgrad"):  # Optax 0.2.6 has none.
    NAMESAKES["pytorch_optimizer MADGRAD"] = Namesakes(
        partial(po.MADGRAD, weight_decay=0.1, weight_decouple=True),
        contrib.madgrad(1e-3, weight_decay=0.1),
        "Optax's decay is coupled",
        {"Coupled decay"},
        {"weight_decouple": False},
    )


def main():
    grades = collections.Counter()
    for name, row in NAMESAKES.items():
        report = row.compare()
        grades[row.grade(report)] += 1
        print(f"{name}: {row.grade(report)}. In the sources, {row.cause}.", flush=True)
        print("".join(f"    {hint}\n" for hint in report.hints), end="")
    print(f"Of {len(NAMESAKES)} pairs: {', '.join(f'{n} {g}' for g, n in grades.most_common())}")
    return 1 if grades["wrong"] or grades["missed"] else 0


if __name__ == "__main__":
    sys.exit(main())
