"""The `scheduler` argument: each group's rate as a function of the step, and where it stands.

There is an adapter for each thing that the argument may be: nothing, Optax schedules, or a PyTorch
scheduler. PyTorch's classes differ only in their curves, which are rows in `_closed_forms`.
"""

from ._adapters import SchedulerAdapter, Timing, adapt_scheduler, no_scheduler
from ._closed_forms import Curves

__all__ = ["Curves", "SchedulerAdapter", "Timing", "adapt_scheduler", "no_scheduler"]
