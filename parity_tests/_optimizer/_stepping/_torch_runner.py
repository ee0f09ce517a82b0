"""Drive the PyTorch side."""

import contextlib
import fnmatch
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
import torch

from parity_tests._torch_objects import optimizers_and_schedulers, step_scheduler

from ._eight_bit import is_torchao
from ._precision import EPS, TorchTrace, coarsest, rounded
from ._runner import GradientAt, Runner


def _grouped(params: dict[str, Any], groups: Mapping[str, Mapping[str, Any]]) -> list[Any]:
    """Put each leaf in the group of the first pattern that it matches; the rest come first."""
    rest, matched = dict(params), []
    for pattern, options in groups.items():
        names = [name for name in rest if name == pattern or fnmatch.fnmatchcase(name, pattern)]
        if not names:
            raise ValueError(f"groups: {pattern!r} matches none of the leaves {list(rest)}")
        matched.append({**options, "params": [rest.pop(name) for name in names]})
    return [{"params": list(rest.values())}, *matched] if rest else matched


class TorchRunner(Runner):
    """PyTorch optimizers and their schedulers. `rate` is the highest `lr` of the latest step."""

    # Once the first step is taken: the coarsest dtype of any array in it, and the floats it used.
    precision, numbers = "", frozenset[float]()

    @contextlib.contextmanager
    def _users_code(self) -> Iterator[None]:
        lifted = self.lifting.in_torch() if self.lifting else contextlib.nullcontext()
        with lifted, super()._users_code():
            yield

    def reset(self, start: np.ndarray) -> None:
        self.params = {name: torch.nn.Parameter(x) for name, x in self._tensors(start).items()}
        argument: Any = dict(self.params) if self.sides.named else list(self.params.values())
        if self.sides.groups:
            argument = _grouped(self.params, self.sides.groups)
        with self._users_code():
            made = self.sides.make_torch(argument)
        self.optimizers, self.schedulers = optimizers_and_schedulers(made)

    @property
    def groups(self) -> list[dict[str, Any]]:
        """The parameter groups of all optimizers."""
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    @property
    def options(self) -> set[float]:
        """Every float among the options of those groups."""
        return {x for x in jax.tree.leaves(self.groups) if isinstance(x, float)}

    @property
    def states(self) -> list[Any]:
        """Each parameter's state. For SAM, that is in the optimizer that it wraps."""
        inner = (getattr(optimizer, "base_optimizer", optimizer) for optimizer in self.optimizers)
        return [state for optimizer in inner for state in optimizer.state.values()]

    def _tensors(self, vector: np.ndarray) -> dict[str, torch.Tensor]:
        """Transfer the whole vector and then split it, since each transfer waits for the GPU."""
        dtype = getattr(torch, self.dtype)
        whole = torch.tensor(rounded(vector, self.dtype), dtype=dtype, device=self.device)
        return {name: leaf.clone() for name, leaf in self.layout.split(whole).items()}

    def _set_gradient(self, gradient: np.ndarray) -> None:
        for name, leaf in self._tensors(gradient).items():
            self.params[name].grad = leaf

    def step(self, step: int, gradient: np.ndarray, gradient_at: GradientAt) -> None:
        sides = self.sides
        self._set_gradient(gradient)
        if sides.torch_hook:
            with self._users_code():
                sides.torch_hook(step - 1, self.optimizers[0])
        self.rate = max(float(group.get("lr") or 0) for group in self.groups)
        closure = [lambda: self._set_gradient(gradient_at(self.values()))] if sides.closure else []
        trace = TorchTrace()
        # A compiled step would hide from the trace. torchao compiles for each shape, for minutes.
        is_eager = not self.precision or any(map(is_torchao, self.optimizers))
        with (
            torch.compiler.set_stance("force_eager") if is_eager else contextlib.nullcontext(),
            contextlib.nullcontext() if self.precision else trace,
            self._users_code(),
        ):
            for optimizer in self.optimizers:
                optimizer.step(*closure, **sides.step_args)
        if not self.precision:
            self.precision = coarsest([self.dtype, *trace.dtypes])
            self.numbers = frozenset(trace.numbers | self.options)
        self.step_schedulers(step)

    def step_schedulers(self, done: int) -> None:
        """Step every scheduler, after `done` steps of the optimizers."""
        with super()._users_code():  # They work on Python's floats, so there is nothing to lift.
            for scheduler in self.schedulers:
                step_scheduler(scheduler, done, self.sides.update_args)

    @torch.no_grad()
    def values(self) -> np.ndarray:
        return torch.cat([p.reshape(-1) for p in self.params.values()]).cpu().double().numpy()

    @torch.no_grad()
    def move_to(self, weights: np.ndarray) -> None:
        for name, leaf in self._tensors(weights).items():
            self.params[name].copy_(leaf)

    def state_dtype(self) -> str:
        """Return the coarsest dtype among the state's arrays, scalars aside."""
        arrays = (x for x in jax.tree.leaves(self.states) if torch.is_tensor(x) and x.ndim)
        return coarsest(str(array.dtype).removeprefix("torch.") for array in arrays)

    def torchao_error(self) -> float:
        """Return the relative error of an update of torchao's, or 0 for any other optimizer.

        torchao computes in float32 even for float64 weights, and loses most in 1 − βⁿ.
        """
        betas = [g["betas"] for x in self.optimizers if is_torchao(x) for g in x.param_groups]
        return max((EPS["float32"] * (16 + 1 / (1 - max(pair))) for pair in betas), default=0.0)
