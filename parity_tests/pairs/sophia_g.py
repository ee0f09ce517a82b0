"""SophiaG, the paper's algorithm."""

import numpy as np

import optax_ext
from parity_tests._optimizer import Arrays, Case, Pair
from parity_tests.pairs import _common as common


def _vanishing(params: Arrays, step: int) -> Arrays:
    return {name: 1e-14 * np.cos(step + np.indices(p.shape).sum(0)) for name, p in params.items()}


PAIRS = {
    "sophia_g": Pair(
        common.torch_factory("SophiaG"),
        common.optax_factory(optax_ext.sophia_g),
        settings={"named": True, **common.hessian_every(10)},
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
                    weight_decay_mask=common.matrices,
                    ramp_steps=10,
                ),
                settings=common.FEW_LEAVES,
            ),
            Case(
                "ascent, with float32 state",
                dict(learning_rate=3e-3, maximize=True, state_dtype="float32"),
                settings=common.FLOAT32_STATE,
            ),
            Case(
                "vanishing gradients, where the 1e-15 matters",
                settings={"leaves": {"zero": (6, 4)}, "gradients": _vanishing},
            ),
            common.packed(learning_rate=3e-3, batch_size=512),
            Case("foreach kernels", dict(learning_rate=3e-3, batch_size=512, foreach=True)),
        ],
        bad_inputs=common.refused(
            **common.ADAM_LIKE, rho=common.NEGATIVE, batch_size=[0, -1], maximize=common.NOT_A_FLAG
        ),
    )
}
