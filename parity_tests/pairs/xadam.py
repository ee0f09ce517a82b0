"""XAdam and its six schedules."""

import math
from typing import Any

import optax_ext
from parity_tests._optimizer import Case, Pair
from parity_tests.pairs import _common as common
from torch_ref._schedules import XADAM_SCHEDULES

_RATE = dict(learning_rate=1e-3)
_SCHEDULED = dict(_RATE, schedule="warmup_linear", total_steps=90, warmup=0.1, ends=0.2)
_SCALES = dict(grad_scale=8.0, lr_scale=0.5)


def _xadam(learning_rate: Any, schedule: str | None = None, **options: Any) -> Any:
    if schedule is not None:
        shape = {
            key: options.pop(key) for key in ("total_steps", "warmup", "ends") if key in options
        }
        learning_rate = optax_ext.xadam_schedule(schedule, learning_rate, **shape)
    return optax_ext.xadam(learning_rate, **options)


PAIRS = {
    "xadam": Pair(
        common.torch_factory("XAdam"),
        common.optax_factory(_xadam),
        settings={"named": True},
        cases=[
            Case("defaults", _RATE),
            Case(
                "unclipped RAdam with masked decay",
                dict(
                    _RATE,
                    max_grad_norm=-1,
                    with_radam=True,
                    radam_th=6,
                    b1=0.8,
                    b2=0.95,
                    eps=1e-6,
                    weight_decay=0.1,
                    weight_decay_mask=common.matrices,
                ),
                settings=common.FEW_LEAVES,
            ),
            Case(
                "admax, with both scales",
                dict(_RATE, opt_type="adamax", max_grad_norm=0.1),
                settings={**common.FEW_LEAVES, "step_args": _SCALES, "update_args": _SCALES},
            ),
            Case(
                "float32 state", dict(_RATE, state_dtype="float32"), settings=common.FLOAT32_STATE
            ),
            *(
                Case(name, dict(_SCHEDULED, schedule=name), settings={"leaves": {"tall": (6, 4)}})
                for name in XADAM_SCHEDULES
            ),
            common.packed(**_RATE, max_grad_norm=0.1),
            Case("foreach kernels", dict(_RATE, max_grad_norm=0.1, foreach=True)),
        ],
        bad_inputs=[
            *common.refused(
                _RATE,
                **common.ADAM_LIKE,
                eps=common.NEGATIVE,
                max_grad_norm=[math.nan],
                with_radam=common.NOT_A_FLAG,
                radam_th=[3.9, math.nan],
                opt_type=["sgd"],
            ),
            *common.refused(
                _SCHEDULED,
                warmup=[1.0, -0.5, math.nan],
                total_steps=[-2, math.nan],
                ends=[-0.1, 1.5],
            ),
            Case(
                r"must be one of warmup_constant, .*'linear'", dict(_SCHEDULED, schedule="linear")
            ),
            Case(r"b2 .*above 0\.6.* got 0\.5", dict(_RATE, with_radam=True, b2=0.5)),
            Case(
                r"4 steps after .*warm-up, got .*3",
                dict(_SCHEDULED, schedule="warmup_cyclic_linear_cosine", total_steps=3),
            ),
        ],
    )
}
