"""Running jobs in other processes, until a deadline."""

import multiprocessing
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

Record = dict[str, Any]


class Job(NamedTuple):
    """`function(**arguments)` returns a record, whose key "ok" is its verdict."""

    stage: str
    function: Callable[..., Record]
    arguments: dict[str, Any]

    def record(self, outcome: Record) -> Record:
        return {"stage": self.stage, **self.arguments, **outcome}


def _attempt(numbered: tuple[int, Job]) -> tuple[int, Record]:
    (number, job), start = numbered, time.perf_counter()
    try:
        outcome = job.function(**job.arguments)
    except Exception:
        outcome = {"ok": False, "error": traceback.format_exc()}
    return number, outcome | {"job_seconds": time.perf_counter() - start}


def run(jobs: Sequence[Job], workers: int, seconds: float) -> Iterator[Record]:
    """A record for each job as it ends. One that has not ended after `seconds` has failed.

    With no workers the jobs run in this process, where one that has begun cannot be stopped.
    """
    deadline, waiting = time.monotonic() + seconds, dict(enumerate(jobs))
    if not workers:
        while waiting and time.monotonic() < deadline:
            number, outcome = _attempt(next(iter(waiting.items())))
            yield waiting.pop(number).record(outcome)
    elif jobs:
        # A forked process cannot use CUDA.
        with multiprocessing.get_context("spawn").Pool(min(workers, len(jobs))) as pool:
            outcomes = pool.imap_unordered(_attempt, list(waiting.items()))
            while waiting:
                try:
                    number, outcome = outcomes.next(max(0, deadline - time.monotonic()))
                except multiprocessing.TimeoutError:
                    break
                yield waiting.pop(number).record(outcome)
    for job in waiting.values():
        yield job.record({"ok": False, "error": "It ran out of time, or its process died."})
