"""The optimizers of `torch.optim`, and their twins."""

from collections.abc import Sequence
from typing import Any

import optax
from torch import Tensor
from torch.optim import Optimizer

from optax_ext import torch_optim
from optax_ext.interop._kind import Entries, Group, Kind, Options, entries_of, plain
from optax_ext.interop._links import Link, Shape
from optax_ext.torch_optim._adafactor import AdafactorState
from optax_ext.torch_optim._adam import AdamState, NAdamState
from optax_ext.torch_optim._adaptive import AdadeltaState, AdagradState, RMSpropState
from optax_ext.torch_optim._muon import MuonState
from optax_ext.torch_optim._sgd import SGDState

MOMENTS = {"exp_avg": "mu", "exp_avg_sq": "nu"}
ADAM = MOMENTS | {"max_exp_avg_sq": "nu_max"}


class Uncounted(Kind):
    """PyTorch keeps no step count: all that is known is whether there has been a step."""

    scalars = ()
    free_count = True

    def steps(self, optimizer: Optimizer, entries: Entries) -> int:
        return int(bool(entries))

    def scalar_entries(self, state: Any, param: Tensor, group: Group) -> Entries:
        return {}


class _HeavyBall(Kind):
    """There is no buffer at a momentum of zero."""

    def options(self, optimizer: Optimizer, group: Group) -> Options:
        cycled = "max_momentum" in group
        momentum = plain(group["momentum"]) or (0.0 if cycled else None)
        return super().options(optimizer, group) | {"momentum": momentum}

    def slots(self, shape: Shape, options: Options) -> dict[str, Shape]:
        slots = super().slots(shape, options)
        if options["momentum"] is None:
            del slots["momentum_buffer"]
        return slots


class _SGD(_HeavyBall, Uncounted):
    def count_matters(self, options: Options) -> bool:
        return options["dampening"] != 0  # The first gradient is not dampened.

    def read(self, optimizer: Optimizer, group: Group, links: Sequence[Link], count: int) -> dict:
        return {"started": any(entries_of(optimizer, link.tensor) for link in links)}

    def has_begun(self, state: Any) -> bool:
        return bool(state.started)


class _NAdam(Kind):
    scalars = ("step", "mu_product")

    def read(self, optimizer: Optimizer, group: Group, links: Sequence[Link], count: int) -> dict:
        return {"mu_product": plain(entries_of(optimizer, links[0].tensor).get("mu_product", 1.0))}

    def scalar_entries(self, state: Any, param: Tensor, group: Group) -> Entries:
        product = self.scalar(float(state.mu_product), param, group)
        return super().scalar_entries(state, param, group) | {"mu_product": product}


class _Adagrad(Kind):
    def options(self, optimizer: Optimizer, group: Group) -> Options:
        key = "initial_accumulator_value"  # PyTorch ignores a group's own.
        return super().options(optimizer, group) | {key: plain(optimizer.defaults[key])}

    def count_matters(self, options: Options) -> bool:
        return options["lr_decay"] != 0

    def has_begun(self, state: Any) -> bool:
        return True  # Its constructor makes the state.


class _Adafactor(Kind):
    def options(self, optimizer: Optimizer, group: Group) -> Options:
        eps1, eps2 = plain(group["eps"])
        return super().options(optimizer, group) | {"eps1": eps1, "eps2": eps2}

    def needs_layout(self, link: Link, options: Options) -> bool:
        return not link.is_identity

    def slots(self, shape: Shape, options: Options) -> dict[str, Shape]:
        if len(shape) < 2:
            return {"variance": shape}
        return {"row_var": (*shape[:-1], 1), "col_var": (*shape[:-2], 1, shape[-1])}

    def slot_link(self, key: str, link: Link, options: Options) -> tuple[str, Link]:
        return self.fields[key], link.resized(self.slots(link.shape, options)[key])


class _Muon(Uncounted):
    def needs_layout(self, link: Link, options: Options) -> bool:
        return not link.is_identity


_STOCK_ADAM = (AdamState, optax.ScaleByAdamState)

KINDS: dict[str, Kind] = {
    "torch.optim.SGD": _SGD(torch_optim.sgd, (SGDState,), {"momentum_buffer": "mu"}),
    "torch.optim.Adam": Kind(torch_optim.adam, _STOCK_ADAM, ADAM),
    "torch.optim.AdamW": Kind(torch_optim.adamw, _STOCK_ADAM, ADAM),
    "torch.optim.Adamax": Kind(
        torch_optim.adamax, (AdamState,), {"exp_avg": "mu", "exp_inf": "nu"}
    ),
    "torch.optim.NAdam": _NAdam(torch_optim.nadam, (NAdamState,), MOMENTS),
    "torch.optim.RAdam": Kind(torch_optim.radam, (AdamState,), MOMENTS),
    "torch.optim.RMSprop": _HeavyBall(
        torch_optim.rmsprop,
        (RMSpropState,),
        {"square_avg": "nu", "grad_avg": "grad_avg", "momentum_buffer": "mu"},
        counts=False,
    ),
    "torch.optim.Adagrad": _Adagrad(torch_optim.adagrad, (AdagradState,), {"sum": "nu"}),
    "torch.optim.Adadelta": Kind(
        torch_optim.adadelta,
        (AdadeltaState,),
        {"square_avg": "nu", "acc_delta": "acc_delta"},
        counts=False,
    ),
    "torch.optim.Adafactor": _Adafactor(
        torch_optim.adafactor,
        (AdafactorState,),
        {"row_var": "v_row", "col_var": "v_col", "variance": "v"},
    ),
    "torch.optim.Muon": _Muon(
        torch_optim.muon, (MuonState,), {"momentum_buffer": "mu"}, counts=False
    ),
}
