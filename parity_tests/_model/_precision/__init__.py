"""Comparing the two sides as they really compute: in their own dtypes, with JAX jitted and sharded.

It needs no PyTorch. That side is a `_record` of several runs. The *wide* one is in float32
throughout, and the others show how far from it a right computation in fewer bits lands. `_port`
runs JAX's gradient step, and `_tolerance` says which gradients are further off than that.

`_check` looks for the reason. It runs the step again with some sums in float32 (`_programs`), which
proves those to be the cause. Failing that, it runs the forward pass one operation at a time
(`_activations`), and looks for the first of PyTorch's activations that JAX lacks (`_places`).
Only `_summaries` of gradients and activations leave the devices.

This is the `precision` stage of a check in float64, and the whole of one with `float64=False`.
"""

from ._check import AsTrained, Outcome
from ._programs import ROUNDINGS, SINGLE
from ._record import (
    AS_TRAINED,
    LOSS,
    Activation,
    Call,
    NotRunnableError,
    PrecisionRecord,
    half_weights,
    trials_as_trained,
)
from ._summaries import FEWEST_ENTRIES, SUMMARY_LENGTH, projection, summary, summary_errors
