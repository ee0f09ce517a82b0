"""Running each side in float64, and measuring how far apart the two are.

`_torch_side` and `_jax_side` hold the copies of the models, which `_recorder` and `_jaxpr` run one
operation at a time. `_trials` makes the two runs of a trial, and `_comparison` measures them.
"""

from ._batches import first_batches
from ._comparison import LOOSE, TIGHT, Comparison
from ._dropout import Dropout
from ._fingerprints import fingerprint, is_nontrivial, norm, relative_error, sketch, without_last
from ._jax_side import JaxSide, joined
from ._jaxpr import Site, host, host_platform
from ._last_position import aligned
from ._operations import (
    RECURRENT,
    RESHAPES,
    Operand,
    Operation,
    Value,
    by_name,
    map_tensors,
    replaced,
    tensors_in,
)
from ._recorder import Edit, Edits, with_edits
from ._rounding import FLOAT32_BITS, UNIT_ROUNDOFF
from ._torch_side import GIVEN, HUGE, LARGE, PERTURBED, SMALL
from ._trials import WHOLE_RUN, EditedRunError, ModelPair, ModelTrial, TorchRun
