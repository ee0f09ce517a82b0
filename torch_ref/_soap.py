"""SOAP, from Vyas et al. 2024, "SOAP: Improving and Stabilizing Shampoo using Adam". It replaces
the class of nikhilvyas/SOAP."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from torch_ref import _checks as check
from torch_ref._distributed import gathered, is_dtensor, refuse_flat_shards, sharded_like
from torch_ref._fast import (
    Leaf,
    Leaves,
    Scalar,
    average_,
    average_square_,
    descend_,
    on_host,
    scale_,
    wide,
    wide_dtype,
)
from torch_ref._optimizer import Closure, Group, Reference, with_gradients
from torch_ref._state_request import answers_state_request


def soap_step(leaf: Leaf, group: Group) -> None:
    """The whole call for one parameter θ, in place. Each axis has an L and a Q, or None for both.

    Axes count from the end, so that parameters of one ``shape`` can be stepped as a stack.
    """
    theta, g, m, v, *matrices, shape, calls = leaf
    (beta1, beta2), lr, decay = group["betas"], group["lr"], group["weight_decay"]
    order, merged = _merging(shape, group)
    Ls, Qs = matrices[: len(merged)], matrices[len(merged) :]
    axes = [k for k in range(-len(merged), 0) if Qs[k] is not None]
    stack, n = g.shape[: g.ndim - len(shape)], calls - 1

    def merge(x: Tensor) -> Tensor:
        return x.movedim(order, sorted(order)).reshape(stack + merged)

    def unmerge(x: Tensor) -> Tensor:
        return x.reshape(stack + tuple(shape[k] for k in order)).movedim(sorted(order), order)

    def rotate(x: Tensor, back: bool = False) -> Tensor:  # R(x), or R⁻¹(x)
        for k in axes:
            x = _multiplied(x, k, Qs[k].mT if back else Qs[k])
        return x

    g = merge(wide(g))
    if n > 0:
        rotated = unmerge(rotate(g))
        average_(m, rotated, beta1)  # m ← β₁m + (1−β₁)R(g)
        average_square_(v, rotated, beta2)  # v ← β₂v + (1−β₂)R(g)²
        u = unmerge(rotate(merge(m / v.sqrt().add_(group["eps"])), back=True))
        if group["normalize_grads"]:
            rms = u.square().reshape(*stack, shape.numel()).mean(-1).sqrt()
            u /= rms.reshape(stack + (1,) * len(shape)) + 1e-30
        size = (1 - beta2**n) ** 0.5 / (1 - beta1**n) if group["correct_bias"] else 1.0
        descend_(theta, scale_(u, size * (1 - lr * decay)), lr, decay)  # θ ← (θ − γ·size·u)(1−γλ)

    for k in axes:
        rows = g.movedim(k, len(stack)).reshape(*stack, merged[k], -1)
        average_(Ls[k], rows @ rows.mT, _shampoo_beta(group))  # L ← βL + (1−β)·G(g)
    ranks = {k: calls * shape.numel() // merged[k] for k in axes}  # No L has a higher one yet.
    if n == 0:
        for k in axes:
            # `eigh` would raise for a NaN. It reaches Q all the same, and so the weights.
            vectors = torch.linalg.eigh(Ls[k].nan_to_num()).eigenvectors.flip(-1) + 0 * Ls[k]
            Qs[k].copy_(_orthonormal(vectors, ranks[k]) if ranks[k] < merged[k] else vectors)
    elif axes and n % group["precondition_frequency"] == 0:
        momentum, moment = rotate(merge(m), back=True), merge(v)
        for k in axes:
            LQ = Ls[k] @ Qs[k]
            by_size = (Qs[k] * LQ).sum(-2).argsort(descending=True, stable=True)
            index = by_size.reshape(stack + (1,) * (len(merged) + k) + (-1,) + (1,) * (-k - 1))
            moment = moment.take_along_dim(index, k)
            Qs[k].copy_(_orthonormal(LQ.take_along_dim(by_size.unsqueeze(-2), -1), ranks[k]))
        m.copy_(unmerge(rotate(momentum)))
        v.copy_(unmerge(moment))


def _multiplied(x: Tensor, k: int, matrix: Tensor) -> Tensor:
    """x with its axis k multiplied by matrixᵀ. Both may be stacks."""
    stack = matrix.shape[:-2]
    if k == -1:
        return (x.reshape(*stack, -1, x.shape[-1]) @ matrix).view(x.shape)
    x = x.movedim(k, len(stack))
    return (matrix.mT @ x.reshape(*matrix.shape[:-1], -1)).view(x.shape).movedim(len(stack), k)


def _orthonormal(columns: Tensor, rank: int) -> Tensor:
    """Q of a QR. Columns past the rank are rounding error, and the others decide Q without them."""
    return torch.linalg.qr(columns[..., :rank], mode="complete").Q


def _shampoo_beta(group: Group) -> float:
    return group["shampoo_beta"] if group["shampoo_beta"] >= 0 else group["betas"][1]


def _merging(shape: Sequence[int], group: Group) -> tuple[list[int], tuple[int, ...]]:
    """The order in which a tensor's axes are merged, and the shape that results."""
    order = list(range(-len(shape), 0))
    if not group["merge_dims"]:
        return order, tuple(shape)
    if group["data_format"] == "channels_last" and len(shape) == 4:
        order = [-4, -1, -3, -2]
    merged = [1]
    for size in (shape[k] for k in order):
        if 1 in (merged[-1], size) or merged[-1] * size <= group["max_precond_dim"]:
            merged[-1] *= size
        else:
            merged.append(size)
    return order, tuple(merged)


def _sizes(shape: Sequence[int], group: Group) -> list[int | None]:
    """For each merged axis, the size of its L and Q if it has them."""
    is_rotated = math.prod(shape) > 0 and (len(shape) != 1 or group["precondition_1d"])
    merged = _merging(shape, group)[1]
    return [n if is_rotated and n <= group["max_precond_dim"] else None for n in merged]


class SOAP(Reference):
    """Adam in the eigenvectors of Shampoo's preconditioners.

    Each axis k of a tensor has a matrix Lₖ and a basis Qₖ. Gₖ(g) is the Gram matrix of g along that
    axis, and R multiplies every axis by its Qₖᵀ. The first call only sets Lₖ = (1−β)Gₖ(g) and Qₖ to
    its eigenvectors. The later ones are steps n = 1, 2 and so on::

        m ← β₁m + (1−β₁)R(g);   v ← β₂v + (1−β₂)R(g)²
        θ ← (θ − γ·√(1−β₂ⁿ)/(1−β₁ⁿ)·R⁻¹(m / (√v + eps)))·(1 − γλ)
        Lₖ ← βLₖ + (1−β)Gₖ(g)
        every f steps:   sort Qₖ's columns, and v, by falling diag(QₖᵀLₖQₖ)
                         Qₖ ← Q of qr(LₖQₖ);   turn m into the new basis

    Early on, Lₖ is singular on the long side of a matrix. The source lets rounding choose the basis
    of its null space, and here the other columns decide it, so that runs can be repeated.

    Args:
        params: Parameters, or groups of them.
        lr: γ.
        betas: (β₁, β₂).
        shampoo_beta: β. A negative one means β₂.
        eps: Added to √v.
        weight_decay: λ.
        precondition_frequency: The steps between two refreshes of the bases, f.
        max_precond_dim: The longest axis that is rotated. One of size d costs 2d² numbers of state.
        merge_dims: First merge neighbouring axes, up to that size.
        precondition_1d: Rotate vectors too. Otherwise they take Adam's steps.
        normalize_grads: Scale each tensor's direction to a root mean square of 1.
        data_format: ``"channels_last"`` puts the last of four axes second, before they are merged.
        correct_bias: Apply the factor √(1−β₂ⁿ)/(1−β₁ⁿ).
        foreach: Step the tensors of each shape together. None does so on a GPU.
        rounding: How a bfloat16 or float16 weight takes its step: ``"stochastic"``, so that small
            steps add up, or ``"nearest"``.

    >>> import torch, torch_ref
    >>> p = torch.zeros(20, 30, requires_grad=True)
    >>> optimizer = torch_ref.SOAP([p])
    >>> p.grad = torch.ones(20, 30)
    >>> optimizer.step()
    >>> [tuple(q.shape) for q in optimizer.state_dict()["state"][0]["Q"]]
    [(20, 20), (30, 30)]
    """

    _slots = ("exp_avg", "exp_avg_sq")
    _rules: ClassVar = Reference._rules | {
        "betas": check.betas,
        "shampoo_beta": check.number("a finite number < 1", lambda x: -math.inf < x < 1),
        "eps": check.non_negative,
        "weight_decay": check.non_negative,
        "precondition_frequency": check.integer(1),
        "max_precond_dim": check.integer(1),
        "merge_dims": check.flag,
        "precondition_1d": check.flag,
        "normalize_grads": check.flag,
        "data_format": check.one_of(("channels_first", "channels_last")),
        "correct_bias": check.flag,
    }

    def __init__(
        self,
        params: ParamsT,
        lr: Scalar = 3e-3,
        betas: tuple[float, float] = (0.95, 0.95),
        shampoo_beta: float = -1,
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        precondition_frequency: int = 10,
        max_precond_dim: int = 10000,
        merge_dims: bool = False,
        precondition_1d: bool = False,
        normalize_grads: bool = False,
        data_format: str = "channels_first",
        correct_bias: bool = True,
        *,
        foreach: bool | None = None,
        rounding: str = "stochastic",
    ) -> None:
        super().__init__(params, locals())

    def state_dict(self) -> dict[str, Any]:
        """The checkpoint, with the source's lists ``GG`` and ``Q``.

        Under ``torch.no_grad`` each matrix has a key, such as ``Q_0``, as it has in ``state``.
        """
        saved = super().state_dict()
        # `get_state_dict`, which turns autograd off, cannot flatten a list.
        for group in saved["param_groups"] if torch.is_grad_enabled() else ():
            for index in saved["state"].keys() & group["params"]:
                state = saved["state"][index] = dict(saved["state"][index])
                count = len(_sizes(state["exp_avg"].shape, group)) if state else 0
                for key in ("GG", "Q") if state else ():
                    state[key] = [state.pop(f"{key}_{k}", []) for k in range(count)]
                    state["precondition_frequency"] = group["precondition_frequency"]
                    state["shampoo_beta"] = _shampoo_beta(group)
        return saved

    def _prepare(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        states = {}
        for index, saved in state_dict["state"].items():
            state = states[index] = {k: x for k, x in saved.items() if k not in self._rules}
            for key in "GG", "Q":
                state |= {f"{key}_{k}": x for k, x in enumerate(state.pop(key, ())) if len(x)}
        return super()._prepare(state_dict | {"state": states})

    @answers_state_request
    @torch.no_grad()
    def step(self, closure: Closure | None = None) -> Any:
        """Take one step, and return the closure's loss if there is a closure."""
        refuse_flat_shards("a tensor's preconditioners", self.param_groups)
        loss = self._begin(closure)
        on_host(self._step_groups)  # The step's number decides its path, and it is all products.
        return loss

    def _step_groups(self) -> None:
        groups: list[tuple[Group, list[Leaf]]] = [
            (group, [(p, g, *self._state_of(p, group)) for p, g in with_gradients([group])])
            for group in self.param_groups
        ]
        for group, leaves in groups:
            for leaf in Leaves([x for x in leaves if not is_dtensor(x[0])], group, whole=True):
                soap_step(leaf, group)
            for sharded in (x for x in leaves if is_dtensor(x[0])):
                whole = (*map(gathered, sharded[:4]), *sharded[4:])  # Every rank takes the step.
                for leaf in Leaves([whole], group, whole=True):
                    soap_step(leaf, group)
                for k in 0, 2, 3:  # θ, m and v.
                    sharded[k].copy_(sharded_like(whole[k], sharded[k]))
            for theta, *_ in leaves:
                self.state[theta]["step"] += 1

    def _state_of(self, param: Tensor, group: Group) -> Leaf:
        """m, v, every L, every Q, the shape and the number of the coming call, from 1."""
        state, sizes = self.state[param], _sizes(param.shape, group)
        wanted = {f"{key}_{k}": n for key in ("GG", "Q") for k, n in enumerate(sizes) if n}
        if not state:
            like: Any = dict(dtype=wide_dtype(param.dtype), device=param.device)
            state |= {key: torch.zeros(n, n, **like) for key, n in wanted.items()} | {"step": -1}
        found = {key: len(x) for key, x in state.items() if key.startswith(("GG_", "Q_"))}
        if found != wanted:
            raise ValueError(
                f"a parameter of shape {tuple(param.shape)} needs matrices of sizes {wanted}, but "
                f"its state has {found}: it was made with other options"
            )
        m, v = (self._slot(key, param, group) for key in self._slots)
        matrices = (state.get(f"{key}_{k}") for key in ("GG", "Q") for k in range(len(sizes)))
        return m, v, *matrices, param.shape, state["step"] + 2
