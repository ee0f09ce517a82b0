"""What the keys of a training config mean, and which of them only sound like settings."""

import re
from collections.abc import Sequence
from difflib import SequenceMatcher
from itertools import pairwise

OURS = (
    *("optimizer", "optimizer_kwargs", "learning_rate", "beta1", "beta2", "eps", "weight_decay"),
    *("lr_scheduler", "lr_scheduler_kwargs", "warmup_steps", "total_steps"),
)


def fold(key: str) -> str:
    """Lower-case a key and drop its separators, except a leading one."""
    key = key.strip().lower()
    return key[:1] + "".join(c for c in key[1:] if c not in "_-" and not c.isspace())


def _folded(text: str) -> frozenset[str]:
    return frozenset(fold(word) for word in text.split())


TRAINING_TABLES = _folded(
    "train trainer training train_args training_args solver hparams hyperparameters"
)
MIXED_TABLES = _folded("opt optim optimisation optimization")
OPTIMIZER_TABLES = _folded("optimiser optimizer optimizer_args optimizer_config optimizer_params")
SCHEDULER_TABLES = _folded("lr_schedule lr_scheduler sched schedule scheduler scheduler_config")
ARGUMENT_TABLES = _folded("args init_args kwargs params")
KWARGS_TABLES = {fold(name): name for name in ("optimizer_kwargs", "lr_scheduler_kwargs")}
TABLES = {*TRAINING_TABLES, *MIXED_TABLES, *OPTIMIZER_TABLES, *SCHEDULER_TABLES, *ARGUMENT_TABLES}
CLASS_KEYS = _folded("class class_path name type _component_ _name_ _target_")

OF_THE_OPTIMIZER = {
    "optimizer": _folded("opt optim optimiser optimizer optimizer_name optimizer_type"),
    "beta1": _folded("adam_b1 adam_beta1 b1 beta1"),
    "beta2": _folded("adam_b2 adam_beta2 b2 beta2"),
    "betas": _folded("adam_betas betas opt_betas"),
    "eps": _folded("adam_eps adam_epsilon eps opt_eps"),
    "weight_decay": _folded("adam_weight_decay wd weight_decay weight_decay_rate"),
}
OF_THE_SCHEDULE = {
    "learning_rate": _folded("base_lr learning_rate lr peak_lr"),
    "lr_scheduler": _folded(
        "lr_schedule lr_scheduler lr_scheduler_type sched scheduler scheduler_type"
    ),
    "warmup_steps": _folded("lr_warmup_steps num_warmup_steps warmup_steps"),
    "warmup_ratio": _folded("warmup_ratio"),
    "total_steps": _folded("num_training_steps total_steps"),
    "stop": _folded(
        "max_iters max_steps max_train_steps num_train_steps train_steps training_steps"
    ),
    "eta_min": _folded("eta_min min_learning_rate min_lr"),
}
# Within an optimizer's own options, these are unambiguous too.
OPTION_SYNONYMS = {
    "b1": "beta1",
    "b2": "beta2",
    "b3": "beta3",
    "bs": "batch_size",
    "e": "eps",
    "epsilon": "eps",
    "mask": "weight_decay_mask",
    "weightdecayrate": "weight_decay",
}
# Options that are read at the top level, since nothing but an optimizer has them.
TOP_LEVEL_OPTIONS = _folded(
    "amsgrad beta3 d0 d_coef dampening max_grad_norm momentum nesterov rho rounding"
)

# These hold single words of a key, and neighbouring words joined by "+".
_CHORES = _folded(
    "bwd checkpoint ckpt dir distributed fsdp level load log logger logging logs monitor offload "
    "path profiler resume save sharded wandb"
)
_RATE_OR_DECAY = _folded(
    "blr lr lrs wd learningrate learningrates learning+rate learning+rates weightdecay weight+decay"
)
_NOT_THE_OPTIMIZER = _folded(
    "attention batchnorm batch+norm beta+schedule bn data dropout ema eval noise similarity "
    "teacher temperature"
)
_HINTS = _folded(
    "opt optim optimiser optimisers optimizer optimizers sched schedule scheduler schedulers "
    "warmup warmups warm+up warm+ups cooldown anneal annealing cosine decay eta+min t+max "
    "betas beta1 beta2 beta3 beta+1 beta+2 beta+3 momentum nesterov amsgrad decouple decoupled "
    "bias+correction correct+bias max+norm grad+norm gradient+norm "
    "adafactor adam adamw galore lamb lars lion muon prodigy rmsprop sam sgd sophia"
)
_CLIPPING = re.compile(r"grad(ient)?\+clip\w*|clip\w*\+(grad\w*|norm|value)")
_TERSE = _folded(
    "b1 b2 clip d0 d_coef dampening div_factor eps epsilon gamma milestones num_cycles pct_start "
    "power rho step_size"
)
_OFTEN_MISSPELT = _folded(
    "epsilon grad_clip learning_rate momentum optimizer scheduler total_steps warmup_ratio "
    "warmup_steps weight_decay"
)


def _split(keys: Sequence[str]) -> list[str]:
    spaced = re.sub("([a-z])([A-Z])", r"\1 \2", " ".join(keys))
    return [word for word in re.split("[^a-z0-9]", spaced.lower()) if word]


def is_a_chore(keys: Sequence[str]) -> bool:
    """Whether these keys are about logs, files or sharding."""
    words = _split(keys)
    return words[:1] == ["zero"] or not _CHORES.isdisjoint(words)


def sounds_like_a_setting(keys: Sequence[str], *, beside_settings: bool) -> bool:
    """Judge a key, and the tables above it. Terse or misspelt keys count only beside settings."""
    words = _split(keys)
    terms = {*words, *map("+".join, pairwise(words))}
    if is_a_chore(keys) or keys[-1] == "default_optim":  # TrainingArguments has it, and `optim`.
        return False
    if terms & _RATE_OR_DECAY:
        return True
    if terms & _NOT_THE_OPTIMIZER:
        return False
    if terms & _HINTS or any(map(_CLIPPING.fullmatch, terms)):
        return True
    key = fold(keys[-1])
    if not beside_settings or key == "optimize":
        return False
    matchers = (SequenceMatcher(None, right, key) for right in _OFTEN_MISSPELT)
    return key in _TERSE or any(m.quick_ratio() >= 0.85 <= m.ratio() for m in matchers)


def asks_for_nothing(key: str, value: object) -> bool:
    """Whether a value is empty, or turns off something that we do not do anyway."""
    key = fold(key)
    if value is False:
        switches = ["adafactor", "amsgrad", "clip", "nesterov"]
        switches += ["useadam", "usegalore", "usemuon", "usesam"]
        return any(word in key for word in switches)
    if isinstance(value, int | float) and value <= 0:
        amounts = ("clip", "cooldown", "dampening", "etamin", "minlr", "momentum", "warmup")
        return key.endswith("norm") or any(word in key for word in amounts)
    return value is None or (isinstance(value, str | tuple) and len(value) == 0)
