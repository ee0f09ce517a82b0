"""Two masks on a direction u, which a step subtracts from the weights.

They are from "Cautious Optimizers" (Liang et al. 2024) and "Cautious Weight Decay" (Chen et al.
2025).
"""

import torch
from torch import Tensor

from torch_ref._fast import Scalar, add_


def caution_(u: Tensor, g: Tensor, axes: tuple[int, ...] | None = None) -> Tensor:
    """u ← u·c / max(mean c, 0.001), where c = [u·g > 0]. The mean is over ``axes``, or all."""
    agrees = (u * g).gt_(0)
    return u.mul_(agrees).div_(agrees.mean(axes, keepdim=True).clamp(min=1e-3))


def cautious_decay_(u: Tensor, theta: Tensor, weight_decay: Scalar) -> Tensor:
    """u ← u + λθ·[u·θ ≥ 0]: a weight decays only if u does not push it away from zero."""
    return add_(u, torch.where(u * theta >= 0, theta, 0), weight_decay)
