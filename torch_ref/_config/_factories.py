"""The optimizer and the scheduler that a recipe describes."""

from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from _optax_ext_common.config import options_of, read_recipe
from torch_ref import _checks as check
from torch_ref._adamw_scale import AdamWScale
from torch_ref._config._clipping import add_clipping
from torch_ref._config._muon import MuonWithAdamW
from torch_ref._config._optimizers import CLASSES, arguments, eight_bit_adam
from torch_ref._sam import SAM
from torch_ref._schedules import WarmupLR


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
            the last four and sets any other option. With ``max_grad_norm``, each step first clips
            the gradients in place. Spellings such as ``lr`` and ``betas`` are read.

    Raises:
        ValueError: For a key that looks like an optimizer or schedule setting and is not followed,
            and for the arguments of Hugging Face's Trainer. Other keys are ignored.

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
    recipe = read_recipe(config)
    name, options = recipe["optimizer"], arguments(recipe)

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
    # Distributed checkpoints fail on an empty group.
    groups = [group for group in groups if group["params"]]
    if options_of(recipe).get("state_dtype") == "8bit":
        built = eight_bit_adam(name, groups, options)
    elif name == "sam_adamw":
        built = SAM(groups, factory, **options)
    else:
        built = factory(groups, **options)
    built.register_load_state_dict_pre_hook(_without_empty_groups)
    if "max_grad_norm" in recipe:  # Under SAM, the second gradient is the one that is applied.
        add_clipping(getattr(built, "base_optimizer", built), recipe["max_grad_norm"])
    return built


def get_scheduler(optimizer: Optimizer, config: Any) -> LRScheduler:
    """Build a linear warm-up followed by the decay that ``config`` names. Step it once per step.

    Args:
        optimizer: The optimizer whose rates are the peak of the schedule.
        config: As for :func:`get_optimizer`. ``lr_scheduler`` is cosine, linear (down to a tenth),
            polynomial, or constant (also called none; the default). ``warmup_steps`` defaults to
            0, and a decay needs ``total_steps``. ``lr_scheduler_kwargs`` may hold the cosine's
            ``eta_min`` and the polynomial's ``power``.

    >>> import torch, torch_ref
    >>> config = {"optimizer": "prodigy", "lr_scheduler": "cosine", "total_steps": 2}
    >>> optimizer = torch_ref.get_optimizer(torch.nn.Linear(2, 2), config)
    >>> scheduler = torch_ref.get_scheduler(optimizer, config)
    >>> optimizer.step()
    >>> scheduler.step()
    >>> scheduler.get_last_lr()
    [0.5, 0.5]
    """
    recipe = read_recipe(config, needs_optimizer=False)
    name, warmup = recipe.get("lr_scheduler", "constant"), recipe.get("warmup_steps", 0)
    decay_steps = 0 if name == "constant" else recipe["total_steps"] - warmup
    options = {key: float(x) for key, x in recipe.get("lr_scheduler_kwargs", {}).items()}
    return WarmupLR(optimizer, name, warmup, decay_steps, **options)


def _without_empty_groups(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """Stored checkpoints may have the empty groups that :func:`get_optimizer` leaves out."""
    if len(saved["param_groups"]) == len(optimizer.param_groups):
        return saved
    return saved | {"param_groups": [group for group in saved["param_groups"] if group["params"]]}
