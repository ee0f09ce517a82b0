"""`compare`: two optimizers on one problem.

`_problem` makes the weights and gradients, or `_model_gradients` takes them from a model. Each of
`_runners` drives one framework. A lane (`_lanes`) steps the two together in one dtype, and `_judge`
turns their distance into a verdict. `_diagnose` then looks for the cause of a mismatch, and
`_ahead` looks past a match for what a long run would reach.
"""

from typing import TYPE_CHECKING, Any

from ._compare import DEFAULT_STEPS, DTYPES, assert_parity, compare
from ._compiling import quick_options
from ._judge import FLOAT64_TOLERANCE
from ._pair import Case, Pair
from ._problem import LARGE_LEAVES, LEAVES, Arrays, FlatLayout, Gradients, bowl, starting_point

if TYPE_CHECKING:
    from ._stepping import (
        OptaxRunner,
        Sides,
        TorchRunner,
        gradient_at,
        jax_device,
        optimizers_and_schedulers,
        step_scheduler,
    )

__all__ = [
    "DEFAULT_STEPS",
    "DTYPES",
    "FLOAT64_TOLERANCE",
    "LARGE_LEAVES",
    "LEAVES",
    "Arrays",
    "Case",
    "FlatLayout",
    "Gradients",
    "OptaxRunner",
    "Pair",
    "Sides",
    "TorchRunner",
    "assert_parity",
    "bowl",
    "compare",
    "gradient_at",
    "jax_device",
    "optimizers_and_schedulers",
    "quick_options",
    "starting_point",
    "step_scheduler",
]


def __getattr__(name: str) -> Any:
    """Load the names from `_stepping` on first use, since they need PyTorch and JAX."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from . import _stepping

    return getattr(_stepping, name)
