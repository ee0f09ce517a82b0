"""A pickled `Run.opt_state` of format 1 looks for this class here."""

from optax_ext._runs import parts

ScheduledState = parts.ScheduledState
