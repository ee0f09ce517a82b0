"""What a live Trainer and a checkpoint folder both come down to."""

from typing import Any, NamedTuple

from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

SHARDED = (
    "the run is under {}, which divides the optimizer's state among processes. Gather it into a "
    "plain model and optimizer with that library's tools, and pass those to to_optax"
)


def counts_steps(scheduler: Any) -> bool:
    """Whether it follows each step, so that its position holds however many float16 skipped."""
    return not isinstance(scheduler, ReduceLROnPlateau) and hasattr(scheduler, "last_epoch")


class TrainerRun(NamedTuple):
    model: nn.Module
    optimizer: Any
    scheduler: Any
    args: Any  # `TrainingArguments`, or a namespace with its fields.
    total_steps: int
    batch_size: int  # In one process.
    processes: int
    base: Any = None  # The `Base` under a PEFT adapter that was read from a folder.

    def remarks(self) -> list[str]:
        """For the printed run: what the new training loop has to do alike."""
        each = f" in each of {self.processes} processes" if self.processes > 1 else ""
        remarks = [f"The Trainer's batch size was {self.batch_size}{each}."]
        if self.args.fp16:
            remarks.append("It computed in float16, under a loss scale that is not moved.")
        elif self.args.bf16:
            remarks.append("It computed in bfloat16.")
        return remarks
