"""timm's AdamW and Lion, with or without caution."""

from collections.abc import Iterable
from typing import ClassVar

from optax_ext._timm import timm_adamw, timm_lion

from .._links import Link
from ._adapter import Adapter, Options
from ._torch_optim import ADAM, Uncounted

_WITHOUT_TWIN = ("corrected_weight_decay", "clipping_threshold")


class _Timm(Adapter):
    own_options: ClassVar[tuple[str, ...]] = ("max_lr_snapshot", *_WITHOUT_TWIN)

    def problems(self) -> Iterable[str]:
        for index, group in enumerate(self.optimizer.param_groups):
            for key in filter(group.get, _WITHOUT_TWIN):
                yield (
                    f"group {index} has {key}={group[key]}, which has no twin. To go on without "
                    "it, set it to None in every group"
                )

    def is_per_tensor(self, options: Options) -> bool:
        return options["caution"]

    def needs_layout(self, link: Link, options: Options) -> bool:
        return options["caution"] and len(link.leaves) > 1  # The mask's mean is over the tensor.


class _TimmLion(_Timm, Uncounted):
    pass


ADAPTERS: dict[str, Adapter] = {
    "timm.optim.adamw.AdamWLegacy": _Timm(timm_adamw, ADAM),
    "timm.optim.lion.Lion": _TimmLion(timm_lion, {"exp_avg": "mu"}, uses_count=False),
}
