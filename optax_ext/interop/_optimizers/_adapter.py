"""How one PyTorch optimizer and its Optax factory correspond."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
import optax
import torch
from torch import Tensor

from optax_ext._mapping import Arrangement, Shape
from optax_ext.torch_optim import AdamState

from .._arrays import plain
from .._links import Link

Group = dict[str, Any]  # One of PyTorch's parameter groups.
Options = dict[str, Any]  # The factory's keyword arguments.
Entries = dict[str, Any]  # What PyTorch holds for one parameter.

_SPELLINGS = {"beta3": "b3", "e": "eps", "weight_decay_rate": "weight_decay", "bs": "batch_size"}
# These choose among PyTorch's kernels, and leave the step as it is.
_NO_EFFECT = ("foreach", "fused", "capturable", "differentiable")
# The field of the Optax state that is there only if an option is set.
_OPTIONAL = {"nu_max": "amsgrad", "grad_avg": "centered"}


class Slot(NamedTuple):
    """A tensor in a parameter's PyTorch state, such as `exp_avg`, and its place in Optax's."""

    key: str
    dtype: torch.dtype
    field: str
    link: Arrangement  # From a tensor of the slot's shape to its leaves in that field.


@dataclass(frozen=True)
class Adapter:
    """A row of a table, until `dataclasses.replace` gives it the user's optimizer."""

    factory: Callable[..., Any]
    fields: Mapping[str, str]  # For each slot, the field of the Optax state that holds it.
    float32_state: bool = False  # PyTorch's slots are float32 even for narrower parameters.
    uses_count: bool = True  # The step count enters the maths.
    optimizer: Any = None

    own_options: ClassVar[tuple[str, ...]] = ()  # Those that a subclass maps or checks itself.
    scalars: ClassVar[tuple[str, ...]] = ("step",)  # The keys of a parameter's state but slots.
    count_is_position: ClassVar[bool] = False  # Optax's `count` serves only the schedule.
    norm_per_group: ClassVar[bool] = False  # So groups cannot be merged, even if they are alike.
    rounding: ClassVar[float] = 0.0  # The error of a step whose arithmetic is always narrow.
    weight_rounding: ClassVar[float] = 0.0  # The same for the weights, which pass through it.
    one_estimate: ClassVar[bool] = False  # It spans the groups, so they must all be merged.
    begins_with_state: ClassVar[bool] = False  # Its constructor makes the state.
    needs_whole_leaves: ClassVar[bool] = False  # Its state must be a tree like the parameters.

    def options(self, group: Group) -> Options:
        """The factory's arguments for a group, but for the rate."""
        given = {_SPELLINGS.get(key, key): value for key, value in group.items()}
        given |= dict(zip(("b1", "b2"), group.get("betas", ()), strict=False))
        given.setdefault("rounding", "nearest")  # Only torch_ref's classes have the option.
        return {key: plain(given[key]) for key in self._accepted() if key in given}

    def unknown_options(self) -> list[str]:
        """The class's options that are neither mapped nor known to have no effect.

        Its options are the keys of `defaults`. It never reads a group's other keys, which are a
        scheduler's notes or the user's labels.
        """
        known = {"lr", "betas", *self._accepted(), *self.own_options, *_NO_EFFECT}
        return [key for key in self.optimizer.defaults if _SPELLINGS.get(key, key) not in known]

    def missing_options(self) -> list[str]:
        """`load_state_dict` replaces the groups, even by those of a class with other options."""
        unread = {*_NO_EFFECT, *self.unknown_options()}
        keys = (key for key in self.optimizer.defaults if key not in unread)
        return [key for key in keys if any(key not in x for x in self.optimizer.param_groups)]

    def _accepted(self) -> list[str]:
        # In a group, these are the user's labels.
        ours = ("mask", "weight_decay_mask", "pack", "like_torchao")
        return [key for key in _keywords(self.factory) if key not in ours]

    def state_classes(self) -> list[type]:
        """The classes of state that can be written. The trial of `tx` tells look-alikes apart."""
        matrix = jax.ShapeDtypeStruct((1, 1), np.float32)
        own = type(jax.eval_shape(self.factory(1.0).init, matrix))
        return [own, AdamState, optax.ScaleByAdamState] if issubclass(own, AdamState) else [own]

    def factory_for(self, options: Options) -> Callable[..., Any]:
        return self.factory

    def builder(self, options: Options) -> Callable[..., Any]:
        """What is called with the rate and the options, if that is not the factory itself."""
        return self.factory_for(options)

    def reads_rate(self, options: Options) -> bool:
        """If not, the factory is given None, whatever has been written into the group."""
        return True

    def held_options(self, state: Any) -> Options:
        """The options that an Optax state holds."""
        return {}

    def faults(self) -> Iterable[str]:
        """What rules out this optimizer as a whole."""
        return ()

    def state_faults(self, link: Link) -> Iterable[str]:
        """What rules out the state that a parameter has, beyond its shapes and dtypes."""
        return ()

    def rounds_at_random(self) -> bool:
        """Whether it rounds bfloat16 parameters as the wrapper `stochastic_rounding` does."""
        return False

    def quantizes(self, link: Arrangement) -> bool:
        """Whether it keeps the state of such a tensor in 8 bits."""
        return False

    def state_dtype(self, link: Link) -> str | None:
        """The factory's option for a parameter. PyTorch's state is as narrow as that is."""
        is_narrow = link.tensor.element_size() == 2 and not self.float32_state
        return plain(link.tensor.dtype) if is_narrow else None

    def holds_still(self, group: Group) -> bool:
        """Whether a group is frozen, although it has gradients."""
        return False

    def needs_layout(self, link: Link, options: Options) -> bool:
        """Whether its steps on the leaves would differ from those on the tensor."""
        return False

    def is_per_tensor(self, options: Options) -> bool:
        """Whether its steps on a stack of tensors would differ from those on each."""
        return False

    def spans_tensors(self) -> bool:
        """Whether one parameter's step depends on the other parameters."""
        clips = any(group.get("max_grad_norm", 0) > 0 for group in self.optimizer.param_groups)
        return clips or self.one_estimate or self.norm_per_group

    def count_matters(self, options: Options) -> bool:
        return self.uses_count

    def entries(self, param: Tensor) -> Entries:
        """A parameter's state. To index `optimizer.state` would add to it."""
        return {k: v for k, v in self.optimizer.state.get(param, {}).items() if v is not None}

    def store(self, param: Tensor, entries: Entries) -> None:
        """The inverse of `entries`."""
        self.optimizer.state[param] = entries

    def counts_steps(self) -> bool:
        """If not, `steps` is 1 for a parameter that has taken any."""
        return True

    def has_stepped(self, param: Tensor) -> bool:
        entries = self.entries(param)
        return bool(entries.get("step", entries))

    def steps(self, param: Tensor) -> int:
        """How many steps a parameter has taken."""
        return int(self.entries(param).get("step", 0))

    def slots(self, link: Link, group: Group) -> list[Slot]:
        """The slots of a parameter. Both directions copy exactly these."""
        options, least = self.options(group), torch.float32 if self.float32_state else None
        dtype = torch.promote_types(link.tensor.dtype, least or link.tensor.dtype)
        links = self.slot_links(link, options)
        return [Slot(key, dtype, self.fields[key], each) for key, each in links.items()]

    def slot_links(self, link: Link, options: Options) -> dict[str, Arrangement]:
        fields = self.fields.items()
        return {key: link for key, field in fields if options.get(_OPTIONAL.get(field, ""), True)}

    def unpacked(self, key: str, value: Tensor, shape: Shape) -> Tensor:
        """A slot as PyTorch stores it, given its link's shape if it means the same."""
        return value

    def packed(self, key: str, value: Tensor) -> Tensor:
        """The inverse of `unpacked`."""
        return value

    def read_scalars(self, group: Group, links: Sequence[Link], count: int) -> dict[str, Any]:
        """The scalars of the Optax state, other than its count."""
        return {}

    def has_begun(self, state: Any) -> bool:
        """Whether PyTorch would have made its state by the time of this Optax state."""
        return self.begins_with_state or int(state.count) > 0

    def scalar_entries(self, state: Any, param: Tensor, group: Group) -> Entries:
        """The values for the keys in `scalars`, from an Optax state."""
        return {"step": self.scalar(int(state.count), param, group)}

    def scalar(self, value: float, param: Tensor, group: Group) -> Any:
        """A number in the form in which PyTorch keeps it in a parameter's state."""
        is_fused = group.get("fused") and not self.float32_state  # `torch_ref` has no such kernel.
        single = self.float32_state or is_fused
        double = torch.get_default_dtype() == torch.float64 and not single
        device = param.device if group.get("capturable") or is_fused else "cpu"
        return torch.tensor(value, dtype=torch.float64 if double else torch.float32, device=device)

    def write_group(self, group: Group, states: Sequence[Any]) -> None:
        """Write what PyTorch keeps outside the parameters' state. Its own state comes first."""


def nearest(value: Any, *known: Any) -> float:
    """A scalar of state as a Python float: a known one, if it is the rounding of that."""
    value = np.asarray(value)
    rounded = (x for x in known if x is not None and np.asarray(plain(x), value.dtype) == value)
    return float(next(rounded, value))


@functools.cache
def _keywords(factory: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(factory).parameters)[1:]
