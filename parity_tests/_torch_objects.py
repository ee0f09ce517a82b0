"""How both checkers handle PyTorch's optimizers, schedulers and random generators."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch


def _flat(made: Any) -> Iterator[Any]:
    if isinstance(made, tuple | list):
        for item in made:
            yield from _flat(item)
    elif made is not None:
        yield made


def optimizers_and_schedulers(made: Any) -> tuple[list[Any], list[Any]]:
    """Sort what `make_torch` returned, which may be nested as Lightning nests it."""
    objects = list(_flat(made))
    optimizers = [each for each in objects if hasattr(each, "param_groups")]
    schedulers = [each for each in objects if not hasattr(each, "param_groups")]
    if not optimizers or not all(hasattr(each, "step") for each in objects):
        raise TypeError(
            f"make_torch must return an optimizer, or a tuple of optimizers and schedulers, "
            f"got {made!r}"
        )
    for optimizer in optimizers:
        if hasattr(optimizer, "train") and hasattr(optimizer, "eval"):  # Schedule-free ones.
            optimizer.train()
    return optimizers, schedulers


def watches_a_metric(scheduler: Any) -> bool:
    """Whether it is `ReduceLROnPlateau`, or holds one as timm's does."""
    inner = getattr(scheduler, "lr_scheduler", scheduler)
    return isinstance(inner, torch.optim.lr_scheduler.ReduceLROnPlateau)


def metric_of(update_args: Mapping[str, Any]) -> float | None:
    """Return the loss that the Optax side is given, which a plateau scheduler gets too."""
    value = update_args.get("value")
    return None if value is None else float(value)


def step_scheduler(scheduler: Any, done: int, update_args: Mapping[str, Any]) -> None:
    """Step a scheduler after `done` steps of its optimizer."""
    if hasattr(scheduler, "step_update"):  # timm's count by one of these calls, and skip the other.
        scheduler.step(done, metric_of(update_args))
        scheduler.step_update(done)
    elif not isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
        scheduler.step()
    elif (metric := metric_of(update_args)) is not None:
        scheduler.step(metric)


def seed_torch(seed: int, device: torch.device) -> None:
    """Seed the generators of the CPU and of `device`, and no others."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        state = torch.Generator(device).manual_seed(seed).get_state()
        torch.get_device_module(device).set_rng_state(state, device)


def forked_rng(device: torch.device) -> Any:
    """Return a context that restores the generators of the CPU and of `device`."""
    if device.type == "cpu":
        return torch.random.fork_rng([])
    return torch.random.fork_rng([device], device_type=device.type)
