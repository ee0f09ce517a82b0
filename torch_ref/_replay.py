"""Snapshots of what a forward pass changes, so that SAM can run the same pass again."""

from collections.abc import Callable, Iterable

import torch


def remember(model: torch.nn.Module | None, devices: Iterable[torch.device]) -> Callable[[], None]:
    """Return a function that puts back the model's buffers and the devices' random generators."""
    buffers = [
        (module, name, buffer, buffer.clone())
        for module in (() if model is None else model.modules())
        for name, buffer in module.named_buffers(recurse=False)
        if not torch.nn.parameter.is_lazy(buffer)
    ]
    generators = {
        device: torch.get_rng_state()
        if device.type == "cpu"
        else torch.get_device_module(device).get_rng_state(device)
        for device in devices
    }

    def put_back() -> None:
        for module, name, buffer, value in buffers:
            setattr(module, name, buffer.copy_(value))
        for device, state in generators.items():
            if device.type == "cpu":
                torch.set_rng_state(state)
            else:
                torch.get_device_module(device).set_rng_state(state, device)

    return put_back
