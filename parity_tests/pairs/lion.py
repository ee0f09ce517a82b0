"""Lion."""

import optax_ext
from parity_tests._pair import Case, Pair
from parity_tests.pairs._common import (
    ADAM_LIKE,
    FEW_LEAVES,
    FLOAT32_STATE,
    NOT_A_FLAG,
    matrices,
    optax_factory,
    refused,
    torch_factory,
)

PAIRS = {
    "lion": Pair(
        torch_factory("Lion"),
        optax_factory(optax_ext.lion),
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
                    weight_decay_mask=matrices,
                    ramp_steps=10,
                ),
                settings=FEW_LEAVES,
            ),
            Case(
                "ascent, with no memory",
                dict(learning_rate=1e-3, b2=0.0, maximize=True),
                settings=FEW_LEAVES,
            ),
            Case(
                "float32 state",
                dict(learning_rate=1e-3, state_dtype="float32"),
                settings=FLOAT32_STATE,
            ),
        ],
        bad_inputs=refused(**ADAM_LIKE, maximize=NOT_A_FLAG),
    )
}
