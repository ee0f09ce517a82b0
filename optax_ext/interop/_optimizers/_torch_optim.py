"""The optimizers of `torch.optim`, and their twins."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from optax_ext import torch_optim
from optax_ext._mapping import Arrangement

from .._arrays import plain
from .._links import Link
from ._adapter import Adapter, Entries, Group, Options

MOMENTS = {"exp_avg": "mu", "exp_avg_sq": "nu"}
ADAM = MOMENTS | {"max_exp_avg_sq": "nu_max"}


def trained_dtypes(*groups: Group) -> set[torch.dtype]:
    return {x.dtype for group in groups for x in group["params"] if x.requires_grad}


class Uncounted(Adapter):
    """PyTorch keeps no step count: all that is known is whether there has been a step."""

    scalars: ClassVar[tuple[str, ...]] = ()
    count_is_position = True

    def counts_steps(self) -> bool:
        return False

    def steps(self, param: Tensor) -> int:
        return int(bool(self.entries(param)))

    def scalar_entries(self, state: Any, param: Tensor, group: Group) -> Entries:
        return {}


class _WithMomentum(Adapter):
    """There is no buffer at a momentum of zero."""

    def options(self, group: Group) -> Options:
        cycled = "max_momentum" in group
        momentum = plain(group["momentum"]) or (0.0 if cycled else None)
        return super().options(group) | {"momentum": momentum}

    def slot_links(self, link: Link, options: Options) -> dict[str, Arrangement]:
        unused = "momentum_buffer" if options["momentum"] is None else None
        return {key: link for key in super().slot_links(link, options) if key != unused}


class _SGD(_WithMomentum, Uncounted):
    def count_matters(self, options: Options) -> bool:
        return options["dampening"] != 0  # The first gradient is not dampened.

    def read_scalars(self, group: Group, links: Sequence[Link], count: int) -> dict:
        return {"started": any(self.entries(link.tensor) for link in links)}

    def has_begun(self, state: Any) -> bool:
        return bool(state.started)


class _AdamW(Adapter):
    own_options = ("decoupled_weight_decay",)

    def options(self, group: Group) -> Options:
        # A group with no decay follows the first that has some, so that the two can be merged.
        decaying = (each for each in (group, *self.optimizer.param_groups) if each["weight_decay"])
        is_coupled = not next(decaying, {}).get("decoupled_weight_decay", True)
        return super().options(group) | ({"decoupled_weight_decay": False} if is_coupled else {})

    def factory_for(self, options: Options) -> Callable[..., Any]:
        return torch_optim.adam if "decoupled_weight_decay" in options else self.factory


class _NAdam(Adapter):
    scalars = ("step", "mu_product")

    def read_scalars(self, group: Group, links: Sequence[Link], count: int) -> dict:
        return {"mu_product": plain(self.entries(links[0].tensor).get("mu_product", 1.0))}

    def scalar_entries(self, state: Any, param: Tensor, group: Group) -> Entries:
        product = self.scalar(float(state.mu_product), param, group)
        return super().scalar_entries(state, param, group) | {"mu_product": product}


class _Adagrad(Adapter):
    begins_with_state = True

    def options(self, group: Group) -> Options:
        key = "initial_accumulator_value"  # PyTorch ignores a group's own.
        return super().options(group) | {key: plain(self.optimizer.defaults[key])}

    def count_matters(self, options: Options) -> bool:
        return options["lr_decay"] != 0


class Factored(Adapter):
    """What the Adafactors of PyTorch and of transformers have in common."""

    per_tensor = True
    own_options: ClassVar[tuple[str, ...]] = ("eps",)

    def options(self, group: Group) -> Options:
        eps1, eps2 = plain(group["eps"])
        return super().options(group) | {"eps1": eps1, "eps2": eps2}

    def slot_links(self, link: Link, options: Options) -> dict[str, Arrangement]:
        links: dict[str, Arrangement] = {"v": link}
        if len(shape := link.shape) >= 2:
            rows, columns = (*shape[:-1], 1), (*shape[:-2], 1, shape[-1])
            links = {"v_row": link.resized(rows), "v_col": link.resized(columns)}
        if options.get("b1") is not None:
            links["mu"] = link
        return {key: links[field] for key, field in self.fields.items() if field in links}


class _Adafactor(Factored):
    def problems(self) -> Iterable[str]:
        for index, group in enumerate(self.optimizer.param_groups):
            if group["eps"][0] is None and len(trained_dtypes(group)) > 1:
                yield (
                    f"group {index} mixes dtypes, and PyTorch's Adafactor takes the eps of one of "
                    "them for all; give each dtype a group, or set eps[0]"
                )


class _Muon(Uncounted):
    per_tensor, step_error = True, 0.1

    def problems(self) -> Iterable[str]:
        for index, group in enumerate(self.optimizer.param_groups):
            if torch.bfloat16 in trained_dtypes(group) and not group["nesterov"]:
                yield (
                    f"group {index} has nesterov=False in bfloat16, where PyTorch's Muon divides "
                    "its momentum buffer by its norm in place; use nesterov or float32"
                )


_BUFFER, _SQUARES = {"momentum_buffer": "mu"}, {"square_avg": "nu"}
_FACTORS = {"row_var": "v_row", "col_var": "v_col", "variance": "v"}

ADAPTERS: dict[str, Adapter] = {
    "torch.optim.SGD": _SGD(torch_optim.sgd, _BUFFER),
    "torch.optim.Adam": Adapter(torch_optim.adam, ADAM),
    "torch.optim.AdamW": _AdamW(torch_optim.adamw, ADAM),
    "torch.optim.Adamax": Adapter(torch_optim.adamax, {"exp_avg": "mu", "exp_inf": "nu"}),
    "torch.optim.NAdam": _NAdam(torch_optim.nadam, MOMENTS),
    "torch.optim.RAdam": Adapter(torch_optim.radam, MOMENTS),
    "torch.optim.RMSprop": _WithMomentum(
        torch_optim.rmsprop, _SQUARES | {"grad_avg": "grad_avg"} | _BUFFER, uses_count=False
    ),
    "torch.optim.Adagrad": _Adagrad(torch_optim.adagrad, {"sum": "nu"}),
    "torch.optim.Adadelta": Adapter(
        torch_optim.adadelta, _SQUARES | {"acc_delta": "acc_delta"}, uses_count=False
    ),
    "torch.optim.Adafactor": _Adafactor(torch_optim.adafactor, _FACTORS),
    "torch.optim.Muon": _Muon(torch_optim.muon, _BUFFER, uses_count=False),
}
