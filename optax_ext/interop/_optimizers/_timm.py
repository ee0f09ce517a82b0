"""timm's AdamW and Lion, with or without caution."""

from collections.abc import Iterable

from optax_ext._timm import timm_adamw, timm_lion

from .._arrays import plain
from .._links import Link
from ._adapter import Adapter, Group, Options
from ._torch_optim import ADAM, Uncounted


class _Timm(Adapter):
    own_options = ("corrected_weight_decay", "max_lr_snapshot", "clipping_threshold")

    def options(self, group: Group) -> Options:
        peak = plain(group["max_lr_snapshot"]) if group["corrected_weight_decay"] else None
        return super().options(group) | {"peak_rate": peak}

    def problems(self) -> Iterable[str]:
        if any(group.get("clipping_threshold") for group in self.optimizer.param_groups):
            yield (
                "timm's clipping_threshold has no twin. To go on without it, set it to None in "
                "every group"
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
