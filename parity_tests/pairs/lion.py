"""Lion."""

import optax_ext
from parity_tests._optimizer import Case, Pair
from parity_tests.pairs import _common as common

PAIRS = {
    "lion": Pair(
        common.torch_factory("Lion"),
        common.optax_factory(optax_ext.lion),
        settings={"named": True},
        cases=[
            Case("defaults"),
            Case(
                "masked decay and a warm-up from zero",
                dict(
                    learning_rate=3e-3,
                    b1=0.8,
                    b2=0.95,
                    weight_decay=0.1,
                    weight_decay_mask=common.matrices,
                    ramp_steps=10,
                ),
                settings=common.FEW_LEAVES,
            ),
            Case(
                "ascent, with no memory",
                dict(learning_rate=1e-3, b2=0.0, maximize=True),
                settings=common.FEW_LEAVES,
            ),
            Case(
                "float32 state",
                dict(learning_rate=1e-3, state_dtype="float32"),
                settings=common.FLOAT32_STATE,
            ),
            common.packed(learning_rate=1e-3),
            Case("foreach kernels", dict(learning_rate=3e-3, weight_decay=0.1, foreach=True)),
        ],
        bad_inputs=common.refused(**common.ADAM_LIKE, maximize=common.NOT_A_FLAG),
    )
}
