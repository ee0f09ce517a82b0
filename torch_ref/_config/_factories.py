"""An optimizer and its scheduler from a training config, which ``_config_reader`` reads."""

import re
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from torch_ref import _checks as check
from torch_ref._adamw_scale import AdamWScale
from torch_ref._config._eight_bit import eight_bit_adam
from torch_ref._config._muon import MuonWithAdamW
from torch_ref._config._optimizers import (
    CLASSES,
    IMPLEMENTATION,
    arguments,
    lopsided_options,
    options_of,
)
from torch_ref._config._recipe import SCHEDULERS, Reading
from torch_ref._sam import SAM
from torch_ref._schedules import WarmupLR

_COMMON_RULES = {
    "beta1": check.beta,
    "beta2": check.beta,
    "eps": check.non_negative,
    "weight_decay": check.non_negative,
}


def get_optimizer(model: torch.nn.Module, config: Any) -> Optimizer:
    """Build the optimizer that ``config`` names, over the model's trainable parameters.

    There are two groups. The second has no weight decay, and holds each parameter with fewer than
    two axes, with ``bias`` in its name, or with ``norm`` in its lower-cased name. For muon there
    is a third, of the matrices that decay: Muon steps those, and AdamW the other two groups.
    A group with no parameters is left out.

    Args:
        model: The module to train.
        config: A mapping or an object with attributes, in any letter case, where numbers may be
            strings. ``optimizer`` is adamw_scale, lion, sophia, sophia_g, sam_adamw, prodigy,
            adafactor_bv, xadam, or a class of ``torch.optim`` that has a twin in Optax.
            ``learning_rate`` (times 0.3 for lion), ``beta1``, ``beta2``, ``eps`` and
            ``weight_decay`` default to the optimizer's own values. ``optimizer_kwargs`` overrides
            the last four and sets any other option. Spellings such as ``lr`` and ``betas`` are
            read, and the settings may be in a section.

    Warns:
        UserWarning: Names each key that looks like an optimizer or schedule setting and is not
            followed. Other keys are ignored.

    >>> import torch, torch_ref
    >>> config = {"optimizer": "AdamW", "learning_rate": "1e-3", "weight_decay": 0.1}
    >>> optimizer = torch_ref.get_optimizer(torch.nn.Linear(2, 2), config)
    >>> [(group["lr"], group["weight_decay"]) for group in optimizer.param_groups]
    [(0.001, 0.1), (0.001, 0.0)]
    """
    if not hasattr(model, "named_parameters"):
        raise TypeError(
            f"model must be the module itself, since decay goes by name, got {type(model).__name__}"
        )
    reading = Reading(config)
    name = _optimizer_name(reading)
    options = _optimizer_arguments(name, reading)

    decayed: list[torch.Tensor] = []
    others: list[torch.Tensor] = []
    for path, param in model.named_parameters():
        if param.requires_grad:
            exempt = param.ndim < 2 or "bias" in path or "norm" in path.lower()
            (others if exempt else decayed).append(param)
    if not decayed and not others:
        raise ValueError("model must have a parameter that requires gradients, got none")
    check.dense_and_real("params", decayed + others)
    decay = "weight_decay_rate" if name == "xadam" else "weight_decay"
    groups: list[dict[str, Any]] = [{"params": decayed}, {"params": others, decay: 0.0}]

    factory = CLASSES[name]
    if factory is torch.optim.AdamW:
        options |= check.options(AdamWScale._rules, options)
        if any(param.element_size() < 4 for param in decayed + others):
            factory = AdamWScale  # PyTorch's state would be half too.
            options |= {"scale_lr": False, "rounding": "nearest"}
    if name == "muon":
        factory, groups[0]["params"] = MuonWithAdamW, [p for p in decayed if p.ndim > 2]
        groups.append({"params": [p for p in decayed if p.ndim == 2], "use_muon": True})
    groups = [
        group for group in groups if group["params"]
    ]  # Distributed checkpoints fail on those.
    if reading.has_eight_bits:
        built = eight_bit_adam(name, groups, options)
    elif name == "sam_adamw":
        built = SAM(groups, factory, **options)
    else:
        built = factory(groups, **options)
    built.register_load_state_dict_pre_hook(_without_empty_groups)
    reading.warn(of_options=True)
    return built


def get_scheduler(optimizer: Optimizer, config: Any) -> LRScheduler:
    """Build a linear warm-up followed by the decay that ``config`` names. Step it once per step.

    Args:
        optimizer: The optimizer whose rates are the peak of the schedule.
        config: As for :func:`get_optimizer`. ``lr_scheduler`` is cosine, linear (down to a tenth),
            polynomial, or constant (also called none; the default). ``warmup_steps`` defaults to
            0, and a decay needs ``total_steps``. ``lr_scheduler_kwargs`` may hold the cosine's
            ``eta_min`` and the polynomial's ``power``.

    Warns:
        UserWarning: As :func:`get_optimizer` does, but not of the optimizer's own options.

    >>> import torch, torch_ref
    >>> config = {"optimizer": "prodigy", "lr_scheduler": "cosine", "total_steps": 2}
    >>> optimizer = torch_ref.get_optimizer(torch.nn.Linear(2, 2), config)
    >>> scheduler = torch_ref.get_scheduler(optimizer, config)
    >>> optimizer.step()
    >>> scheduler.step()
    >>> scheduler.get_last_lr()
    [0.5, 0.5]
    """
    reading = Reading(config)
    values = reading.values
    name = check.one_of(SCHEDULERS)("lr_scheduler", values["lr_scheduler"])
    warmup = check.integer(0)("warmup_steps", values.get("warmup_steps", 0))
    options = check.options(dict.fromkeys(("eta_min", "power"), check.non_negative), values)
    decay_steps = 0
    if name != "constant":
        if "total_steps" not in values:
            raise ValueError(f"total_steps is required by lr_scheduler {name!r}")
        total = check.integer(0)("total_steps", values["total_steps"])
        if total <= warmup:
            raise ValueError(f"total_steps must be above warmup_steps, {warmup}, got {total}")
        decay_steps = total - warmup
    reading.warn(of_options=False)
    return WarmupLR(optimizer, name, warmup, decay_steps, **options)


def _without_empty_groups(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """Stored checkpoints may have the empty groups that :func:`get_optimizer` leaves out."""
    if len(saved["param_groups"]) == len(optimizer.param_groups):
        return saved
    return saved | {"param_groups": [group for group in saved["param_groups"] if group["params"]]}


def _optimizer_name(reading: Reading) -> str:
    if reading.rival_sections:
        listed = ", ".join(reading.rival_sections)
        raise ValueError(f"config names an optimizer in each of {listed}: pass one section")
    if (name := reading.values.get("optimizer")) == "adamwscale":
        raise ValueError(
            "optimizer must be one that we have, got 'adamwscale', which is nanoT5's. "
            "Our adamw_scale is another algorithm"
        )
    if re.search("4bit|8bit|fp8", str(name)):
        raise ValueError(
            f"optimizer must be one that we have, got {name!r}, whose low-bit state has no twin. "
            "The nearest is adamw_torch_8bit, or another optimizer with state_dtype: 8bit"
        )
    return check.one_of(CLASSES)("optimizer", name)


def _optimizer_arguments(name: str, reading: Reading) -> dict[str, Any]:
    """The constructor's arguments: the common keys that it has, then ``optimizer_kwargs``."""
    own = options_of(name)
    strangers = reading.overrides.keys() - own - IMPLEMENTATION - lopsided_options(name).keys()
    if strangers:
        raise ValueError(
            f"optimizer_kwargs for {name} may hold {', '.join(sorted(own))}, "
            f"got {', '.join(sorted(strangers))}"
        )
    options = reading.options | check.options(_COMMON_RULES, reading.options) | reading.overrides
    options = arguments(name, options)
    if "learning_rate" in reading.values:
        rate = check.non_negative("learning_rate", reading.values["learning_rate"])
        options["lr"] = 0.3 * rate if name == "lion" else rate
    elif name == "xadam":
        raise ValueError("learning_rate is required by xadam, which has no default rate")
    return options
