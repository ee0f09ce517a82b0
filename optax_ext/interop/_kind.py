"""How one PyTorch optimizer and its Optax factory correspond. Most need only a row in a table."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from optax_ext.interop._arrays import DTYPES
from optax_ext.interop._links import Link, Shape

Group = dict[str, Any]
Options = dict[str, Any]  # The factory's keyword arguments.
Entries = dict[str, Any]  # What PyTorch holds for one parameter.

_SPELLINGS = {"beta3": "b3", "e": "eps", "weight_decay_rate": "weight_decay", "bs": "batch_size"}
# The field of the Optax state that is there only if an option is set.
_OPTIONAL = {"nu_max": "amsgrad", "grad_avg": "centered"}


def plain(value: Any) -> Any:
    """An option as a Python value, since PyTorch allows tensors."""
    if isinstance(value, tuple | list):
        return tuple(map(plain, value))
    if isinstance(value, torch.dtype):
        return DTYPES[value].name
    return value.item() if isinstance(value, Tensor | np.generic) else value


def entries_of(optimizer: Optimizer, param: Tensor) -> Entries:
    """A parameter's state. To index `optimizer.state` would add to it."""
    return {k: v for k, v in optimizer.state.get(param, {}).items() if v is not None}


@dataclass(frozen=True)
class Kind:
    factory: Callable[..., Any]
    states: tuple[type, ...]  # The factory's state, then others that mean the same.
    fields: Mapping[str, str]  # For each tensor in PyTorch's state, the field that holds it.
    wide: bool = False  # PyTorch keeps this state in float32 for narrower parameters.
    counts: bool = True  # The step count enters the maths.

    scalars: ClassVar[tuple[str, ...]] = ("step",)  # The other keys of a parameter's state.
    free_count: ClassVar[bool] = False  # Optax's count serves only the schedule.
    apart: ClassVar[bool] = False  # Groups with equal options still cannot be merged.
    together: ClassVar[bool] = False  # All groups must become one transformation.

    def options(self, optimizer: Optimizer, group: Group) -> Options:
        """The factory's arguments for a group, but for the rate."""
        given = {_SPELLINGS.get(key, key): value for key, value in group.items()}
        given |= dict(zip(("b1", "b2"), group.get("betas", ()), strict=False))
        accepted = list(inspect.signature(self.factory).parameters)[1:]
        return {key: plain(given[key]) for key in accepted if key in given}

    def build(self, learning_rate: Any, options: Options) -> Any:
        return self.factory(learning_rate, **options)

    def faults(self, optimizer: Optimizer) -> Iterable[str]:
        """What rules out this optimizer as a whole."""
        return ()

    def holds_still(self, optimizer: Optimizer, group: Group) -> bool:
        """Whether a group is frozen, although it has gradients."""
        return False

    def needs_layout(self, link: Link, options: Options) -> bool:
        """Whether its steps on the leaves would differ from those on the tensor."""
        return False

    def count_matters(self, options: Options) -> bool:
        return self.counts

    def steps(self, optimizer: Optimizer, entries: Entries) -> int:
        """How many steps a parameter has taken."""
        return int(entries.get("step", 0))

    def slots(self, shape: Shape, options: Options) -> dict[str, Shape]:
        """The tensors that PyTorch holds for a parameter, and their shapes."""
        return {
            key: shape
            for key, field in self.fields.items()
            if options.get(_OPTIONAL.get(field, ""), True)
        }

    def slot_dtype(self, key: str, param: Tensor, group: Group) -> torch.dtype:
        return torch.promote_types(param.dtype, torch.float32) if self.wide else param.dtype

    def slot_link(self, key: str, link: Link, options: Options) -> tuple[str, Link]:
        """The field that holds one of PyTorch's tensors, and the link to its leaves there."""
        return self.fields[key], link

    def unpacked(self, key: str, value: Tensor, shape: Shape) -> Tensor:
        """A tensor of PyTorch's state, with the shape that `slots` gives if it means the same."""
        return value

    def packed(self, key: str, value: Tensor) -> Tensor:
        """The inverse of `unpacked`."""
        return value

    def read(self, optimizer: Optimizer, group: Group, links: Sequence[Link], count: int) -> dict:
        """The scalars of the Optax state, other than its count."""
        return {}

    def has_begun(self, state: Any) -> bool:
        """Whether PyTorch would have made its state by now."""
        return int(state.count) > 0

    def scalar_entries(self, state: Any, param: Tensor, group: Group) -> Entries:
        """The values for the keys in `scalars`."""
        return {"step": self.scalar(int(state.count), param, group)}

    def scalar(self, value: float, param: Tensor, group: Group) -> Tensor:
        double = torch.get_default_dtype() == torch.float64 and not (
            self.wide or group.get("fused")
        )
        device = param.device if group.get("capturable") or group.get("fused") else "cpu"
        return torch.tensor(value, dtype=torch.float64 if double else torch.float32, device=device)

    def write(self, optimizer: Optimizer, group: Group, states: Sequence[Any]) -> None:
        """Write what PyTorch keeps outside the parameters' state. The group's own come first."""


def nearest(value: Any, *known: Any) -> float:
    """A scalar of state as a Python float: a known one, if it is the rounding of that."""
    value = np.asarray(value)
    rounded = (x for x in known if x is not None and np.asarray(plain(x), value.dtype) == value)
    return float(next(rounded, value))
