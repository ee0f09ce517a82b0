"""The state of each Optax transformation, after three steps."""

import optax_ext
from tests.checkpoints import FORMAT_1
from tests.checkpoints.flax_files import serialized
from tests.optax_ext.problem import OPTIMIZERS, TRANSFORMS, make_params, run

CASES = {
    **{
        name: TRANSFORMS[name]
        for name in [*OPTIMIZERS, "prodigy-sliced", "sam", "master_weights", "in_layout"]
    },
    "config-adamw_scale": lambda: optax_ext.get_optimizer({"optimizer": "adamw_scale"}),
}


def path(name):
    return FORMAT_1 / "optax" / f"{name}.msgpack"


def start(name):
    return make_params("float16" if name == "master_weights" else None)


def contents(name):
    tx = CASES[name]()
    params, state = run(tx, start(name))
    return serialized(params, state, run(tx, params, state=state)[0])
