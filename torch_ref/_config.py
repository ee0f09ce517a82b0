"""An optimizer and its scheduler from a training config."""

import inspect
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from torch_ref import _checks as check
from torch_ref._adafactor_bv import AdafactorBigVision
from torch_ref._adamw_scale import AdamWScale
from torch_ref._lion import Lion
from torch_ref._prodigy import Prodigy
from torch_ref._sam import SAM
from torch_ref._schedules import WarmupLR
from torch_ref._sophia import Sophia, SophiaG
from torch_ref._xadam import XAdam

_OPTIMIZERS: dict[str, Callable[..., Optimizer]] = {
    "adamw": torch.optim.AdamW,
    "adamw_scale": AdamWScale,
    "lion": Lion,
    "sophia": Sophia,
    "sophia_g": SophiaG,
    "sam_adamw": torch.optim.AdamW,
    "prodigy": Prodigy,
    "adafactor_bv": AdafactorBigVision,
    "xadam": XAdam,
}
_SCHEDULERS = ("cosine", "linear", "polynomial", "constant", "none")  # "none" is read as None.
_NUMBERS = {
    "learning_rate": check.non_negative,
    "beta1": check.beta,
    "beta2": check.beta,
    "eps": check.non_negative,
    "weight_decay": check.non_negative,
}
# Each row is one option, as the config, Optax and the PyTorch classes spell it.
_SPELLINGS = (
    ("learning_rate", "lr"),
    ("beta1", "b1"),
    ("beta2", "b2"),
    ("beta3", "b3"),
    ("eps", "e"),
    ("weight_decay", "weight_decay_rate"),
    ("batch_size", "bs"),
)
_WORDS = {"true": True, "false": False, "none": None, "null": None}


def get_optimizer(model: torch.nn.Module, config: Any) -> Optimizer:
    """Build the optimizer that ``config`` names, over the model's trainable parameters.

    There are two groups. The second has no weight decay, and holds each parameter with fewer than
    two axes, with ``bias`` in its name, or with ``norm`` in its lower-cased name.

    Args:
        model: The module to train.
        config: A mapping or an object with attributes, in any letter case, where numbers may be
            strings. ``optimizer`` is one of adamw, adamw_scale, lion, sophia, sophia_g, sam_adamw,
            prodigy, adafactor_bv and xadam. ``learning_rate`` (times 0.3 for lion), ``beta1``,
            ``beta2``, ``eps`` and ``weight_decay`` default to the optimizer's own values.
            ``optimizer_kwargs`` overrides the last four and sets any other option.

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
    values = _read(config, ["optimizer", "optimizer_kwargs", *_NUMBERS])
    name = check.one_of(_OPTIMIZERS)("optimizer", values.get("optimizer"))
    factory = _OPTIMIZERS[name]
    options = _optimizer_options(name, values)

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

    if factory is torch.optim.AdamW:
        options |= check.options(AdamWScale._rules, options)
        if any(param.element_size() < 4 for param in decayed + others):
            factory, options["scale_lr"] = AdamWScale, False  # PyTorch's state would be half too.
    return SAM(groups, factory, **options) if name == "sam_adamw" else factory(groups, **options)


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
    values = _read(config, ["lr_scheduler", "lr_scheduler_kwargs", "warmup_steps", "total_steps"])
    name = check.one_of(_SCHEDULERS)("lr_scheduler", values.get("lr_scheduler", "constant"))
    warmup = check.integer(0)("warmup_steps", values.get("warmup_steps", 0))
    decay_steps = 0
    if name != "constant":
        if "total_steps" not in values:
            raise ValueError(f"total_steps is required by lr_scheduler {name!r}")
        total = check.integer(0)("total_steps", values["total_steps"])
        if total <= warmup:
            raise ValueError(f"total_steps must be above warmup_steps, {warmup}, got {total}")
        decay_steps = total - warmup
    options = {}
    for key, value in _table("lr_scheduler_kwargs", values).items():
        check.one_of(("eta_min", "power"))("each key of lr_scheduler_kwargs", key)
        if value is not None:
            options[key] = check.non_negative(key, value)
    return WarmupLR(optimizer, name, warmup, decay_steps, **options)


def _optimizer_options(name: str, values: dict[str, Any]) -> dict[str, Any]:
    """The constructor's arguments: the common keys that it has, then ``optimizer_kwargs``."""
    signature = inspect.signature(_OPTIMIZERS[name]).parameters
    known = [key for key in signature if key not in ("params", "betas")]
    known += ["b1", "b2"] if "betas" in signature else []
    known += ["rho", "adaptive"] if name == "sam_adamw" else []

    def spelling(key: str) -> str:
        names = next((row for row in _SPELLINGS if key in row), ())
        return next((other for other in names if other in known), key)

    common = check.options(_NUMBERS, values)
    if name == "lion" and "learning_rate" in common:
        common["learning_rate"] *= 0.3
    options = {spelling(key): value for key, value in common.items() if spelling(key) in known}

    extra = _table("optimizer_kwargs", values)
    pairs = list(extra.items())
    if "betas" in extra and "b1" in known:
        pairs.remove(("betas", extra["betas"]))
        pairs += zip(("b1", "b2"), check.betas("betas", extra["betas"]), strict=True)
    overrides = _unique("optimizer_kwargs", [(spelling(key), value) for key, value in pairs])
    for key in overrides:  # The rate has one spelling, which the scheduler reads too.
        check.one_of([other for other in known if other != "lr"])(
            f"each key of optimizer_kwargs for {name}", key
        )
    options |= overrides

    if "betas" in signature:
        b1, b2 = signature["betas"].default
        options["betas"] = (options.pop("b1", b1), options.pop("b2", b2))
    if name == "xadam" and "lr" not in options:
        raise ValueError("learning_rate is required by xadam, which has no default rate")
    return options


def _read(config: Any, keys: Collection[str]) -> dict[str, Any]:
    """The parsed values of those of ``keys`` that the config sets to something but None."""
    if hasattr(config, "items") and callable(config.items):
        pairs = [(key, value) for key, value in config.items() if str(key).lower() in keys]
    elif config is None or isinstance(config, str | bytes | list | tuple | int | float):
        raise TypeError(f"config must be a mapping or an object with attributes, got {config!r}")
    else:
        pairs = [(key, getattr(config, key)) for key in dir(config) if key.lower() in keys]
        pairs += [(key, getattr(config, key, None)) for key in keys]  # `dir` misses `__getattr__`.
    parsed = [(key.lower(), _parse(value)) for key, value in pairs]
    return _unique("config", [(key, value) for key, value in parsed if value is not None])


def _table(name: str, values: dict[str, Any]) -> dict[str, Any]:
    """A nested table of options, parsed. None is kept: it turns some options off."""
    table = values.get(name, {})
    if not hasattr(table, "items") and not hasattr(table, "__dict__"):
        raise TypeError(f"{name} must be a mapping, got {table!r}")
    items = table.items() if hasattr(table, "items") else vars(table).items()
    return _unique(name, [(str(key).lower(), _parse(value)) for key, value in items])


def _unique(name: str, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in pairs:
        if key in table and repr(table[key]) != repr(value):
            raise ValueError(f"{name} must set {key} once, got {table[key]!r} and {value!r}")
        table[key] = value
    return table


def _parse(value: Any) -> Any:
    """Read a string as a number, a flag, None or a lower-case name."""
    if isinstance(value, list | tuple):
        return [_parse(entry) for entry in value]
    if not isinstance(value, str):
        return value
    with suppress(ValueError):
        return float(value)
    word = value.strip().lower()
    return _WORDS.get(word, word)
