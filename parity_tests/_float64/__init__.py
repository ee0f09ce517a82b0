"""Running code in float64, whatever dtypes it asks for. Both checkers use it."""

from ._jax import Interpreter, inner_jaxprs, is_float, wide, widened
