"""Sophia, the variant that divides by the Hessian's square root."""

import optax_ext
from parity_tests._optimizer import Case, Pair
from parity_tests.pairs import _common as common

# At the default ρ nearly every coordinate is clipped, which would hide a wrong formula.
_UNCLIPPED = dict(learning_rate=3e-3, rho=3.0)

PAIRS = {
    "sophia": Pair(
        common.torch_factory("Sophia"),
        common.optax_factory(optax_ext.sophia),
        settings={"named": True, **common.hessian_every(10)},
        cases=[
            Case("defaults"),
            Case(
                "unclipped, with masked decay and a warm-up from zero",
                dict(
                    _UNCLIPPED,
                    b1=0.8,
                    b2=0.95,
                    weight_decay=0.2,
                    weight_decay_mask=common.matrices,
                    batch_size=7,
                    ramp_steps=10,
                ),
                settings=common.FEW_LEAVES,
            ),
            Case(
                "ascent, with float32 state",
                dict(_UNCLIPPED, maximize=True, state_dtype="float32"),
                settings=common.FLOAT32_STATE,
            ),
            common.packed(**_UNCLIPPED),
            Case("foreach kernels", dict(_UNCLIPPED, foreach=True)),
        ],
        bad_inputs=common.refused(
            **common.ADAM_LIKE, rho=common.NEGATIVE, batch_size=[0], maximize=common.NOT_A_FLAG
        ),
    )
}
