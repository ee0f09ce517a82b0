"""Each optimizer with its adapters and parameters, and the checks that both directions share."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch.optim import Optimizer

from _optax_ext_common import packages_of, some
from optax_ext._core import LAST_STEP
from optax_ext._mapping import Stacks

from . import _internals
from ._arguments import Pair
from ._arrays import plain
from ._links import Link, ModelMapping
from ._optimizers import ADAPTERS, REMEDIES, Adapter, Group, Options
from ._problems import Problems
from ._recognition import NoTwinError, recognize
from ._schedulers import SchedulerAdapter, adapt_scheduler

_SAM, _SAM_OPTIONS = "torch_ref.SAM", ("rho", "sam_rho", "adaptive")
_REMEDY = (
    "if a class of torch.optim or torch_ref takes the same steps, make one with the same groups "
    "and options, give it this one's state with new.state.update(old.state), and pass that"
)


class OptimizerPlan(NamedTuple):
    optimizer: Any
    adapter: Adapter  # Under SAM, that of its base.
    scheduler: SchedulerAdapter
    sam: Options | None
    links: list[Link]  # All of the model's parameters.
    members: list[list[Link]]  # For each group, the parameters that have gradients.
    stacks: Stacks
    others: Sequence["OptimizerPlan"] = ()  # The run's other optimizers.

    def trained_links(self) -> list[Link]:
        return [link for links in self.members for link in links]

    def trained_by_others(self) -> list[Link]:
        return [link for other in self.others for link in other.trained_links()]

    def moving_groups(self) -> list[tuple[int, Group, list[Link]]]:
        """The groups that take steps, each with its index and members."""
        return [
            (index, group, self.members[index])
            for index, group in enumerate(self.adapter.optimizer.param_groups)
            if self.members[index] and not self.adapter.is_frozen(group)
        ]

    def step_count(self) -> int:
        """The most steps that any parameter is known to have taken."""
        links = (link for _, _, members in self.moving_groups() for link in members)
        return max((self.adapter.steps(link.tensor) for link in links), default=0)

    def keeps_state(self) -> bool:
        """Plain SGD keeps none, so nothing shows whether it has taken a step."""
        slots = (self.adapter.slots(x[0].as_is(), group) for _, group, x in self.moving_groups())
        return any(slots)

    def unused(self) -> set[str]:
        """The parameters that PyTorch is seen to skip, since they get no gradient."""
        links = [(x, group) for _, group, members in self.moving_groups() for x in members]
        stepped = {x.name for x, _ in links if self.adapter.has_stepped(x.tensor)}
        stateful = {x.name for x, group in links if self.adapter.slots(x.as_is(), group)}
        unused = stateful - stepped if stepped else set()
        without = {x.name for x, _ in links if x.tensor.grad is None}
        return unused | without if len(without) < len(links) else unused


def make_plans(
    mapping: ModelMapping,
    optimizers: Sequence[Pair],
    problems: Problems,
    total_steps: int | None = None,
    check_rates: bool = True,
) -> list[OptimizerPlan]:
    """An optimizer that cannot be moved is left out, and is a problem."""
    plans, seen = [], set[int]()
    for optimizer, scheduler, steps_per_epoch in optimizers:
        if not isinstance(optimizer, Optimizer):
            found = type(optimizer).__name__
            raise TypeError(f"optimizer must be a torch.optim.Optimizer, got a {found}")
        members = _members(mapping, optimizer, seen, problems)
        schedule = adapt_scheduler(optimizer, scheduler, steps_per_epoch, total_steps, check_rates)
        problems.extend(schedule.problems())
        base: Any = optimizer
        try:
            name, sam = recognize(base, [*ADAPTERS, _SAM]), None
            if name == _SAM:
                sam, base = _sam_options(base, members, problems), base.base_optimizer
                name = recognize(base, ADAPTERS)
        except NoTwinError as error:
            remedies = (REMEDIES[x] for x in packages_of(base) if x in REMEDIES)
            problems.append(f"{error}; {next(remedies, _REMEDY)}")
            continue
        adapter = replace(ADAPTERS[name], optimizer=base)
        if missing := adapter.missing_options():
            problems.append(
                f"the groups of {name} lack {some(missing)}, so they were loaded from another "
                f"class; {_REMEDY}"
            )
            continue
        problems.extend(adapter.problems())
        if unknown := [k for k in adapter.unknown_options() if not (sam and k in _SAM_OPTIONS)]:
            problems.append(f"{name} has {some(unknown)}, an option that is not known here")
        links, stacks = mapping.params, mapping.stacks
        plan = OptimizerPlan(optimizer, adapter, schedule, sam, links, members, stacks)
        plans.append(plan)
        if plan.step_count() > LAST_STEP:
            problems.append(f"{name} is past step {LAST_STEP}, where Optax's counts stop")
        problems.extend(_summed_biases(mapping, plan))
        if sam or adapter.spans_tensors():
            check_none_ignored(mapping, plan, "SAM" if sam else name, problems)
    if len(plans) > 1 and any(plan.sam for plan in plans):
        problems.append(
            "SAM takes a gradient of its own, so it cannot be one of several optimizers"
        )
    return [plan._replace(others=[x for x in plans if x is not plan]) for plan in plans]


def check_none_ignored(
    mapping: ModelMapping, plan: OptimizerPlan, what: str, problems: Problems
) -> None:
    """For something that sums over all parameters. One that gets no gradient adds nothing."""
    own = {id(x) for group in plan.optimizer.param_groups for x in group["params"]}
    params, has_begun = dict(mapping.model.named_parameters()), plan.step_count() > 0
    for name in filter(mapping.ignored.__contains__, mapping.left_out()):
        x = params[name]
        if id(x) in own and x.requires_grad and (plan.adapter.entries(x) or not has_begun):
            problems.append(
                f"{name} is left out, but {what} sums over all that it trains, so every step would "
                "differ. To go on without it, freeze it with requires_grad_(False)"
            )


def _summed_biases(mapping: ModelMapping, plan: OptimizerPlan) -> Iterable[str]:
    """One leaf can replace two biases only if one is frozen, and no step reads the weights."""
    groups = {id(x): g for g in plan.optimizer.param_groups for x in g["params"] if x.requires_grad}
    for link in mapping.summed():
        both = f"{link.name} and its bias_hh are one bias on the JAX side"
        if id(link.second) in groups:
            yield (
                f"{both}, and each takes a full step in PyTorch, so training cannot be equal. Pass "
                "optimizer=None to move the weights alone, or freeze bias_hh"
            )
        elif id(link.tensor) in groups:
            options = plan.adapter.options(groups[id(link.tensor)])
            reads_weights = plan.adapter.spans_tensors() or plan.adapter.is_per_tensor(options)
            if options["weight_decay"] or reads_weights or plan.sam:
                yield (
                    f"{both}, so a weight decay, or an optimizer that reads the weights, would see "
                    "their sum. Freeze both, or pass optimizer=None to move the weights alone"
                )


def _members(
    mapping: ModelMapping, optimizer: Optimizer, seen: set[int], problems: Problems
) -> list[list[Link]]:
    """The links of each group's trained parameters. `seen` gathers those of all optimizers."""
    names = {id(param): name for name, param in mapping.model.named_parameters()}
    linked = {id(link.tensor): link for link in mapping.params if not link.start}
    members = []
    for index, group in enumerate(optimizer.param_groups):
        for place, param in enumerate(group["params"]):
            if id(param) not in names:
                problems.append(
                    f"parameter {place} of group {index}, of shape {tuple(param.shape)}, is not "
                    "one of the model's"
                )
            elif id(param) in seen:
                problems.append(
                    f"{names[id(param)]} is in the optimizer twice, or in two optimizers"
                )
            seen.add(id(param))
        trained = (id(param) for param in group["params"] if param.requires_grad)
        members.append([linked[key] for key in trained if key in linked])
    return members


def _sam_options(optimizer: Any, members: list[list[Link]], problems: Problems) -> Options:
    if _internals.sam_origins(optimizer) is not None:
        problems.append("SAM is between first_step and second_step; finish the step first")
    pairs = zip(optimizer.param_groups, members, strict=True)
    groups = [group for group, links in pairs if links] or optimizer.param_groups
    found = sorted({(plain(g.get("sam_rho", g["rho"])), g["adaptive"]) for g in groups})
    if len(found) > 1:
        problems.append(f"SAM's (rho, adaptive) must be the same in every group, got {found}")
    return dict(zip(("rho", "adaptive"), found[0], strict=True))
