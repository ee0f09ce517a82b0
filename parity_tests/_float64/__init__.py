"""Running PyTorch code, or a pair of optimizers, in float64, whatever dtypes it asks for."""

from ._optimizers import Lifting
from ._torch import WIDER, InFloat64, cast_target, is_dense, map_tensors
