"""Step the two sides. The run, the diagnosis and the look-ahead all do so through this folder.

A `Runner` drives one side, and `Runners` holds one of each. `StepCheck` compares their updates one
step at a time, and `Skipper` makes it jump to late steps.
"""

from ._devices import check_device, jax_device
from ._eight_bit import optax_codes, torch_codes, torchao_block_sizes
from ._optax_runner import OptaxRunner
from ._precision import EPS, HALF_DTYPES, coarsest, rounded
from ._runner import GradientAt, OptimizerError, Runner, Sides, gradient_at
from ._runners import SIDES, Runners
from ._skipping import FIRST_STEPS, Skipper, growing_scale
from ._step_check import GRADIENT_NORM, StepCheck, StepResult
from ._torch_runner import TorchRunner
