"""SophiaG, the paper's algorithm."""

import numpy as np

import optax_ext
from parity_tests._pair import Case, Pair
from parity_tests._problem import Arrays
from parity_tests.pairs._common import (
    ADAM_LIKE,
    FEW_LEAVES,
    FLOAT32_STATE,
    NEGATIVE,
    NOT_A_FLAG,
    hessian_every,
    matrices,
    optax_factory,
    refused,
    torch_factory,
)


def _vanishing(params: Arrays, step: int) -> Arrays:
    return {name: 1e-14 * np.cos(step + np.indices(p.shape).sum(0)) for name, p in params.items()}


PAIRS = {
    "sophia_g": Pair(
        torch_factory("SophiaG"),
        optax_factory(optax_ext.sophia_g),
        settings={"named": True, **hessian_every(10)},
        cases=[
            Case("defaults"),
            Case(
                "a small batch, masked decay and a warm-up from zero",
                dict(
                    learning_rate=3e-3,
                    b1=0.8,
                    b2=0.95,
                    rho=0.05,
                    batch_size=512,
                    weight_decay=0.2,
                    weight_decay_mask=matrices,
                    ramp_steps=10,
                ),
                settings=FEW_LEAVES,
            ),
            Case(
                "ascent, with float32 state",
                dict(learning_rate=3e-3, maximize=True, state_dtype="float32"),
                settings=FLOAT32_STATE,
            ),
            Case(
                "vanishing gradients, where the 1e-15 matters",
                settings={"leaves": {"zero": (6, 4)}, "gradients": _vanishing},
            ),
        ],
        bad_inputs=refused(**ADAM_LIKE, rho=NEGATIVE, batch_size=[0, -1], maximize=NOT_A_FLAG),
    )
}
