"""Prodigy."""

import math

import optax_ext
from parity_tests._optimizer import Case, Pair
from parity_tests.pairs import _common as common

_DECAY = dict(weight_decay=0.1, weight_decay_mask=common.matrices)

PAIRS = {
    "prodigy": Pair(
        common.torch_factory("Prodigy"),
        common.optax_factory(optax_ext.prodigy),
        settings={"named": True},
        cases=[
            Case("defaults"),
            Case(
                "bias correction, masked decay and a warm-up from zero",
                dict(_DECAY, b1=0.8, b2=0.95, use_bias_correction=True, ramp_steps=10),
                settings=common.FEW_LEAVES,
            ),
            Case(
                "coupled decay with no momentum",
                dict(_DECAY, decouple=False, b1=0.0, b3=0.9, eps=1e-4, d_coef=0.5),
                settings=common.FEW_LEAVES,
            ),
            Case(
                "sliced, with safeguarded and limited growth",
                dict(
                    learning_rate=0.7,
                    slice_p=5,
                    safeguard_warmup=True,
                    growth_rate=1.1,
                    d0=1e-4,
                    ramp_steps=10,
                ),
                settings=common.FEW_LEAVES,
            ),
            Case("float32 state", dict(state_dtype="float32"), settings=common.FLOAT32_STATE),
            common.packed(slice_p=5),
            Case("foreach kernels", dict(_DECAY, eps=1e-4, slice_p=2, foreach=True)),
        ],
        bad_inputs=common.refused(
            **common.ADAM_LIKE,
            b3=common.NOT_A_BETA,
            eps=[0.0, *common.NEGATIVE],
            d0=[0.0, *common.NEGATIVE],
            d_coef=[0.0, *common.NEGATIVE],
            growth_rate=[0.5, math.nan],
            slice_p=[0, 1.5],
            decouple=common.NOT_A_FLAG,
            use_bias_correction=common.NOT_A_FLAG,
            safeguard_warmup=common.NOT_A_FLAG,
        ),
    )
}
