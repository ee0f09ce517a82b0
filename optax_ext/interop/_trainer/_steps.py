"""Whether the files of a folder are from one step. The weights alone record none."""

import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from .._arrays import plain
from .._problems import Problems
from ._files import read_state_dict

_FIRST_SCALE = 2.0**16  # The Trainer leaves it to `torch.amp.GradScaler`.


def check_steps(
    folder: Path,
    args: Any,
    state: Mapping[str, Any],
    optimizer: Mapping[str, Any],
    scheduler: Mapping[str, Any],
    problems: Problems,
) -> None:
    """`state`, `optimizer` and `scheduler` are the contents of their files."""
    step = state["global_step"]
    earliest = step - _most_skipped(folder, args, step, problems)
    found = []
    match = re.fullmatch(r"checkpoint-(\d+)", folder.resolve().name)
    if match and int(match[1]) != step:
        found.append(f"the folder is named for step {match[1]}")
    steps = {
        "optimizer.pt": [plain(x["step"]) for x in optimizer["state"].values() if "step" in x],
        "scheduler.pt": [scheduler["last_epoch"]] if "last_epoch" in scheduler else [],
    }
    if "best" in scheduler:  # It follows a metric, so it counts evaluations.
        del steps["scheduler.pt"]
        found += _other_evaluations(state, optimizer, scheduler)
    for name, counts in steps.items():
        if counts and not earliest <= max(counts) <= step:
            found.append(f"{name} is at step {max(counts):.0f}")
    if 0 < getattr(args, "max_steps", 0) != state["max_steps"]:
        found.append(f"training_args.bin has max_steps={args.max_steps}")
    if found:
        problems.append(
            f"{folder} has files from different checkpoints: trainer_state.json is at step {step} "
            f"of {state['max_steps']}, but {' and '.join(found)}. Restore one checkpoint's files, "
            "under its own name. If the run itself began its optimizer anew, pass the live Trainer"
        )


def _most_skipped(folder: Path, args: Any, step: int, problems: Problems) -> float:
    """A loss scale halves at each step that it skips, and doubles after many that it does not."""
    path = folder / "scaler.pt"
    if not path.exists():
        return step if args.fp16 else 0  # Early releases of transformers 4 did not save it.
    scaler = read_state_dict(path, problems, scale=float, growth_interval=int)
    if scaler is None or not scaler["scale"] > 0:
        return step
    return math.log2(_FIRST_SCALE / scaler["scale"]) + step // scaler["growth_interval"]


def _other_evaluations(
    state: Mapping[str, Any], optimizer: Mapping[str, Any], scheduler: Mapping[str, Any]
) -> Iterable[str]:
    logs = [x for x in state["log_history"] if any(key.startswith("eval_") for key in x)]
    logged = len({x["step"] for x in logs if x.get("step")})
    if (seen := scheduler.get("last_epoch", logged)) != logged:
        yield f"scheduler.pt has seen {seen} evaluations, not {logged}"
    rates = plain([group["lr"] for group in optimizer["param_groups"]])
    if plain(scheduler.get("_last_lr", rates)) != rates:
        yield "optimizer.pt has other rates than scheduler.pt"
