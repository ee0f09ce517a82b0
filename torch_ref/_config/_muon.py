"""What a config means by ``muon``: Muon for the matrices, and AdamW for everything else."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from torch_ref._distributed import gathered, is_dtensor, sharded_like


class MuonWithAdamW(Optimizer):
    """One optimizer whose groups are stepped by ``torch.optim.Muon`` or ``torch.optim.AdamW``.

    Args:
        params: Parameter groups. Muon gets those with ``use_muon``.
        betas: AdamW's. It shares ``lr``, ``weight_decay`` and ``eps`` with Muon.
        **options: Muon's.
    """

    def __init__(
        self,
        params: list[dict[str, Any]],
        betas: tuple[float, float] = (0.9, 0.999),
        **options: Any,
    ) -> None:
        adamw: dict[str, Any] = {"weight_decay": 0.1, "betas": betas}
        adamw |= {key: options[key] for key in ("lr", "weight_decay", "eps") if key in options}
        groups = []
        for group in params:  # Each class checks its options, and fills in its defaults.
            if group.get("use_muon"):
                groups += torch.optim.Muon([group], **options).param_groups
            else:
                groups += torch.optim.AdamW([group], **adamw).param_groups
        # A group that is added later gets AdamW.
        super().__init__(groups, torch.optim.AdamW([{"params": []}], **adamw).defaults)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            if group.get("use_muon") and any(map(is_dtensor, group["params"])):
                for param in group["params"]:
                    self._step_gathered(param, group)
                continue
            # These hold nothing of their own, so that saving, loading and copying need no care.
            stepper = (torch.optim.Muon if group.get("use_muon") else torch.optim.AdamW)([group])
            stepper.state = self.state
            stepper.step()
        return loss

    @torch.no_grad()
    def _step_gathered(self, param: Any, group: dict[str, Any]) -> None:
        """On shards, PyTorch's Muon fails for one row, and adds up partial sums in bfloat16."""
        if param.grad is None:
            return
        state = self.state[param]
        if not state:
            state["momentum_buffer"] = torch.zeros_like(param)
        parts = param, state["momentum_buffer"]
        whole, momentum = (gathered(part.detach()) for part in parts)
        whole.grad = gathered(param.grad)
        stepper = torch.optim.Muon([group | {"params": [whole]}])
        stepper.state[whole]["momentum_buffer"] = momentum
        stepper.step()
        for part, value in zip(parts, (whole, momentum), strict=True):
            part.copy_(sharded_like(value, part) if is_dtensor(part) else value)
