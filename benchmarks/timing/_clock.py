"""Timing several contenders in turn, so that a slow spell of the machine hits them all."""

import gc
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import median

PATIENCE = 10.0  # Seconds after which three rounds are enough.
ADD_TRAFFIC = 12  # Bytes per parameter of θ ← θ + g, which measures the bandwidth.


@dataclass
class Figures:
    """What is known about one contender. None is for what its framework does not tell."""

    state_bytes: int = 0
    temporary_bytes: int | None = None
    compile_seconds: float | None = None
    samples: list[float] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        return median(self.samples)


@dataclass
class Contender:
    """A step that has been warmed up, and a way to wait until the device has finished it."""

    step: Callable[[], object]
    figures: Figures
    wait: Callable[[], object] = lambda: None

    def time(self, burst: int = 1) -> float:
        """The seconds per step of `burst` steps, with one wait at their end."""

        def run() -> None:
            for _ in range(burst):
                self.step()
            self.wait()

        return timed(run) / burst


def timed(function: Callable[[], object]) -> float:
    """The seconds that one call takes, once the threads of earlier work have stopped spinning."""
    for _ in range(100):
        busy = time.process_time()
        time.sleep(0.01)
        if time.process_time() - busy < 0.002:
            break
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def measure(
    contenders: dict[str, Contender],
    rounds: int,
    burst: int = 1,
    before_each: Callable[[], object] = lambda: None,
) -> dict[str, Figures]:
    """Take the samples. Every round starts with another contender.

    The dict is emptied, so that the contenders' states are freed before the next are made.
    """
    start, names = time.perf_counter(), list(contenders)
    for done in range(rounds):
        if done >= 3 and time.perf_counter() - start > PATIENCE:
            break
        first = done % len(names)
        for name in names[first:] + names[:first]:
            before_each()
            contenders[name].figures.samples.append(contenders[name].time(burst))
    figures = {name: contenders.pop(name).figures for name in names}
    gc.collect()
    return figures
