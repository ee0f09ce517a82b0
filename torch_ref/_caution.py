"""Two masks on a direction u, which a step subtracts from the weights.

They are from "Cautious Optimizers" (Liang et al. 2024) and "Cautious Weight Decay" (Chen et al.
2025).
"""

import torch
from torch import Tensor

from torch_ref._fast import Scalar, add_


def caution_(u: Tensor, g: Tensor, axes: tuple[int, ...] | None = None) -> Tensor:
    """Drop the entries of a direction u whose sign is not that of the gradient g, in place.

    ::

        c = [u·g > 0];   u ← u·c / max(mean c, 0.001)

    The mean is over ``axes``, and by default over the whole tensor, as in timm.

    >>> import torch, torch_ref
    >>> torch_ref.caution_(torch.tensor([3.0, 1.0]), torch.tensor([1.0, -1.0])).tolist()
    [6.0, 0.0]
    """
    agrees = (u * g).gt_(0)
    return u.mul_(agrees).div_(agrees.mean(axes, keepdim=True).clamp(min=1e-3))


def cautious_decay_(u: Tensor, theta: Tensor, weight_decay: Scalar) -> Tensor:
    """Add weight decay to a direction u in place, for only the weights θ that u does not make grow.

    ::

        u ← u + λθ·[u·θ ≥ 0]

    >>> import torch, torch_ref
    >>> torch_ref.cautious_decay_(torch.tensor([1.0, -1.0]), torch.ones(2), 0.5).tolist()
    [1.5, -1.0]
    """
    return add_(u, torch.where(u * theta >= 0, theta, 0), weight_decay)
