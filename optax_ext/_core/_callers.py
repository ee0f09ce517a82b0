"""The wrappers around a transformation.

Optax tells a transformation nothing of what is around it, so only the call stack shows that.
"""

import inspect
import traceback
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import optax


class Caller(NamedTuple):
    """One of Optax's wrappers. For a chain, the states of the links before and after this one."""

    name: str
    before: list[Any]
    after: list[Any]


def callers() -> Iterator[Caller]:
    """The wrappers whose `update` is running, innermost first."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_globals.get("__name__", "").startswith("optax."):
            name, own = frame.f_code.co_qualname.partition(".")[0], frame.f_locals
            states = own.get("state", ()) if name in ("chain", "named_chain") else ()
            links = list(states.values() if isinstance(states, Mapping) else states)
            place = len(own["new_state"]) if links else 0
            yield Caller(name, links[:place], links[place + 1 :])


def check_nothing_follows(remedy: str) -> None:
    """Refuse to round an update for its weight, if a later link of a chain may then scale it.

    A masked link is taken to be for other leaves.
    """
    for caller in callers():
        if not all(isinstance(state, optax.MaskedState) for state in caller.after):
            raise ValueError(
                "an update of half-precision weights is rounded for the weight that it is added "
                f"to, so what follows it in optax.{caller.name} would spoil it. {remedy}"
            )
