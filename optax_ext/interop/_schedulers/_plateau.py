"""`ReduceLROnPlateau`, which has a state where the others have a position."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from optax_ext.torch_optim import PlateauState

from .. import _internals
from .._arrays import plain, unrounded
from .._problems import Problems
from .._recognition import NoTwinError, recognize
from ._adapter import UNLESS_FINAL, SchedulerObject, Timing, set_rates
from ._closed_forms import GroupSchedule

_CLASS = "torch.optim.lr_scheduler.ReduceLROnPlateau"
_OPTIONS = ("mode", "factor", "patience", "threshold", "threshold_mode", "cooldown", "eps")
_COUNTS = ("num_bad_epochs", "cooldown_counter", "last_epoch")
_MOST_CUTS = 1000
_SET_BY_ANOTHER = "something other than ReduceLROnPlateau has set the rate, such as a warm-up"


@dataclass
class Plateau(SchedulerObject):
    """In Optax each merged group has its own plateau. All get each metric, so they agree."""

    rates: Mapping[int, float] = field(default_factory=dict)  # What `seek` writes, by group.
    progress: Mapping[str, Any] = field(default_factory=dict)

    def has_position(self) -> bool:
        return False

    def known_groups(self) -> int:
        has_one_min_lr = self.scheduler.default_min_lr is not None
        return len(self.groups if has_one_min_lr else self.scheduler.min_lrs)

    def problems(self) -> Iterable[str]:
        yield from super().problems()
        try:
            recognize(self.scheduler, [_CLASS])
        except NoTwinError as error:
            yield f"{error}; load its state_dict into a plain one"
        if self.check_rates and any("initial_lr" in group for group in self.groups):
            yield f"{_SET_BY_ANOTHER}. {UNLESS_FINAL}"

    def options(self, index: int) -> dict[str, Any]:
        """The twin's arguments for a group."""
        minima = self.scheduler.min_lrs
        least = minima[index] if len(minima) == len(self.groups) else self.scheduler.default_min_lr
        options = {key: plain(getattr(self.scheduler, key)) for key in _OPTIONS}
        return options | {"min_lr": plain(least)}

    def locate(self, count: int | None, step: int | None, problems: Problems) -> Timing:
        rates, noted = plain([g["lr"] for g in self.groups]), plain(self.scheduler.get_last_lr())
        first = plain(self.optimizer.defaults.get("lr"))
        cuts = (self._after_cuts(i, first, x, 1e-6) for i, x in enumerate(rates))
        is_cut = first is None or any(x is not None for x in cuts)  # A class may have no default.
        if self.check_rates and (rates[: len(noted)] != noted or not is_cut):
            problems.append(
                f"{_SET_BY_ANOTHER}, or only half of a checkpoint was loaded. {UNLESS_FINAL}"
            )
        schedules = [GroupSchedule(rate, plateau=self.options(i)) for i, rate in enumerate(rates)]
        progress = {key: plain(getattr(self.scheduler, key)) for key in ("best", *_COUNTS)}
        return Timing(schedules, None, 1, progress=progress)

    def with_plateaus(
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
                # A float32 rate gets its digits back, if some cuts of the group's rate round to it.
                held, old = np.asarray(state.learning_rate), plain(self.groups[index]["lr"])
                rate = self._after_cuts(index, old, held, np.finfo(held.dtype).eps) or float(held)
                if rates.setdefault(index, rate) != rate:
                    problems.append(f"opt_state has several rates for group {index}")
                counts = {key: int(getattr(state, key)) for key in _COUNTS}
                progress.append(counts | {"best": unrounded(state.best, self.scheduler.best)})
        if any(each != progress[0] for each in progress):
            problems.append("the plateaus in opt_state were told different metrics")
        rates |= self._frozen_rates(rates, problems)
        return replace(self, rates=rates, progress=progress[0] if progress else {})

    def _frozen_rates(self, rates: Mapping[int, float], problems: Problems) -> dict[int, float]:
        """A frozen group has no state in Optax, so it gets the cuts that another has had."""
        old = [plain(group["lr"]) for group in self.groups]
        frozen = [index for index, rate in enumerate(old) if index not in rates and rate]
        if not frozen or all(rate == old[index] for index, rate in rates.items()):
            return {}
        for index, rate in rates.items():
            if old[index] and rate > self.options(index)["min_lr"]:
                share = rate / old[index]
                return {i: max(old[i] * share, self.options(i)["min_lr"]) for i in frozen}
        if self.check_rates:
            problems.append(
                f"group {frozen[0]} is frozen and the others are at min_lr, so nothing shows how "
                "often its rate was cut. To leave that rate as it is, pass check_rates=False"
            )
        return {}

    def _other_options(self, index: int, state: PlateauState) -> Iterable[str]:
        held = state.options
        options = {key: np.asarray(x) for key, x in zip(held._fields, held, strict=True)}
        options["mode"] = np.asarray("max" if held.is_max else "min")
        options["threshold_mode"] = np.asarray("rel" if held.is_relative else "abs")
        for key, own in self.options(index).items():
            value = options[key].item()
            is_close = not isinstance(own, str) and math.isclose(value, own, rel_tol=1e-6)
            if value != own and not is_close:
                yield f"opt_state holds {key}={options[key]!s}, but the scheduler has {own}"

    def _after_cuts(self, index: int, rate: float, near: Any, eps: Any) -> float | None:
        """The rate after the fewest cuts that bring it to `near`, within `eps` for each."""
        options = self.options(index)
        for cuts in range(_MOST_CUTS):
            if math.isclose(rate, near, rel_tol=(cuts + 1) * float(eps)):
                return rate
            rate = max(rate * options["factor"], options["min_lr"])
        return None

    def seek(self, position: int) -> None:
        set_rates([self.groups[index] for index in self.rates], list(self.rates.values()))
        vars(self.scheduler).update(self.progress)
        _internals.note_rates(self.scheduler)
