"""`ReduceLROnPlateau`, which has a state where the others have a position."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from optax_ext.torch_optim._plateau import PlateauState

from .. import _internals
from .._arrays import plain
from .._optimizers._adapter import nearest
from .._problems import Problems
from .._recognition import recognize
from ._adapter import SchedulerObject, Timing, set_rates
from ._closed_forms import Curves

_CLASS = "torch.optim.lr_scheduler.ReduceLROnPlateau"
_OPTIONS = ("mode", "factor", "patience", "threshold", "threshold_mode", "cooldown", "eps")
_COUNTS = ("num_bad_epochs", "cooldown_counter", "last_epoch")
_MOST_CUTS = 100


@dataclass
class Plateau(SchedulerObject):
    """Each transformation has a twin of its own. All are told each metric, so they agree."""

    rates: Mapping[int, float] = field(default_factory=dict)  # What `seek` writes, by group.
    progress: Mapping[str, Any] = field(default_factory=dict)

    def has_position(self) -> bool:
        return False

    def known_groups(self) -> int:
        has_one_floor = self.scheduler.default_min_lr is not None
        return len(self.groups if has_one_floor else self.scheduler.min_lrs)

    def faults(self) -> Iterable[str]:
        yield from super().faults()
        changes = Problems()
        recognize(self.scheduler, [_CLASS], "load its state_dict into a plain one", changes)
        yield from changes

    def options(self, index: int) -> dict[str, Any]:
        """The twin's arguments for a group."""
        floors = self.scheduler.min_lrs
        floor = floors[index] if len(floors) == len(self.groups) else self.scheduler.default_min_lr
        options = {key: plain(getattr(self.scheduler, key)) for key in _OPTIONS}
        return options | {"min_lr": plain(floor)}

    def locate(self, count: int, is_counted: bool, step: int | None, problems: Problems) -> Timing:
        rates, noted = plain([g["lr"] for g in self.groups]), plain(self.scheduler.get_last_lr())
        if rates[: len(noted)] != noted or any("initial_lr" in group for group in self.groups):
            problems.doubts.append(
                "Something other than ReduceLROnPlateau has set the rate, such as a warm-up, or "
                "only half of a checkpoint was loaded. From here on, only a plateau changes it."
            )
        curves = [Curves(rate, plateau=self.options(i)) for i, rate in enumerate(rates)]
        progress = {key: plain(getattr(self.scheduler, key)) for key in ("best", *_COUNTS)}
        return Timing(curves, None, 1, progress=progress)

    def following(
        self, states: Mapping[int, Sequence[PlateauState | None]], problems: Problems
    ) -> Self:
        rates, progress = dict[int, float](), list[dict[str, Any]]()
        for index, own in states.items():
            if any(state is None for state in own):
                problems.append(
                    f"opt_state has no state of torch_optim.reduce_lr_on_plateau for group {index}"
                )
            for state in filter(None, own):
                problems.extend(self._other_options(index, state))
                rate = self._rate(index, state)
                if rates.setdefault(index, rate) != rate:
                    problems.append(f"opt_state has several rates for group {index}")
                counts = {key: int(getattr(state, key)) for key in _COUNTS}
                progress.append(counts | {"best": nearest(state.best, self.scheduler.best)})
        if any(each != progress[0] for each in progress):
            problems.append("the plateaus in opt_state were told different metrics")
        idle = [i for i, group in enumerate(self.groups) if i not in states and group["lr"]]
        if idle and any(rate != self.groups[index]["lr"] for index, rate in rates.items()):
            problems.doubts.append(
                f"Group {idle[0]} is frozen, so opt_state has no rate for it, and it misses the "
                "cuts that the others have had. Set its rate before you train it."
            )
        return replace(self, rates=rates, progress=progress[0] if progress else {})

    def _other_options(self, index: int, state: PlateauState) -> Iterable[str]:
        held = state.options
        options = {key: np.asarray(x) for key, x in zip(held._fields, held, strict=True)}
        options["mode"] = np.asarray("max" if held.is_max else "min")
        options["threshold_mode"] = np.asarray("rel" if held.is_relative else "abs")
        for key, own in self.options(index).items():
            value = options[key].item()
            if value != own and (
                isinstance(own, str) or not math.isclose(value, own, rel_tol=1e-6)
            ):
                yield f"opt_state holds {key}={options[key]!s}, but the scheduler has {own}"

    def _rate(self, index: int, state: PlateauState) -> float:
        """A float32 rate gets its digits back, if cuts lead to it from the rate of the group."""
        held, options = np.asarray(state.learning_rate), self.options(index)
        rate, rounding = plain(self.groups[index]["lr"]), float(np.finfo(held.dtype).eps)
        for cuts in range(_MOST_CUTS):
            if math.isclose(rate, held, rel_tol=(cuts + 1) * rounding):
                return rate
            rate = max(rate * options["factor"], options["min_lr"])
        return float(held)

    def seek(self, position: int) -> None:
        set_rates([self.groups[index] for index in self.rates], list(self.rates.values()))
        vars(self.scheduler).update(self.progress)
        _internals.note_rates(self.scheduler)
