"""The base class: checked options, state in at least float32, and exact checkpoints."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from torch_ref import _checks as check
from torch_ref._fast import Leaf, count_, wide_dtype

Group = dict[str, Any]
Closure = Callable[[], Any]


def with_gradients(groups: Iterable[Group]) -> list[tuple[Tensor, Tensor]]:
    """Each parameter that has a gradient, with that gradient."""
    return [(p, p.grad) for group in groups for p in group["params"] if p.grad is not None]


def check_gradients(groups: Iterable[Group]) -> None:
    check.dense_and_real("gradients", (grad for _, grad in with_gradients(groups)))


def evaluated(closure: Closure | None) -> Any:
    """The closure's loss, with autograd on."""
    if closure is None:
        return None
    with torch.enable_grad():
        return closure()


def check_last_group(groups: list[Group]) -> None:
    """Check the parameters of a group that was just added, and take it back if they fail."""
    try:
        check.trainable(groups[-1]["params"])
    except TypeError:
        groups.pop()
        raise


@dataclass
class _Saved:
    """Hides a parameter's state from ``load_state_dict``, which would cast it to its dtype."""

    entries: dict[str, Any]


class Reference(torch.optim.Optimizer):
    """What every optimizer here does besides its maths."""

    _rules: ClassVar[dict[str, check.Rule]] = {
        "lr": check.non_negative,
        "foreach": check.optional(check.flag),
        "rounding": check.one_of(("stochastic", "nearest")),
    }
    """The rule for each option of a group. A subclass adds its own."""

    _slots: ClassVar[tuple[str, ...]]
    """The state entries that have their parameter's shape."""

    def __init__(self, params: ParamsT, arguments: Mapping[str, Any]) -> None:
        """Those of a subclass's ``arguments`` that have a rule become the groups' defaults."""
        # Here and in `__setstate__`, `super()` would be AdamW for AdamWScale, and add its options.
        torch.optim.Optimizer.__init__(self, params, check.options(self._rules, arguments))

    def add_param_group(self, param_group: Group) -> None:
        """Add a group, after checking its options and parameters."""
        if isinstance(param_group, dict):  # PyTorch reports anything else.
            param_group.update(self._checked(self.defaults | param_group))
        super().add_param_group(param_group)
        check_last_group(self.param_groups)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a copy of ``state_dict``, in the precision that this optimizer works in.

        An option that the checkpoint lacks keeps the value that it has now.
        """
        with self.register_load_state_dict_pre_hook(type(self)._prepare):  # type: ignore[arg-type]
            super().load_state_dict(state_dict)

    def __setstate__(self, state: dict[str, Any]) -> None:
        for key, value in state["state"].items():
            if isinstance(value, _Saved):
                state["state"][key] = value.entries
        if "defaults" in state:  # An optimizer pickled without the option continues as it began.
            for options in (state["defaults"], *state["param_groups"]):
                options.setdefault("rounding", "nearest")
        torch.optim.Optimizer.__setstate__(self, state)

    def _checked(self, group: Group) -> Group:
        """The group's options, as they are stored. Subclasses add checks across options."""
        return check.options(self._rules, group)

    def _set_everywhere(self, name: str, value: Any) -> None:
        value = self._rules[name](name, value)
        for options in (self.defaults, *self.param_groups):
            options[name] = value

    def _begin(self, closure: Closure | None) -> Any:
        """Run the closure and check the gradients: all that comes before the first change."""
        loss = evaluated(closure)
        check_gradients(self.param_groups)
        return loss

    def _state_of(self, param: Tensor, group: Group) -> Any:
        """The parameter's state, which is made here if it has none."""
        raise NotImplementedError

    def _counted_leaves(self, group: Group) -> list[Leaf]:
        """θ, g and the state, whose last entry is a step count or None. This step is counted."""
        leaves = [(p, grad, *self._state_of(p, group)) for p, grad in with_gradients([group])]
        counts = iter(count_([leaf[-1] for leaf in leaves if leaf[-1] is not None]))
        return [leaf if leaf[-1] is None else (*leaf[:-1], next(counts)) for leaf in leaves]

    def _make_state(self) -> None:
        for group in self.param_groups:
            for param, _ in with_gradients([group]):
                self._state_of(param, group)

    def _dtype(self, key: str, param: Tensor, group: Group) -> torch.dtype:
        return wide_dtype(param.dtype)

    def _slot(self, key: str, param: Tensor, group: Group, like: Tensor | None = None) -> Tensor:
        """A tensor of the parameter's state. It starts as zeros shaped like ``like``."""
        state = self.state[param]
        if key not in state:
            dtype = self._dtype(key, param, group)
            state[key] = torch.zeros_like(param if like is None else like, dtype=dtype)
        return state[key]

    def _counter(self, param: Tensor, group: Group, dtype: torch.dtype = torch.float32) -> Tensor:
        """The parameter's step count as a tensor, on the host unless the step is capturable."""
        state = self.state[param]
        count = state.get("step", 0)
        if not isinstance(count, Tensor):
            count = state["step"] = torch.tensor(
                count, dtype=dtype, device=_step_device(param, group)
            )
        return count

    def _prepare(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """Check, complete and copy a checkpoint. Nothing in the optimizer changes here."""
        sizes = [len(group["params"]) for group in self.param_groups]
        saved_sizes = [len(group["params"]) for group in state_dict["param_groups"]]
        if saved_sizes != sizes:
            raise ValueError(f"state_dict must have groups of sizes {sizes}, got {saved_sizes}")
        groups, state = [], dict(state_dict["state"])
        for current, saved in zip(self.param_groups, state_dict["param_groups"], strict=True):
            group = {key: current[key] for key in self._rules if key in current} | saved
            group |= self._checked(group)
            groups.append(group)
            for index, param in zip(saved["params"], current["params"], strict=True):
                if index in state:
                    entries = state[index].items()
                    state[index] = _Saved({k: self._loaded(k, v, param, group) for k, v in entries})
        return state_dict | {"state": state, "param_groups": groups}

    def _loaded(self, key: str, value: Any, param: Tensor, group: Group) -> Any:
        if not isinstance(value, Tensor):
            return value
        if key == "step":
            return value.reshape(()).to(_step_device(param, group), copy=True)
        if key in self._slots and value.shape != param.shape:
            raise ValueError(
                f"{key} in state_dict must have its parameter's shape {tuple(param.shape)}, "
                f"got {tuple(value.shape)}"
            )
        return value.to(param.device, self._dtype(key, param, group), copy=True)


def _step_device(param: Tensor, group: Group) -> torch.device:
    return param.device if group.get("capturable") else torch.device("cpu")
