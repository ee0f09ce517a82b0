"""How one PyTorch optimizer and its Optax factory correspond."""

import functools
import inspect
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
import optax
import torch
from torch import Tensor

from optax_ext._mapping import Arrangement, Shape, Stacks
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
    """`ADAPTERS` holds one for each class. A plan has a copy, with the user's `optimizer` set."""

    factory: Callable[..., Any]
    fields: Mapping[str, str]  # For each slot, the field of the Optax state that holds it.
    float32_state: bool = False  # PyTorch's slots are float32 even for narrower parameters.
    uses_count: bool = True  # The step count enters the maths.
    optimizer: Any = None

    own_options: ClassVar[tuple[str, ...]] = ()  # Those that a subclass maps or checks itself.
    scalars: ClassVar[tuple[str, ...]] = ("step",)  # A parameter's state, besides its slots.
    count_is_position: ClassVar[bool] = False  # Optax's `count` serves only the schedule.
    norm_per_group: ClassVar[bool] = False  # So groups cannot be merged, even if they are alike.
    step_error: ClassVar[float] = 0.0  # Relative, if PyTorch always steps in a narrow dtype.
    weight_error: ClassVar[float] = 0.0  # Likewise, if it rounds the weights to that dtype.
    one_estimate: ClassVar[bool] = False  # As Prodigy's d. So all groups must be merged.
    per_tensor: ClassVar[bool] = False  # It takes statistics of whole tensors, or of their axes.
    rotates: ClassVar[bool] = False  # It steps in a basis, part of which rounding may choose.
    flat_slots: ClassVar[tuple[str, ...]] = ()  # Those that PyTorch keeps flattened.
    begins_with_state: ClassVar[bool] = False  # Its constructor makes the state.
    needs_whole_leaves: ClassVar[bool] = False  # Its state must be a tree like the parameters.

    def options(self, group: Group) -> Options:
        """The factory's arguments for a group, except the rate."""
        given = {_SPELLINGS.get(key, key): value for key, value in group.items()}
        given |= dict(zip(("b1", "b2"), group.get("betas", ()), strict=False))
        given.setdefault("rounding", "nearest")  # Only torch_ref's classes have the option.
        return {key: plain(given[key]) for key in _options_of(self.factory) if key in given}

    def leaf_options(self, links: Sequence[Link], options: Options, stacks: Stacks) -> Options:
        """The factory's arguments that name its leaves, of which those in `stacks` are stacked."""
        return {}

    def unknown_options(self) -> list[str]:
        """The class's options that are neither mapped nor known to have no effect.

        Its options are the keys of `defaults`. It never reads a group's other keys, which are a
        scheduler's notes or the user's labels.
        """
        known = {"lr", "betas", *_options_of(self.factory), *self.own_options, *_NO_EFFECT}
        return [key for key in self.optimizer.defaults if _SPELLINGS.get(key, key) not in known]

    def missing_options(self) -> list[str]:
        """`load_state_dict` replaces the groups, even by those of a class with other options."""
        unread = {*_NO_EFFECT, *self.unknown_options()}
        keys = (key for key in self.optimizer.defaults if key not in unread)
        return [key for key in keys if any(key not in x for x in self.optimizer.param_groups)]

    def state_classes(self) -> list[type]:
        """The classes of state that can be written. The trial of `tx` tells look-alikes apart."""
        matrix = jax.ShapeDtypeStruct((1, 1), np.float32)
        own = type(jax.eval_shape(self.factory(1.0).init, matrix))
        return [own, AdamState, optax.ScaleByAdamState] if issubclass(own, AdamState) else [own]

    def factory_for(self, options: Options) -> Callable[..., Any]:
        return self.factory

    def reads_rate(self, options: Options) -> bool:
        """If not, the factory is given None, whatever has been written into the group."""
        return True

    def option_problems(self, state: Any, group: Group) -> Iterable[str]:
        """The options that an Optax state holds, and that differ from the group's."""
        return ()

    def problems(self) -> Iterable[str]:
        """What rules out this optimizer as a whole."""
        return ()

    def state_problems(self, link: Link) -> Iterable[str]:
        """What rules out the state that a parameter has, beyond its shapes and dtypes."""
        return ()

    def rounds_at_random(self) -> bool:
        """Whether it rounds bfloat16 parameters as the wrapper `stochastic_rounding` does."""
        return False

    def quantizes(self, link: Arrangement) -> bool:
        """Whether it keeps the state of such a tensor in 8 bits."""
        return False

    def state_dtype(self, link: Link) -> str | None:
        """The factory's option for a parameter, whose dtype PyTorch's state normally has."""
        is_narrow = link.tensor.element_size() == 2 and not self.float32_state
        return plain(link.tensor.dtype) if is_narrow else None

    def is_frozen(self, group: Group) -> bool:
        """Whether a group is frozen, although it has gradients."""
        return False

    def needs_layout(self, link: Link, options: Options) -> bool:
        """Whether its steps on the leaves would differ from those on the tensor."""
        return self.per_tensor and not link.is_identity

    def is_per_tensor(self, options: Options) -> bool:
        """Whether its steps on a stack of tensors would differ from those on each."""
        return self.per_tensor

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

    def in_train_mode(self, param: Tensor) -> tuple[Tensor, Entries]:
        """The weights and state that the next step would find. The optimizer is not changed."""
        return param, self.entries(param)

    def restore_mode(self, param: Tensor) -> None:
        """The inverse, in place, for a parameter whose weights and state have been written."""

    def history(self, group: Group) -> Hashable:
        """What a group has recorded of its past steps. Groups that differ in it are not merged."""
        return None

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

    def state_paths(self, link: Link) -> list[str]:
        """Every path in a field of the Optax state that may belong to a parameter."""
        return [*link.leaves]

    def slot_links(self, link: Link, options: Options) -> dict[str, Arrangement]:
        fields = self.fields.items()
        return {key: link for key, field in fields if options.get(_OPTIONAL.get(field, ""), True)}

    def loaded(self, key: str, value: Tensor, shape: Shape) -> Tensor:
        """A slot as PyTorch stores it, in the shape of its link if that holds the same entries."""
        is_flat = key in self.flat_slots and value.numel() == math.prod(shape)
        return value.reshape(shape) if is_flat else value

    def stored(self, key: str, value: Tensor) -> Tensor:
        """The inverse of `loaded`."""
        return value.flatten() if key in self.flat_slots else value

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
        """Write what PyTorch keeps in a group. The first of the Optax states is that group's."""


@functools.cache
def _options_of(factory: Callable[..., Any]) -> list[str]:
    """Its arguments that a group can set. A group's key such as "mask" is the user's own label."""
    _, *keys = inspect.signature(factory).parameters
    return [key for key in keys if key not in ("mask", "weight_decay_mask", "pack", "like_torchao")]
