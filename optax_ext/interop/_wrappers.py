"""A pickled `Run.opt_state` of format 1 looks for this class here."""

from optax_ext._runs._parts import ScheduledState

__all__ = ["ScheduledState"]
