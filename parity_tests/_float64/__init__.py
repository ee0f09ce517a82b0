"""Running code in float64, whatever dtypes it asks for. Both checkers use it."""

from ._jax import Interpreter, inner_jaxprs, is_float, wide, widened
from ._optimizers import Lifting
from ._torch import InFloat64, cast_target, function_name, is_dense, map_tensors
