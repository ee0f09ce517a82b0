"""The state of each Optax transformation, after three steps."""

from functools import partial

import jax

import optax_ext
from tests.checkpoints import FORMAT_1
from tests.checkpoints.flax_files import serialized
from tests.optax_ext.problem import (
    OPTIMIZERS,
    TRANSFORMS,
    alike_params,
    large_params,
    make_params,
    run,
)


def _after_a_cut():
    """A metric that stands still cuts the rate at the second step, and again at the fifth."""
    tx = TRANSFORMS["torch_optim.reduce_lr_on_plateau"](factor=0.5, patience=0, cooldown=2)
    return tx._replace(update=partial(tx.update, value=1.0))


CASES = {
    **{
        name: TRANSFORMS[name]
        for name in [*OPTIMIZERS, "prodigy-sliced", "sam", "master_weights", "in_layout"]
    },
    "torch_optim.reduce_lr_on_plateau": _after_a_cut,
    # Its later steps pin the noise. Lion's do not depend on the last bit of the arithmetic.
    "stochastic_rounding": lambda: optax_ext.stochastic_rounding(
        optax_ext.lion(0.05, state_dtype="bfloat16"), jax.random.key(0)
    ),
    "config-adamw_scale": lambda: optax_ext.get_optimizer({"optimizer": "adamw_scale"}),
    "huggingface.get_optimizer": lambda: optax_ext.huggingface.get_optimizer({}, total_steps=9),
    # One for each form of state: plain trees, slices, row statistics, and trees that are None.
    **{
        f"{name}-packed": partial(TRANSFORMS[name], pack=True)
        for name in ("sophia_g", "prodigy-sliced", "adafactor_bv", "torch_optim.adamw")
    },
    "torch_optim.adamw-8bit": partial(TRANSFORMS["torch_optim.adamw"], state_dtype="8bit"),
    "prodigy-sliced-8bit-packed": partial(
        TRANSFORMS["prodigy-sliced"], state_dtype="8bit", pack=True
    ),
}


def path(name):
    return FORMAT_1 / "optax" / f"{name}.msgpack"


def start(name):
    if name.endswith("-8bit"):
        return large_params()
    if name.endswith("-8bit-packed"):
        return {"a": large_params()["ragged"], "b": -large_params()["ragged"]}
    if name.endswith("-packed"):
        return alike_params()
    return make_params({"master_weights": "float16", "stochastic_rounding": "bfloat16"}.get(name))


def contents(name):
    tx = CASES[name]()
    params, state = run(tx, start(name))
    return serialized(params, state, run(tx, params, state=state)[0])
