"""SAM, from Foret et al. 2020, "Sharpness-Aware Minimization for Efficiently Improving
Generalization", and ASAM, from Kwon et al. 2021."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from torch_ref import _checks as check
from torch_ref._distributed import refuse_flat_shards
from torch_ref._fast import Leaf, Leaves, descend_, norm, number, wide
from torch_ref._lightning import accumulated_batches
from torch_ref._optimizer import Closure, Group, check_gradients, check_last_group, with_gradients
from torch_ref._replay import remember
from torch_ref._state_request import answers_state_request


def sam_ascent(parts: Sequence[tuple[Group, Iterable[Leaf]]]) -> None:
    """θ ← θ + ρ·w²·g / (‖w·g‖ + 1e-12), where w = |θ| if ``adaptive`` and 1 otherwise.

    ``parts`` holds each group with its leaves. This is all of SAM's own maths: the gradient is then
    taken again, θ is put back, and the base optimizer steps with that second gradient.
    """
    length = norm(
        g * wide(theta) if group["adaptive"] else g  # w·g, but for its sign
        for group, leaves in parts
        for theta, g in leaves
    )
    for group, leaves in parts:
        scale = group["sam_rho" if "sam_rho" in group else "rho"] / (number(length) + 1e-12)
        for theta, g in leaves:
            u = g * wide(theta) ** 2 if group["adaptive"] else g
            descend_(theta, u, -scale, 0)  # θ ← θ + scale·u


_RULES = {"rho": check.non_negative, "sam_rho": check.non_negative, "adaptive": check.flag}
_REMEDY = (
    "give it sam.base_optimizer to step, and compute each micro-batch's gradients with "
    "sam.accumulate(closure). docs/train/trainers.md shows how."
)


def _checked_closure(closure: Any) -> Closure:
    if not callable(closure):
        raise TypeError(
            f"closure must be a function that runs a forward and backward pass, got {closure!r}. "
            "If the loop passes none, as the Hugging Face Trainer, accelerate and GradScaler do, "
            f"{_REMEDY}"
        )
    return torch.enable_grad()(closure)


def _of_base(name: str) -> Any:
    """An attribute that is the base optimizer's, so the two cannot drift apart."""
    return property(
        lambda self: getattr(self.base_optimizer, name),
        lambda self, value: setattr(self.base_optimizer, name, value),
    )


class SAM(Optimizer):
    """Sharpness-aware minimization: step with the gradient taken a little way uphill.

    With w = |θ| if ``adaptive`` and 1 otherwise, the base optimizer steps from θ with the
    gradient at ``θ + ρ·w²·g / (‖w·g‖ + 1e-12)``. Groups, state and ``state_dict`` are the base
    optimizer's.

    Args:
        params: Parameters, or groups of them. A group may set ``rho`` and ``adaptive``. If the base
            optimizer has a ``rho`` of its own, SAM's is called ``sam_rho`` in the groups.
        base_optimizer: An optimizer class, or a function of the same arguments.
        rho: ρ, the size of the perturbation.
        adaptive: Use ASAM, which wants a ρ about ten times as large.
        **base_kwargs: Passed to ``base_optimizer``. The perturbation follows its ``foreach``.

    >>> import torch, torch_ref
    >>> p = torch.ones(1, requires_grad=True)
    >>> optimizer = torch_ref.SAM([p], torch.optim.SGD, rho=0.5, lr=0.25)
    >>> def closure():
    ...     loss = p.square().sum() / 2
    ...     loss.backward()
    ...     return loss
    >>> optimizer.step(closure).item(), p.item()
    (0.5, 0.625)
    """

    base_optimizer: Optimizer
    _origins: dict[Tensor, Tensor] | None  # The weights before `first_step`, until restored.

    defaults = _of_base("defaults")
    param_groups = _of_base("param_groups")
    state = _of_base("state")
    state_dict = _of_base("state_dict")
    update_hessian = _of_base("update_hessian")
    register_state_dict_pre_hook = _of_base("register_state_dict_pre_hook")
    register_state_dict_post_hook = _of_base("register_state_dict_post_hook")
    register_load_state_dict_pre_hook = _of_base("register_load_state_dict_pre_hook")
    register_load_state_dict_post_hook = _of_base("register_load_state_dict_post_hook")

    def __init__(
        self,
        params: ParamsT,
        base_optimizer: Callable[..., Optimizer],
        rho: float = 0.05,
        adaptive: bool = False,
        **base_kwargs: Any,
    ) -> None:
        own = check.options(_RULES, {"rho": rho, "adaptive": adaptive})
        if not callable(base_optimizer):
            raise TypeError(
                "base_optimizer must be an optimizer class such as torch.optim.AdamW, "
                f"got a value of type {type(base_optimizer).__name__}"
            )
        base = base_optimizer(params, **base_kwargs)
        if "rho" in base.defaults:
            own["sam_rho"] = own.pop("rho")
        base.defaults.update(own)
        for group in base.param_groups:
            check.trainable(group["params"])
            group.update(check.options(_RULES, own | group))
        # `Optimizer.__init__` would make groups and state of its own. This sets up only the hooks.
        self.__setstate__({"base_optimizer": base, "_origins": None})

    def __getstate__(self) -> dict[str, Any]:
        return {"base_optimizer": self.base_optimizer, "_origins": self._origins}

    def add_param_group(self, param_group: Group) -> None:
        """Add a group to the base optimizer."""
        if isinstance(param_group, dict):  # PyTorch reports anything else.
            param_group.update(check.options(_RULES, param_group))
        self.base_optimizer.add_param_group(param_group)
        check_last_group(self.param_groups)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a checkpoint of SAM or of its base optimizer alone."""
        with self.register_load_state_dict_pre_hook(_adapt_checkpoint):
            self.base_optimizer.load_state_dict(state_dict)

    @torch.no_grad()
    def first_step(self, zero_grad: bool = False) -> None:
        """Move the weights uphill along their present gradients."""
        if self._origins is not None:
            raise RuntimeError("first_step was called twice: call second_step or restore between")
        check_gradients(self.param_groups)
        refuse_flat_shards("the gradient's norm", self.param_groups)
        self._origins = {param: param.clone() for param, _ in with_gradients(self.param_groups)}
        groups = [group | {"rounding": "nearest"} for group in self.param_groups]
        sam_ascent([(g, Leaves(with_gradients([g]), g, by_shard=False)) for g in groups])
        if zero_grad:
            self.zero_grad()

    @torch.no_grad()
    def restore(self) -> None:
        """Undo :meth:`first_step` without stepping, as a loop with a ``GradScaler`` needs to."""
        for param, origin in (self._origins or {}).items():
            param.copy_(origin)
        self._origins = None
        self._opt_called = True  # Else a scheduler warns that `step` was never called.

    def second_step(self, zero_grad: bool = False, **step_kwargs: Any) -> None:
        """Put the weights back, and call the base optimizer's ``step(**step_kwargs)``."""
        if self._origins is None:
            raise RuntimeError("second_step must follow first_step")
        self.restore()
        check_gradients(self.param_groups)
        self.base_optimizer.step(**step_kwargs)
        if zero_grad:
            self.zero_grad()

    @torch.no_grad()
    def accumulate(self, closure: Closure, *, model: torch.nn.Module | None = None) -> Any:
        """Run both passes on one micro-batch, and add the second's gradients to ``.grad``.

        It takes the place of the forward and backward pass in a loop that steps
        ``base_optimizer``. Each micro-batch gets its own perturbation, the weights are left as
        they were, and the first pass's loss is returned. The arguments are those of :meth:`step`.
        """
        run = _checked_closure(closure)
        # Copies, since DistributedDataParallel may reuse the gradients' memory for the first pass.
        earlier = {param: grad.clone() for param, grad in with_gradients(self.param_groups)}

        def put_back() -> None:
            for group in self.param_groups:
                for param in group["params"]:
                    param.grad = earlier.get(param)

        self.zero_grad()
        try:
            loss, keep_first_pass = self._first_pass(run, model)
            self._second_pass(run, keep_first_pass, put_back)
        except BaseException:
            put_back()
            raise
        self.restore()
        return loss

    @answers_state_request
    @torch.no_grad()
    def step(
        self,
        closure: Closure | None = None,
        *,
        model: torch.nn.Module | None = None,
        **step_kwargs: Any,
    ) -> Any:
        """Take a whole step, and return the loss of the first pass that this call runs.

        If there are no gradients yet, both passes run here, on the same random numbers, and the
        gradients are cleared again at the end. Otherwise those gradients are the first pass,
        and the closure must repeat all the micro-batches that they came from. If it cannot, use
        :meth:`accumulate`.

        Args:
            closure: Computes the loss, calls ``backward`` and returns the loss.
            model: A module whose buffers, such as BatchNorm's statistics, are left as the first
                pass leaves them.
            **step_kwargs: Passed to the base optimizer's ``step``.
        """
        run = _checked_closure(closure)
        if with_gradients(self.param_groups):
            if (batches := accumulated_batches(closure)) is None:
                loss = self._second_pass(run, remember(model, ()), self.zero_grad)
                self.second_step(**step_kwargs)
                return loss
            if batches > 1:
                raise RuntimeError(
                    f"SAM cannot run under accumulate_grad_batches={batches}: Lightning's closure "
                    "repeats only the last micro-batch, and the others would be lost. Set "
                    f"automatic_optimization = False, {_REMEDY}"
                )
            self.zero_grad()  # Lightning clears old gradients only inside its closure.
        try:
            loss, keep_first_pass = self._first_pass(run, model)
            self._second_pass(run, keep_first_pass, self.zero_grad)
            self.second_step(**step_kwargs)
        finally:
            self.zero_grad()  # The next call must not take these for its first pass.
        return loss

    def _make_state(self) -> None:
        self.base_optimizer.step(closure=None)

    def _first_pass(
        self, run: Closure, model: torch.nn.Module | None
    ) -> tuple[Any, Callable[[], None]]:
        """Run it, and rewind the buffers and random numbers. The function undoes the rewinding."""
        devices = {p.device for group in self.param_groups for p in group["params"]}
        devices.add(torch.device("cpu"))
        rewind = remember(model, devices)
        loss = run()
        keep_first_pass = remember(model, devices)
        rewind()
        return loss, keep_first_pass

    def _second_pass(
        self, run: Closure, keep_first_pass: Callable[[], None], reset_gradients: Callable[[], None]
    ) -> Any:
        """Go uphill and run it. The weights stay there, unless it fails."""
        try:
            self.first_step()
            reset_gradients()
            return run()
        except BaseException:
            self.restore()
            raise
        finally:
            keep_first_pass()


def _adapt_checkpoint(base: Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
    """Drop the scratch copies that the original SAM saves, and keep options that are absent."""
    state = {
        index: entries
        for index, entries in state_dict["state"].items()
        if not (isinstance(entries, dict) and entries.keys() <= {"old_p", "e_w"})
    }
    groups = list(state_dict["param_groups"])
    for index, current in enumerate(base.param_groups[: len(groups)]):
        group = {key: current[key] for key in base.defaults if key in current} | groups[index]
        groups[index] = group | check.options(_RULES, group)
    return state_dict | {"state": state, "param_groups": groups}
