"""SAM and ASAM. `base` names the optimizer inside, which gets the options that SAM lacks."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import optax_ext
import torch_ref
from parity_tests._optimizer import Case, Pair
from parity_tests.pairs import _common as common

_BASES = {"adamw_scale": "AdamWScale", "lion": "Lion", "sophia_g": "SophiaG"}


def _split(options: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    own = {key: value for key, value in options.items() if key in ("rho", "adaptive")}
    return own, {key: value for key, value in options.items() if key not in own}


def _make_torch(
    params: Mapping[str, Any], base: str = "adamw_scale", mask: Any = None, **options: Any
) -> Any:
    own, rest = _split(options)
    groups, rest = common.torch_arguments(_BASES[base], params, **rest)
    optimizer = torch_ref.SAM(groups, partial(getattr(torch_ref, _BASES[base]), **rest), **own)

    def hide_first_gradients(*_: Any) -> None:
        """PyTorch has no mask, but a leaf whose first gradient is zero is not perturbed."""
        for name, perturbed in mask(params).items():
            if not perturbed:
                params[name].grad.zero_()

    if mask is not None:
        optimizer.register_step_pre_hook(hide_first_gradients)
    return optimizer


def _make_optax(base: str = "adamw_scale", mask: Any = None, **options: Any) -> Any:
    own, rest = _split(options)
    return optax_ext.sam(common.optax_factory(getattr(optax_ext, base))(**rest), mask=mask, **own)


PAIRS = {
    "sam": Pair(
        _make_torch,
        _make_optax,
        settings={"named": True, "closure": True},
        cases=[
            Case("defaults, over AdamW", dict(scale_lr=False)),
            Case(
                "adaptive and masked",
                dict(rho=2.0, adaptive=True, mask=common.matrices, learning_rate=3e-3),
                settings=common.FEW_LEAVES,
            ),
            Case(
                "over SophiaG, which has its own rho",
                dict(base="sophia_g", rho=0.5, learning_rate=1e-3),
                settings={**common.FEW_LEAVES, **common.hessian_every(10)},
            ),
            common.packed(scale_lr=False),
            Case("foreach kernels", dict(rho=2.0, adaptive=True, learning_rate=3e-3, foreach=True)),
        ],
        bad_inputs=common.refused(rho=common.NEGATIVE, adaptive=common.NOT_A_FLAG),
    )
}
