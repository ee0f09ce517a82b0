"""Which keys are read, and which others seem to be about the optimizer and so are refused."""

import difflib
import re

Path = tuple[str, ...]  # The keys that lead to a value, such as ("model", "lr").


def squash(key: object) -> str:
    """A key without its letter case or separators. A leading underscore stays."""
    return re.sub(r"[\s-]|(?<=.)_", "", str(key).strip().lower())


KWARGS = ("optimizer_kwargs", "lr_scheduler_kwargs")
# The options that can mean nothing but an optimizer's, and so need not be in optimizer_kwargs.
BARE_OPTIONS = (
    *("momentum", "nesterov", "dampening", "amsgrad", "rho", "beta3", "d0", "d_coef"),
    *("rounding", "state_dtype"),
)
# Each setting, with its other spellings.
_SPELLINGS = dict.fromkeys((*KWARGS, *BARE_OPTIONS, "warmup_ratio"), "") | {
    "optimizer": "optimiser optim opt optimizer_name optimizer_type",
    "learning_rate": "lr base_lr peak_lr",
    "beta1": "b1 adam_beta1 adam_b1",
    "beta2": "b2 adam_beta2 adam_b2",
    "betas": "adam_betas opt_betas",
    "eps": "adam_eps adam_epsilon opt_eps",
    "weight_decay": "weight_decay_rate wd adam_weight_decay",
    "max_grad_norm": "max_gradient_norm grad_clip grad_clip_norm grad_norm_clip clip_grad "
    "clip_grad_norm clip_norm gradient_clip gradient_clipping gradient_clip_val",
    "lr_scheduler": "lr_scheduler_type lr_schedule scheduler scheduler_type sched",
    "warmup_steps": "num_warmup_steps lr_warmup_steps",
    "total_steps": "num_training_steps",
    "max_steps": "max_iters train_steps training_steps max_train_steps num_train_steps",
    "eta_min": "min_lr min_learning_rate",
}
ALL_KEYS = {key: name for name, others in _SPELLINGS.items() for key in (name, *others.split())}
_SETTINGS = {squash(key): name for key, name in ALL_KEYS.items()}

# These are searched for in the words of a path, joined by single spaces.
_HOUSEKEEPING = re.compile(
    r"\b(log|logs|logging|logger|monitor|wandb|profiler|save|load|resume|offload|checkpoint|ckpt"
    r"|path|dir|level|bwd|distributed|sharded|fsdp)\b|^zero\b|^default optim$"
)
_CERTAIN = re.compile(r"\b(lrs?|blr|wd|learning ?rates?|weight ?decay)\b")
_OTHER_SUBJECT = re.compile(
    r"\b(ema|bn|batch ?norm|noise|beta schedule|dropout|temperature|teacher|eval|data|attention"
    r"|similarity)\b|^optimize$"
)
_LIKELY = re.compile(
    r"\b(optimi[sz]ers?|optim|opt|sched(ulers?|ule)?|warm ?ups?|cooldown|anneal(ing)?|cosine|decay"
    r"|betas|beta ?[123]|momentum|nesterov|amsgrad|decoupled?|bias correction|correct bias"
    r"|adamw?|adafactor|sgd|rmsprop|lion|muon|sophia|prodigy|lamb|lars|sam|galore|eta min|t max"
    r"|max norm|grad(ient)?s? (norm|clip\w*)|clip\w* (grad\w*|(by )?(global )?norm|value|mode))\b"
)
# These count only at the top level: a model may have an eps of its own.
_SHORT = (
    *("eps", "epsilon", "b1", "b2", "rho", "dampening", "d0", "dcoef", "clip"),
    *("gamma", "milestones", "stepsize", "power", "divfactor", "pctstart", "numcycles"),
    *("l2", "l2reg", "l2regularization", "l2penalty", "l2lambda", "l2coef"),
)
_OFTEN_MISSPELT = (
    *("optimizer", "learningrate", "weightdecay", "momentum", "epsilon", "gradclip", "maxgradnorm"),
    *("scheduler", "warmupsteps", "warmupratio", "totalsteps", "optimizerkwargs"),
)
_OFF_AT_ZERO = re.compile(r"clip|norm$|warmup|cooldown|minlr|etamin|momentum|dampening")
_OFF_IF_FALSE = re.compile(r"nesterov|amsgrad|adafactor|use(8bit)?(muon|galore|sam|adam)")


def setting_of(key: object) -> str | None:
    return _SETTINGS.get(squash(key))


def looks_like_a_setting(path: Path) -> bool:
    """Whether a key seems to be about the optimizer or its schedule."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", " ".join(path))  # camelCase marks words too.
    words, key = " ".join(re.findall(r"[a-z0-9]+", spaced.lower())), squash(path[-1])
    if _HOUSEKEEPING.search(words):
        return False
    if _CERTAIN.search(words):
        return True
    if _OTHER_SUBJECT.search(words):
        return False
    if _LIKELY.search(words):
        return True
    if len(path) > 1:
        return False
    return key in _SHORT or bool(difflib.get_close_matches(key, _OFTEN_MISSPELT, 1, 0.85))


def is_switched_off(key: str, value: object) -> bool:
    """Whether a value asks for nothing, as `warmup_epochs: 0` does."""
    if isinstance(value, bool):
        return not value and bool(_OFF_IF_FALSE.search(squash(key)))
    if isinstance(value, int | float):
        return value <= 0 and bool(_OFF_AT_ZERO.search(squash(key)))
    return value is None or (isinstance(value, str | tuple) and not value)


def is_unfollowed(path: Path, value: object) -> bool:
    """Whether a value that is not read would be missed."""
    return looks_like_a_setting(path) and not is_switched_off(path[-1], value)
