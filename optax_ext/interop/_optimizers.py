"""Taking a PyTorch optimizer apart: its kind, and the group of each parameter that it trains."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import nn
from torch.optim import Optimizer

from optax_ext.interop import _prodigy_kinds, _reference_kinds, _torch_kinds
from optax_ext.interop._classes import recognize
from optax_ext.interop._kind import Kind, Options, plain
from optax_ext.interop._links import Link
from optax_ext.interop._problems import Problems

KINDS = _torch_kinds.KINDS | _prodigy_kinds.KINDS | _reference_kinds.KINDS
_SAM = "torch_ref.SAM"
_REMEDY = "use a class from torch.optim or torch_ref, and load this one's state_dict into it"


class Source(NamedTuple):
    kind: Kind
    optimizer: Optimizer  # Under SAM, its base.
    sam: Options | None
    members: list[list[Link]]  # For each group, the parameters that have gradients.

    def moving(self) -> list[int]:
        """The groups that take steps."""
        return [
            index
            for index, group in enumerate(self.optimizer.param_groups)
            if self.members[index] and not self.kind.holds_still(self.optimizer, group)
        ]


def examine(
    model: nn.Module, optimizer: Any, links: Sequence[Link], problems: Problems
) -> Source | None:
    """None if the optimizer is not one that can be moved."""
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"optimizer must be a torch.optim.Optimizer, got a {type(optimizer).__name__}"
        )
    members = _members(model, optimizer, links, problems)
    name, sam = recognize(optimizer, [*KINDS, _SAM], _REMEDY, problems), None
    if name == _SAM:
        sam = _sam_options(optimizer, members, problems)
        optimizer = optimizer.base_optimizer  # type: ignore[attr-defined]
        name = recognize(optimizer, KINDS, _REMEDY, problems)
    if name is None:
        return None
    problems.extend(KINDS[name].faults(optimizer))
    return Source(KINDS[name], optimizer, sam, members)


def _members(
    model: nn.Module, optimizer: Optimizer, links: Sequence[Link], problems: Problems
) -> list[list[Link]]:
    """By identity: the numbers in a `state_dict` follow the groups, not the model."""
    names = {id(param): name for name, param in model.named_parameters()}
    linked = {id(link.tensor): link for link in links}
    members, seen = [], set()
    for index, group in enumerate(optimizer.param_groups):
        for place, param in enumerate(group["params"]):
            if id(param) not in names:
                problems.append(
                    f"parameter {place} of group {index}, of shape {tuple(param.shape)}, is not "
                    "one of the model's"
                )
            elif id(param) in seen:
                problems.append(f"{names[id(param)]} is in the optimizer twice")
            seen.add(id(param))
        trained = (id(param) for param in group["params"] if param.requires_grad)
        members.append([linked[key] for key in trained if key in linked])
    return members


def _sam_options(optimizer: Any, members: list[list[Link]], problems: Problems) -> Options:
    if optimizer._origins is not None:
        problems.append("SAM is between first_step and second_step; finish the step first")
    pairs = zip(optimizer.param_groups, members, strict=True)
    groups = [group for group, links in pairs if links] or optimizer.param_groups
    found = sorted({(plain(g.get("sam_rho", g["rho"])), g["adaptive"]) for g in groups})
    if len(found) > 1:
        problems.append(f"SAM's (rho, adaptive) must be the same in every group, got {found}")
    return dict(zip(("rho", "adaptive"), found[0], strict=True))
