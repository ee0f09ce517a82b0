"""The Adafactor of transformers."""

from typing import Any

from torch import Tensor

from optax_ext import huggingface
from optax_ext._mapping import Shape

from .._arrays import plain
from ._adapter import Adapter, Entries, Group, Options
from ._torch_optim import Factored

# The axis that each statistic is a mean along. PyTorch drops it, and Optax keeps it.
_AXES = {"exp_avg_sq_row": -1, "exp_avg_sq_col": -2}


class _Adafactor(Factored):
    own_options = ("eps", "beta1")
    scalars = ("step", "RMS")

    def options(self, group: Group) -> Options:
        return super().options(group) | {"b1": plain(group["beta1"])}

    def reads_rate(self, options: Options) -> bool:
        return not options["relative_step"]

    def loaded(self, key: str, value: Tensor, shape: Shape) -> Tensor:
        return value.unsqueeze(_AXES[key]) if key in _AXES and value.ndim else value

    def stored(self, key: str, value: Tensor) -> Tensor:
        return value.squeeze(_AXES[key]) if key in _AXES else value

    def scalar_entries(self, state: Any, param: Tensor, group: Group) -> Entries:
        # Each step measures RMS before it reads it. transformers starts it at 0 too.
        return {"step": int(state.count), "RMS": 0}


_FIELDS = {"exp_avg": "mu", "exp_avg_sq": "v", "exp_avg_sq_row": "v_row", "exp_avg_sq_col": "v_col"}

ADAPTERS: dict[str, Adapter] = {
    "transformers.optimization.Adafactor": _Adafactor(
        huggingface.adafactor, _FIELDS, float32_state=True
    ),
}
