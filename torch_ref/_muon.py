"""Muon, from Jordan et al. 2024, "Muon: An optimizer for hidden layers in neural networks". It
replaces the classes of ``muon-optimizer``."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from _optax_ext_common.layouts import ADAMW, Layouts, checked_layout, spelled_out
from torch_ref import _checks as check
from torch_ref._caution import cautious_decay_
from torch_ref._distributed import gathered, is_dtensor, refuse_flat_shards, sharded_like
from torch_ref._fast import (
    Leaf,
    Leaves,
    Scalar,
    average_,
    average_square_,
    debias,
    descend_,
    wide,
    without_autograd,
)
from torch_ref._matrix_layouts import muon_layouts
from torch_ref._optimizer import Closure, Group, Reference
from torch_ref._state_request import answers_state_request


def muon_step(leaf: Leaf, group: Group) -> None:
    """The whole step of one parameter θ, in place. It has a v only under NorMuon.

    Axes count from the end, so that parameters of one shape can be stepped as a stack.
    """
    theta, g, M, v, layout, _shape, _n = leaf
    g, mu, layout = wide(g), group["momentum"], layout.rjust(g.ndim, "b")
    average_(M, g, mu)  # M ← μM + (1−μ)g
    X = gathered(average_(M.clone(), g, mu) if group["nesterov"] else M)  # X = (1−μ)g + μM

    order = [k for letter in "boi" for k in range(g.ndim) if layout[k] == letter]
    X, (m, n) = X.permute(order), _outputs_and_inputs(g.shape, layout)
    U = _orthogonalized(X.reshape(-1, m, n), group).reshape(X.shape)
    U = U.permute([order.index(k) for k in range(g.ndim)])
    if v is not None:
        matrix = [k for k in range(g.ndim) if layout[k] != "b"]
        means = U.square().mean(_shorter_side(g.shape, layout), keepdim=True)
        Y = U / average_(v, means, group["normuon_beta"]).clamp(min=1e-10).sqrt()
        U = Y * (_norm(U, matrix) / _norm(Y, matrix).clamp(min=1e-10))

    s = _ADJUSTMENTS[group["adjust_lr_fn"]](m, n)
    U, decay = s * U, group["weight_decay"] * (s if group["adjust_decay"] else 1.0)
    U = sharded_like(U, M) if is_dtensor(M) else U
    if group["cautious_decay"]:
        U, decay = cautious_decay_(U, wide(theta), decay), 0.0
    descend_(theta, U, group["lr"], decay)  # θ ← θ − γ·(sU + λθ)


def _orthogonalized(X: Tensor, group: Group) -> Tensor:
    """A stack of m × n matrices, with their singular values brought near 1."""
    (_, m, n), dtype = X.shape, X.dtype
    if group["equal_rows"]:
        X = X * (_norm(X) / math.sqrt(m) / _norm(X, [2]).clamp(min=1e-6))
    size = group["safety_factor"] * _norm(X)
    X = X / (size.clamp(min=group["ns_eps"]) if group["clamp_norm"] else size + group["ns_eps"])

    X = X.mT if m > n else X  # A is then the smaller Gram matrix.
    X = X.bfloat16() if group["ns_dtype"] == "bfloat16" else X
    rows = group["ns_coefficients"]
    rows = _COEFFICIENTS[rows] if isinstance(rows, str) else rows
    for k in range(group["ns_steps"]):
        a, b, c = rows[min(k, len(rows) - 1)]
        A = X @ X.mT
        X = X.baddbmm(A.baddbmm(A, A, beta=b, alpha=c), X, beta=a)  # X ← aX + (bA + cA²)X
    X = (X.mT if m > n else X).to(dtype)
    return X * (math.sqrt(min(m, n)) / _norm(X).clamp(min=1e-6)) if group["exact_norm"] else X


def adamw_step(leaf: Leaf, group: Group) -> None:
    """The whole step n of a parameter that Muon does not take, in place."""
    theta, g, m, v, *_, n = leaf
    beta1, beta2 = group["betas"]
    lr = group["lr"] * (group["adam_lr_scale"] if group["use_muon"] else 1.0)
    average_(m, g, beta1)  # m ← β₁m + (1−β₁)g
    average_square_(v, g, beta2)  # v ← β₂v + (1−β₂)g²
    u = m / debias(beta1, n) / ((v / debias(beta2, n)).sqrt() + group["eps"])
    descend_(theta, u, lr, group["weight_decay"])  # θ ← θ − γ·(u + λθ)


def _norm(X: Tensor, axes: Sequence[int] = (1, 2)) -> Tensor:
    return torch.linalg.vector_norm(X, dim=list(axes), keepdim=True)


def _outputs_and_inputs(shape: Sequence[int], layout: str) -> list[int]:
    return [math.prod([shape[k] for k in range(len(shape)) if layout[k] == x]) for x in "oi"]


def _shorter_side(shape: Sequence[int], layout: str) -> list[int]:
    """The axes of the inputs, or of the outputs if there are fewer of those."""
    m, n = _outputs_and_inputs(shape, layout)
    return [k for k in range(len(shape)) if layout[k] == ("i" if m >= n else "o")]


_ADJUSTMENTS = {
    "original": lambda m, n: max(1, m / n) ** 0.5,
    "match_rms_adamw": lambda m, n: 0.2 * max(m, n) ** 0.5,
    "spectral_unclamped": lambda m, n: (m / n) ** 0.5,
    None: lambda m, n: 1.0,
}
_COEFFICIENTS = {
    "original": ((3.4445, -4.7750, 2.0315),),
    "quintic": (
        (4.0848, -6.8946, 2.9270),
        (3.9505, -6.3029, 2.6377),
        (3.7418, -5.5913, 2.3037),
        (2.8769, -3.1427, 1.2046),
        (2.8366, -3.0525, 1.2012),
    ),
    "polar_express": (
        (8.156554524902461, -22.48329292557795, 15.878769915207462),
        (4.042929935166739, -2.808917465908714, 0.5000178451051316),
        (3.8916678022926607, -2.772484153217685, 0.5060648178503393),
        (3.285753657755655, -2.3681294933425376, 0.46449024233003106),
        (2.3465413258596377, -1.7097828382687081, 0.42323551169305323),
    ),
}


def _coefficients(name: str, value: Any) -> str | tuple[tuple[float, ...], ...]:
    if isinstance(value, str):
        return str(check.one_of(_COEFFICIENTS)(name, value))
    has_rows = isinstance(value, tuple | list) and any(isinstance(x, tuple | list) for x in value)
    rows = value if has_rows else [value]
    if any(not isinstance(row, tuple | list) or len(row) != 3 for row in rows):
        raise ValueError(f"{name} must be a name, three numbers or a list of such, got {value!r}")
    finite = check.number("finite numbers", math.isfinite)
    return tuple(tuple(float(finite(name, x)) for x in row) for row in rows)


def _steps(name: str, value: Any) -> int:
    few = check.number("below 100", lambda x: x < 100)
    return int(few(name, check.integer(0)(name, value)))


def layout_of(param: Tensor, group: Group) -> str:
    """A letter for each axis of a parameter, or "adamw"."""
    if not group["use_muon"] or param.ndim < 2:
        return ADAMW
    if group["layout"] is None and param.ndim not in (2, 4):
        raise ValueError(
            f"Muon cannot tell the inputs from the outputs in a parameter of shape "
            f"{tuple(param.shape)}. Give its group a layout: 'oi...' for convolutions, or 'b...oi' "
            "for stacks of matrices"
        )
    return spelled_out(group["layout"] or "oi...", param.ndim, "a parameter")


class Muon(Reference):
    """Muon for a model's hidden matrices, and AdamW for its embeddings, its head and its vectors.

    For a matrix with m outputs along its rows and n inputs::

        M ← μM + (1−μ)g;   X = (1−μ)g + μM;   X ← X / (safety_factor·‖X‖ + ns_eps)
        ns_steps times:   A = XXᵀ;   X ← aX + (bA + cA²)X
        θ ← θ − γ·(sX + λθ)

    The options that are not listed here are those of :func:`optax_ext.muon`. Each can be set per
    group.

    Args:
        params: The model, which is divided into groups as :func:`muon_layouts` shows. Or groups
            that each have ``use_muon``, as for muon-optimizer's ``MuonWithAuxAdam``, and perhaps a
            ``layout``. In a group without Muon, ``lr`` is AdamW's own, and is γ·``adam_lr_scale``
            by default. A vector in a group with Muon gets AdamW at that product.
        lr: γ.
        weight_decay: λ.
        momentum: μ.
        betas: AdamW's (β₁, β₂).
        layouts: With a model, as for :func:`muon_layouts`. Otherwise one layout, such as
            ``"oi..."``, which gives Muon every group that has no ``use_muon``.
        foreach: Step the tensors of each shape together. None does so on a GPU.

    >>> import torch, torch_ref
    >>> model = torch.nn.ModuleDict({"body": torch.nn.Linear(4, 8), "head": torch.nn.Linear(8, 2)})
    >>> [(x["use_muon"], x["lr"], len(x["params"])) for x in torch_ref.Muon(model).param_groups]
    [(True, 0.02, 1), (False, 0.0003, 3)]
    """

    _slots = ("momentum_buffer", "exp_avg", "exp_avg_sq")
    _rules: ClassVar = Reference._rules | {
        **dict.fromkeys(("nesterov", "clamp_norm", "equal_rows", "exact_norm"), check.flag),
        **dict.fromkeys(("cautious_decay", "adjust_decay", "use_muon"), check.flag),
        **dict.fromkeys(("weight_decay", "adam_lr_scale", "eps"), check.non_negative),
        "momentum": check.beta,
        "adjust_lr_fn": check.optional(check.one_of([x for x in _ADJUSTMENTS if x])),
        "ns_coefficients": _coefficients,
        "ns_steps": _steps,
        "ns_dtype": check.one_of(("bfloat16", "float32")),
        "ns_eps": check.positive,
        "safety_factor": check.number("a finite number >= 1", lambda x: 1 <= x < math.inf),
        "normuon_beta": check.optional(check.beta),
        "betas": check.betas,
        "layout": check.optional(checked_layout),
    }

    def __init__(
        self,
        params: nn.Module | ParamsT,
        lr: Scalar = 0.02,
        weight_decay: float = 0.0,
        momentum: float = 0.95,
        *,
        nesterov: bool = True,
        adjust_lr_fn: str | None = "original",
        ns_coefficients: str | Sequence[float] | Sequence[Sequence[float]] = "original",
        ns_steps: int = 5,
        ns_dtype: str = "bfloat16",
        ns_eps: float = 1e-7,
        safety_factor: float = 1.0,
        clamp_norm: bool = False,
        equal_rows: bool = False,
        exact_norm: bool = False,
        normuon_beta: float | None = None,
        cautious_decay: bool = False,
        adjust_decay: bool = False,
        adam_lr_scale: float | None = None,
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-10,
        layouts: Layouts = None,
        foreach: bool | None = None,
        rounding: str = "stochastic",
    ) -> None:
        if adam_lr_scale is None:
            adam_lr_scale = 1.0 if str(adjust_lr_fn).lower() == "match_rms_adamw" else 0.015
        layout = None
        if isinstance(params, nn.Module):
            params = _groups(params, muon_layouts(params, layouts))
        elif layouts is not None:
            layout = checked_layout("without a model, layouts", layouts)
        super().__init__(params, locals())

    def add_param_group(self, param_group: Group) -> None:
        """Add a group. It must have ``use_muon`` or a ``layout``, unless it holds only vectors."""
        if not isinstance(param_group, dict):
            return super().add_param_group(param_group)
        layout = param_group.get("layout", self.defaults["layout"])
        is_told = "use_muon" in param_group or layout is not None
        if not param_group.setdefault("use_muon", layout not in (None, ADAMW)):
            param_group.setdefault("lr", self.defaults["lr"] * self.defaults["adam_lr_scale"])
        super().add_param_group(param_group)
        try:
            for param in filter(lambda x: x.requires_grad, param_group["params"]):
                if not is_told and param.ndim > 1:
                    raise ValueError(
                        "Muon cannot tell hidden matrices from embeddings and the head among bare "
                        "parameters. Pass the model itself, or groups that each have use_muon, or "
                        "layouts='oi...' if every matrix is a hidden one. In parity_tests.compare, "
                        "pass groups={name: {'layout': x} for name, x in layouts.items()} with "
                        "layouts = torch_ref.muon_layouts(model), and give Optax those layouts too"
                    )
                layout_of(param, param_group)
        except ValueError:
            self.param_groups.pop()
            raise

    @answers_state_request
    @torch.no_grad()
    def step(self, closure: Closure | None = None) -> Any:
        """Take one step, and return the closure's loss if there is a closure."""
        refuse_flat_shards("the iteration", self.param_groups)
        loss = self._begin(closure)
        for group in self.param_groups:
            leaves = self._counted_leaves(group)
            matrices = [x for x in leaves if x[4] != ADAMW and x[0].numel()]
            with without_autograd([group]):
                for leaf in Leaves(matrices, group, whole=True):
                    muon_step(leaf, group)
                for leaf in Leaves([x for x in leaves if x[4] == ADAMW], group):
                    adamw_step(leaf, group)
        return loss

    def _state_of(self, param: Tensor, group: Group) -> Leaf:
        layout, n = layout_of(param, group), self._counter(param, group, torch.float64)
        if layout == ADAMW:
            m, v = (self._slot(key, param, group) for key in ("exp_avg", "exp_avg_sq"))
            return m, v, layout, None, n
        M, state = self._slot("momentum_buffer", param, group), self.state[param]
        if group["normuon_beta"] is None or not param.numel():
            return M, None, layout, param.shape, n
        if "second_momentum_buffer" not in state:  # Every rank holds all of it.
            axes = _shorter_side(param.shape, layout)
            shape = [1 if k in axes else size for k, size in enumerate(param.shape)]
            state["second_momentum_buffer"] = torch.zeros(shape, dtype=M.dtype, device=M.device)
        return M, state["second_momentum_buffer"], layout, param.shape, n


def _groups(model: nn.Module, layouts: dict[str, str]) -> list[Group]:
    """A group for each layout, with AdamW's last."""
    params = dict(model.named_parameters())
    return [
        {"params": [params[name] for name in layouts if layouts[name] == layout], "layout": layout}
        for layout in sorted(set(layouts.values()), key=lambda x: (x == ADAMW, x))
    ]
