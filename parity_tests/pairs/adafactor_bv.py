"""Big Vision's Adafactor."""

import math

import optax_ext
from parity_tests._optimizer import Case, Pair
from parity_tests.pairs import _common as common

_EXACT = dict(learning_rate=3e-3, momentum_dtype="float64")
_SMALL = dict(_EXACT, min_dim_size_to_factor=3)
_LEAVES = {"leaves": {"tall": (6, 4), "conv": (3, 5, 1, 3), "zero": (2, 5), "tiny": (3, 3)}}
# A value on the edge between two bfloat16 numbers may be rounded either way.
_BFLOAT16_MOMENTUM = {"min_tolerance": 1e-3}

PAIRS = {
    "adafactor_bv": Pair(
        common.torch_factory("AdafactorBigVision"),
        common.optax_factory(optax_ext.adafactor_bv),
        settings={"named": True},
        cases=[
            Case("float64 momentum", _EXACT),
            Case("bfloat16 momentum", dict(learning_rate=3e-3), settings=_BFLOAT16_MOMENTUM),
            Case(
                "clipping, caution, masked decay and a warm-up from zero",
                dict(
                    _SMALL,
                    clipping_threshold=0.8,
                    caution=True,
                    momentum=0.8,
                    weight_decay=0.1,
                    weight_decay_mask=common.matrices,
                    ramp_steps=10,
                ),
                settings=common.FEW_LEAVES,
            ),
            Case(
                "an early cap, an offset and unscaled decay, with no momentum",
                dict(
                    _SMALL,
                    beta2_cap=0.8,
                    decay_rate=0.7,
                    decay_offset=5,
                    momentum=None,
                    eps=1e-12,
                    weight_decay=1e-3,
                    unscaled_wd=True,
                ),
                settings=_LEAVES,
            ),
            Case(
                "legacy",
                dict(_SMALL, legacy=True, clipping_threshold=1.5, decay_offset=5),
                settings=_LEAVES,
            ),
            Case(
                "float32 state",
                dict(_SMALL, state_dtype="float32", momentum_dtype="float32"),
                settings=common.FLOAT32_STATE,
            ),
            common.packed(**_SMALL, clipping_threshold=0.8, caution=True),
            Case(
                "foreach kernels",
                dict(_SMALL, clipping_threshold=0.8, caution=True, weight_decay=0.1, foreach=True),
            ),
        ],
        bad_inputs=common.refused(
            learning_rate=common.NEGATIVE,
            min_dim_size_to_factor=[0, 2.5],
            decay_rate=[0.0, *common.NEGATIVE],
            decay_offset=[-1, math.nan],
            beta2_cap=[-0.1, 1.5, math.nan],
            momentum=common.NOT_A_BETA,
            momentum_dtype=["int8", "bfloat"],
            eps=common.NEGATIVE,
            weight_decay=common.NEGATIVE,
            clipping_threshold=[0.0, -1.0, math.nan],
            unscaled_wd=common.NOT_A_FLAG,
            caution=common.NOT_A_FLAG,
            legacy=common.NOT_A_FLAG,
        ),
    )
}
