"""The words of training configs: which keys are read, and which only look like settings."""

import difflib
import re


def squash(key: object) -> str:
    """A key without its letter case or separators. A leading underscore stays."""
    return re.sub(r"(?<=.)[\s_-]", "", str(key).strip().lower())


def _spelled(**rows: str) -> dict[str, str]:
    return {squash(word): name for name, words in rows.items() for word in words.split()}


OWN_KEYS = (
    *("optimizer", "learning_rate", "beta1", "beta2", "eps", "weight_decay", "optimizer_kwargs"),
    *("lr_scheduler", "warmup_steps", "total_steps", "lr_scheduler_kwargs"),
)
# Tables, by what they hold. A "group" may hold other things too, and an "optimizer" may not.
TABLES = _spelled(
    top="train training trainer train_args training_args solver hparams hyperparameters",
    group="optim opt optimization optimisation",
    optimizer="optimizer optimiser optimizer_config optimizer_args optimizer_params",
    scheduler="lr_scheduler scheduler lr_schedule schedule sched scheduler_config",
    arguments="params args init_args kwargs",
    optimizer_kwargs="optimizer_kwargs",
    lr_scheduler_kwargs="lr_scheduler_kwargs",
)
NAME_KEYS = _spelled(name="name type class class_path _name_ _target_ _component_")
OPTIMIZER_KEYS = _spelled(
    optimizer="optimizer optimiser optim opt optimizer_name optimizer_type",
    beta1="beta1 b1 adam_beta1 adam_b1",
    beta2="beta2 b2 adam_beta2 adam_b2",
    betas="betas adam_betas opt_betas",
    eps="eps adam_eps adam_epsilon opt_eps",
    weight_decay="weight_decay weight_decay_rate wd adam_weight_decay",
)
SCHEDULE_KEYS = _spelled(
    learning_rate="learning_rate lr base_lr peak_lr",
    lr_scheduler="lr_scheduler lr_scheduler_type lr_schedule scheduler scheduler_type sched",
    warmup_steps="warmup_steps num_warmup_steps lr_warmup_steps",
    warmup_ratio="warmup_ratio",
    total_steps="total_steps num_training_steps",
    run_steps="max_steps max_iters train_steps training_steps max_train_steps num_train_steps",
    eta_min="eta_min min_lr min_learning_rate",
)
# Other names for an option, which are safe only among an optimizer's own options.
OPTION_KEYS = _spelled(
    beta1="b1", beta2="b2", beta3="b3", eps="e epsilon", batch_size="bs",
    weight_decay="weight_decay_rate", weight_decay_mask="mask",
)  # fmt: skip
# The options that can mean nothing else, and so are read outside the optimizer's table too.
BARE_OPTIONS = (
    *("momentum", "nesterov", "dampening", "amsgrad", "rho", "beta3", "d0", "d_coef"),
    *("max_grad_norm", "rounding"),
)

# These are searched for in a key's words, joined by single spaces.
_HOUSEKEEPING = re.compile(
    r"\b(log|logs|logging|logger|monitor|wandb|profiler|save|load|resume|offload|checkpoint|ckpt"
    r"|path|dir|level|bwd|distributed|sharded|fsdp)\b|^zero\b"
)
_CERTAIN = re.compile(r"\b(lrs?|blr|wd|learning ?rates?|weight ?decay)\b")
_OTHER_SUBJECT = re.compile(
    r"\b(ema|bn|batch ?norm|noise|beta schedule|dropout|temperature|teacher|eval|data|attention"
    r"|similarity)\b"
)
_LIKELY = re.compile(
    r"\b(optimi[sz]ers?|optim|opt|sched(ulers?|ule)?|warm ?ups?|cooldown|anneal(ing)?|cosine|decay"
    r"|betas|beta ?[123]|momentum|nesterov|amsgrad|decoupled?|bias correction|correct bias"
    r"|adamw?|adafactor|sgd|rmsprop|lion|muon|sophia|prodigy|lamb|lars|sam|galore"
    r"|eta min|t max|max norm|grad(ient)? (norm|clip\w*)|clip\w* (grad\w*|norm|value))\b"
)
_SHORT = (
    *("eps", "epsilon", "b1", "b2", "rho", "dampening", "d0", "dcoef", "clip"),
    *("gamma", "milestones", "stepsize", "power", "divfactor", "pctstart", "numcycles"),
)
_LONG = (
    *("optimizer", "learningrate", "weightdecay", "momentum", "epsilon", "gradclip"),
    *("scheduler", "warmupsteps", "warmupratio", "totalsteps"),
)
_OFF_AT_ZERO = re.compile(r"clip|norm$|warmup|cooldown|minlr|etamin|momentum|dampening")
_OFF_IF_FALSE = re.compile(r"clip|nesterov|amsgrad|adafactor|use(muon|galore|sam|adam)")


def _words(key: str) -> str:
    return " ".join(re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", key).lower()))


def is_housekeeping(path: tuple[str, ...]) -> bool:
    """Whether a key is about logging, saving or sharding, whatever else it mentions."""
    return bool(_HOUSEKEEPING.search(_words(" ".join(path))))


def looks_like_a_setting(path: tuple[str, ...], *, nearby: bool) -> bool:
    """Whether a key seems to be about the optimizer or its schedule.

    A short word such as `eps`, or a misspelling, counts only `nearby` the settings that are read.
    """
    if is_housekeeping(path) or path[-1] == "default_optim":  # A constant of TrainingArguments.
        return False
    words, key = _words(" ".join(path)), squash(path[-1])
    if _CERTAIN.search(words):
        return True
    if _OTHER_SUBJECT.search(words):
        return False
    if _LIKELY.search(words):
        return True
    if not nearby or key == "optimize":
        return False
    return key in _SHORT or bool(difflib.get_close_matches(key, _LONG, 1, 0.85))


def could_be_read(path: tuple[str, ...]) -> bool:
    """Whether the value under these keys is one that the factories might use."""
    key = squash(path[-1])
    if is_housekeeping(path[:-1]):
        return False
    if key in OPTIMIZER_KEYS or key in SCHEDULE_KEYS or key in map(squash, BARE_OPTIONS):
        return True
    return any(TABLES.get(squash(table)) not in (None, "top", "arguments") for table in path[:-1])


def is_switched_off(key: str, value: object) -> bool:
    """Whether a setting asks for nothing, as `grad_clip: 0` does."""
    if isinstance(value, bool):
        return not value and bool(_OFF_IF_FALSE.search(squash(key)))
    if isinstance(value, int | float):
        return value <= 0 and bool(_OFF_AT_ZERO.search(squash(key)))
    return value is None or (isinstance(value, str | tuple) and not value)
