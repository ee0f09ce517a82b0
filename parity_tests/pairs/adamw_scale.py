"""AdamWScale."""

import optax_ext
from parity_tests._optimizer import Case, Pair
from parity_tests.pairs import _common as common

PAIRS = {
    "adamw_scale": Pair(
        common.torch_factory("AdamWScale"),
        common.optax_factory(optax_ext.adamw_scale),
        settings={"named": True},
        cases=[
            Case("defaults"),
            Case(
                "AMSGrad and a warm-up from zero, with a norm that crosses 1",
                dict(
                    learning_rate=0.03,
                    b1=0.8,
                    b2=0.95,
                    eps=1e-6,
                    weight_decay=0.1,
                    amsgrad=True,
                    ramp_steps=10,
                ),
                settings={"leaves": {"zero": (6, 4), "tiny": ()}},
            ),
            # A mask makes two groups in PyTorch, each with its own norm, so this one is unscaled.
            Case(
                "unscaled ascent with masked decay",
                dict(scale_lr=False, maximize=True, weight_decay_mask=common.matrices),
                settings=common.FEW_LEAVES,
            ),
            Case("compounding", dict(learning_rate=0.1, compound=True), settings=common.FEW_LEAVES),
            Case("float32 state", dict(state_dtype="float32"), settings=common.FLOAT32_STATE),
            common.packed(amsgrad=True, weight_decay_mask=None),
            Case("foreach kernels", dict(learning_rate=0.03, amsgrad=True, foreach=True)),
        ],
        bad_inputs=common.refused(
            **common.ADAM_LIKE,
            eps=common.NEGATIVE,
            amsgrad=common.NOT_A_FLAG,
            maximize=common.NOT_A_FLAG,
            scale_lr=common.NOT_A_FLAG,
            compound=common.NOT_A_FLAG,
        ),
    )
}
