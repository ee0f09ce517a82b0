"""The Adafactor of transformers."""

from typing import Any

from torch import Tensor

from optax_ext import huggingface
from optax_ext._mapping import Arrangement, Shape

from .._arrays import plain
from .._links import Link
from ._adapter import Adapter, Entries, Group, Options

# The axis that each statistic is a mean along. PyTorch drops it, and Optax keeps it.
_AXES = {"exp_avg_sq_row": -1, "exp_avg_sq_col": -2}


class _Adafactor(Adapter):
    own_options = ("eps", "beta1")
    scalars = ("step", "RMS")

    def options(self, group: Group) -> Options:
        eps1, eps2 = plain(group["eps"])
        return super().options(group) | {"eps1": eps1, "eps2": eps2, "b1": plain(group["beta1"])}

    def reads_rate(self, options: Options) -> bool:
        return not options["relative_step"]

    def is_per_tensor(self, options: Options) -> bool:
        return True

    def needs_layout(self, link: Link, options: Options) -> bool:
        return not link.is_identity

    def slot_links(self, link: Link, options: Options) -> dict[str, Arrangement]:
        links: dict[str, Arrangement] = {} if options["b1"] is None else {"exp_avg": link}
        if len(shape := link.shape) < 2:
            return links | {"exp_avg_sq": link}
        rows, columns = (*shape[:-1], 1), (*shape[:-2], 1, shape[-1])
        return links | {
            "exp_avg_sq_row": link.resized(rows),
            "exp_avg_sq_col": link.resized(columns),
        }

    def unpacked(self, key: str, value: Tensor, shape: Shape) -> Tensor:
        return value.unsqueeze(_AXES[key]) if key in _AXES and value.ndim else value

    def packed(self, key: str, value: Tensor) -> Tensor:
        return value.squeeze(_AXES[key]) if key in _AXES else value

    def scalar_entries(self, state: Any, param: Tensor, group: Group) -> Entries:
        # Each step measures RMS before it reads it. The source starts it at 0 too.
        return {"step": int(state.count), "RMS": 0}


_FIELDS = {"exp_avg": "mu", "exp_avg_sq": "v", "exp_avg_sq_row": "v_row", "exp_avg_sq_col": "v_col"}

ADAPTERS: dict[str, Adapter] = {
    "transformers.optimization.Adafactor": _Adafactor(
        huggingface.adafactor, _FIELDS, float32_state=True
    ),
}
