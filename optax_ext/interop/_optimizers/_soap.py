"""SOAP, from `torch_ref` and from nikhilvyas/SOAP: two matrices for each axis of a tensor."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from optax_ext import soap
from optax_ext._mapping import Arrangement, Layout
from optax_ext._soap import Axes

from .. import _internals
from .._links import Link
from ._adapter import Adapter, Entries, Group, Options, Slot
from ._torch_optim import MOMENTS

_MATRICES = {"GG": "gram", "Q": "basis"}


def _axes(options: Options) -> Axes:
    return Axes(*(options[key] for key in Axes._fields))


class _SOAP(Adapter):
    """Optax counts the first call, which moves nothing, and PyTorch does not."""

    per_tensor = rotates = True

    def options(self, group: Group) -> Options:
        options = super().options(group)
        return options | {"shampoo_beta": None} if options["shampoo_beta"] < 0 else options

    def needs_layout(self, link: Link, options: Options) -> bool:
        return not (link.is_identity if options["merge_dims"] else link.only_transposes)

    def has_stepped(self, param: Tensor) -> bool:
        return self.steps(param) > 0

    def steps(self, param: Tensor) -> int:
        return int(self.optimizer.state.get(param, {}).get("step", -1)) + 1

    def scalar_entries(self, state: Any, param: Tensor, group: Group) -> Entries:
        return {"step": int(state.count) - 1}

    def state_paths(self, link: Link) -> list[str]:
        own = [f"{path}.{k}" for path, shape in link.leaves.items() for k in range(len(shape) or 1)]
        return [*link.leaves, *own]

    def slots(self, link: Link, group: Group) -> list[Slot]:
        moments = [x for x in super().slots(link, group) if x.key in MOMENTS]
        options, path, matrices = self.options(group), next(iter(link.leaves)), []
        for k, size in _axes(options).sizes(link.shape).items():
            axis = k if options["merge_dims"] else link.layout.axes.index(k)  # In the leaf.
            shape = size, size
            own = Arrangement(link.names, shape, Layout((0, 1)), {f"{path}.{axis}": shape})
            matrices += [Slot(f"{x}_{k}", moments[0].dtype, _MATRICES[x], own) for x in _MATRICES]
        return moments + matrices


class _Source(_SOAP):
    """Its state has the lists GG and Q, and copies of two options, which are what it reads."""

    def options(self, group: Group) -> Options:
        return super().options(group) | {"data_format": _internals.soap_format(self.optimizer)}

    def _group_of(self, param: Tensor) -> Group:
        return next(g for g in self.optimizer.param_groups if any(x is param for x in g["params"]))

    def _copied_options(self, param: Tensor) -> Entries:
        group = self._group_of(param)
        beta = group["shampoo_beta"] if group["shampoo_beta"] >= 0 else group["betas"][1]
        return {"precondition_frequency": group["precondition_frequency"], "shampoo_beta": beta}

    def state_problems(self, link: Link) -> Iterable[str]:
        state = self.optimizer.state.get(link.tensor, {})
        for key, value in self._copied_options(link.tensor).items():
            if state.get(key, value) != value:
                yield (
                    f"{link.name} steps with {key}={state[key]}, as at its first step, but its "
                    f"group now has {value}; set the group's {key} to {state[key]}"
                )

    def entries(self, param: Tensor) -> Entries:
        entries = super().entries(param)
        for key in _MATRICES:
            entries |= {f"{key}_{k}": x for k, x in enumerate(entries.pop(key, ())) if len(x)}
        copied = "precondition_frequency", "shampoo_beta"
        return {key: value for key, value in entries.items() if key not in copied}

    def store(self, param: Tensor, entries: Entries) -> None:
        count = len(_axes(self.options(self._group_of(param))).merged(tuple(param.shape)))
        lists = {x: [entries.pop(f"{x}_{k}", []) for k in range(count)] for x in _MATRICES}
        super().store(param, entries | lists | self._copied_options(param))


ADAPTERS: dict[str, Adapter] = {
    "torch_ref.SOAP": _SOAP(soap, MOMENTS | _MATRICES, float32_state=True),
    "soap.SOAP": _Source(soap, MOMENTS | _MATRICES, float32_state=True),
}
