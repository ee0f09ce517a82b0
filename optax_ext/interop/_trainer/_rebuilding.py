"""The optimizer and the scheduler that a checkpoint's arguments describe, with its state in them.

A Trainer that is given other objects still saves the same arguments. Its state is told apart by
its options, by the number and shapes of its parameters, and by its rates.
"""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from enum import Enum
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR
from transformers import SchedulerType, Trainer, get_scheduler
from transformers.training_args import OptimizerNames

from _optax_ext_common import some
from _optax_ext_common.config import is_from_version_4
from optax_ext.huggingface import TWINS, nearest

from .._arrays import plain
from .._problems import Problems, refuse
from ._files import Stub

# Older releases of PyTorch do not save these.
_NEWER = {"decoupled_weight_decay", "fused", "foreach", "capturable", "differentiable", "maximize"}
_REMEDY = (
    "If the run had an optimizer or a scheduler of its own, or was resumed with other arguments, "
    "make both again, load optimizer.pt and scheduler.pt into them, and pass a Trainer that has "
    "them and the weights"
)
_FROZEN = (
    "Pass a model in which the same parameters are frozen as in the run; a PeftModel must be "
    f"loaded with is_trainable=True. {_REMEDY}"
)


def _choice(value: Any, choices: type[Enum]) -> str:
    """An enum's value. Some releases of Python pickle a member by its value, and some by name."""
    spelt = value.arguments[-1] if isinstance(value, Stub) and value.arguments else value
    member = choices.__members__.get(spelt, spelt)
    return str(getattr(member, "value", member))


def check_optimizer(args: Any) -> None:
    """This comes before its state is read, which may hold a class of the optimizer's package."""
    if (name := _choice(args.optim, OptimizerNames)) not in TWINS:
        refuse(
            f"optim={name!r} has no Optax equivalent; {', '.join(TWINS)} do{nearest(name)}. To "
            "move the weights alone, load the model and call to_optax(model)"
        )
    elif name == "adamw_torch_8bit":
        try:
            import torchao.optim  # noqa: F401  It tells `torch.load` that its state is plain data.
        except ImportError:
            refuse(f"reading the state of optim={name!r} needs torchao: pip install torchao")


def rebuild_optimizer(
    model: nn.Module, stored: Collection[int], args: Any, saved: Any, cause: str | None
) -> Optimizer:
    """It has no state yet. Only the parameters in `stored` can have been trained.

    If the state does not fit them, the error blames `cause`, or else which of them are frozen.
    """
    name = _choice(args.optim, OptimizerNames)
    options = {"optim_args": None} | vars(args) | {"optim": OptimizerNames(name)}
    if is_from_version_4(options):  # Version 4 ignored `optim_args` for all that have a twin.
        options["optim_args"] = None
    cls, options = Trainer.get_optimizer_cls_and_kwargs(SimpleNamespace(**options))

    decayed = set(Trainer.get_decay_parameter_names(None, model))
    params = {key: x for key, x in model.named_parameters() if id(x) in stored}
    halves = [{k: x for k, x in params.items() if (k in decayed) == d} for d in (True, False)]
    groups = [
        {"params": [x for x in half.values() if x.requires_grad], "weight_decay": decay}
        for half, decay in zip(halves, (args.weight_decay, 0.0), strict=True)
    ]
    optimizer = cls(groups, **options)
    if differences := list(_other_options(optimizer.param_groups, saved["param_groups"])):
        refuse(
            f"optimizer.pt is not from the {name} that training_args.bin describes: "
            f"{some(differences)}. {_REMEDY}"
        )
    for index, (half, group) in enumerate(zip(halves, saved["param_groups"], strict=True)):
        states = [saved["state"].get(number, {}) for number in group["params"]]
        refuse(*(f"{x}. {cause or _FROZEN}" for x in _mismatches(index, half, states)))
    return optimizer


def _other_options(own: Sequence[Mapping], saved: Sequence[Mapping]) -> Iterable[str]:
    if len(saved) != len(own):
        yield f"the number of groups is {len(saved)}, not {len(own)}"
        return
    for index, (group, theirs) in enumerate(zip(own, saved, strict=True)):
        if "initial_lr" in theirs:
            group = {**group, "initial_lr": group["lr"]}
        for key in sorted((group.keys() | theirs.keys()) - {"params", "lr"}):
            if key not in group:
                yield f"group {index} has {key}"
            elif key not in theirs:
                if key not in _NEWER:
                    yield f"group {index} lacks {key}"
            elif plain(theirs[key]) != plain(group[key]):
                yield f"group {index} has {key}={theirs[key]!r}, not {group[key]!r}"


def _mismatches(
    index: int, params: Mapping[str, Tensor], states: Sequence[Mapping]
) -> Iterable[str]:
    """`params` are all that the Trainer would put in this group if none were frozen."""
    trained = [name for name, x in params.items() if x.requires_grad]
    if len(trained) != len(states):
        yield (
            f"group {index} of optimizer.pt has {len(states)} parameters, but the model has "
            f"{len(trained)} that require gradients and belong there"
        )
    elif others := [k for k, x in zip(trained, states, strict=True) if not _fits(x, params[k])]:
        yield f"optimizer.pt has state of another shape for {some(others)}"


def _fits(state: Mapping[str, Any], param: Tensor) -> bool:
    shape = tuple(param.shape)
    factors = {"exp_avg_sq_row": shape[:-1], "exp_avg_sq_col": shape[:-2] + shape[-1:]}
    tensors = {key: x for key, x in state.items() if isinstance(x, Tensor) and x.ndim}
    return all(x.shape == factors.get(key, shape) for key, x in tensors.items())


def rebuild_scheduler(
    optimizer: Optimizer,
    args: Any,
    state: Mapping[str, Any],
    saved_optimizer: Any,
    saved: Mapping[str, Any],
    problems: Problems,
) -> Any:
    """A new scheduler sets its optimizer's rates, so this also gives the optimizer its state."""
    name, total = _choice(args.lr_scheduler_type, SchedulerType), state["max_steps"]
    share = args.warmup_steps or getattr(args, "warmup_ratio", None) or 0
    warmup = int(args.warmup_steps) if args.warmup_steps >= 1 else math.ceil(total * share)
    options = getattr(args, "lr_scheduler_kwargs", None)
    try:
        scheduler = get_scheduler(name, optimizer, warmup, total, options)
    except (TypeError, ValueError) as error:
        problems.append(f"training_args.bin describes no scheduler: {error}. {_REMEDY}")
        return None
    own = scheduler.state_dict()
    keys = [key for key in sorted(own.keys() ^ saved.keys()) if key[0] != "_" and key != "verbose"]
    if keys or own.get("lr_lambdas") != saved.get("lr_lambdas"):
        differences = [f"they differ in {some(keys or ['lr_lambdas'])}"]
    else:
        scheduler.load_state_dict({key: saved[key] for key in own if key in saved})
        _load(optimizer, saved_optimizer)
        is_lambda = isinstance(scheduler, LambdaLR)
        differences = list(_other_rates(scheduler, state)) if is_lambda else []
    if differences:
        problems.append(
            f"the run did not follow the {name} schedule that training_args.bin describes: "
            f"{differences[0]}. {_REMEDY}"
        )
    return scheduler


def _load(optimizer: Optimizer, saved: Any) -> None:
    """`load_state_dict` would round Adafactor's float32 state to a narrower parameter's dtype."""
    for group, theirs in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        group["lr"] = theirs["lr"]
        for param, number in zip(group["params"], theirs["params"], strict=True):
            if number in saved["state"]:
                optimizer.state[param] = saved["state"][number]


def _other_rates(scheduler: Any, state: Mapping[str, Any]) -> Iterable[str]:
    """Two schedules may cross, as a line and a cosine do half way, so the log is read as well."""
    position, base = scheduler.last_epoch, plain(scheduler.base_lrs[0])
    held = np.asarray(scheduler.optimizer.param_groups[0]["lr"])  # torchao's is float32.
    close = 1e-9 + 2 * float(np.finfo(np.result_type(held, np.float32)).eps)

    def gives(rate: float, step: int) -> bool:
        value = base * scheduler.lr_lambdas[0](step)
        return math.isclose(value, rate, rel_tol=close, abs_tol=1e-12 * base)

    for group in scheduler.optimizer.param_groups:
        if not gives(plain(group["lr"]), position):
            yield f"its rate at step {position} is {group['lr']:.6g}"
    skipped = max(state["global_step"] - position, 0)
    for entry in [x for x in state["log_history"] if x.keys() >= {"learning_rate", "step"}][-1:]:
        rate, step = entry["learning_rate"], entry["step"]
        if not any(gives(rate, at) for at in range(max(step - 1 - skipped, 0), step + 1)):
            yield f"it logged a rate of {rate:.6g} at step {step}"
