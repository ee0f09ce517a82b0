"""The two runs of a trial, and how far apart they are. It needs no PyTorch.

`_reference` says what PyTorch's side gives, and `_operations` is the graph of its run. `_jax_side`
holds the JAX model, which `_jaxpr` runs one operation at a time, in float64. `_trials` pairs the
two, and `_comparison` measures them.
"""

from ._batches import first_batches, is_numeric, map_batch
from ._comparison import LOOSE, TIGHT, Comparison
from ._fingerprints import (
    LARGE_WEIGHT,
    MASKED,
    QUANTILES,
    FingerprintIndex,
    factor_or_offset,
    fingerprint,
    is_nontrivial,
    is_rounded,
    norm,
    relative_error,
    sketch,
    uniform,
    without_last,
)
from ._jax_side import JaxSide, joined
from ._jaxpr import REARRANGING_PRIMITIVES, Site, host, host_platform, sites
from ._last_position import aligned, sequence_length
from ._memory import free_memory
from ._operations import (
    REARRANGING,
    RECURRENT,
    RESHAPES,
    Dropout,
    Edit,
    Edits,
    Operand,
    Operation,
    Value,
    by_name,
    replaced,
    with_edits,
)
from ._reference import (
    FLOAT32_BITS,
    GIVEN,
    HUGE,
    LARGE,
    PERTURBED,
    SMALL,
    UNIT_ROUNDOFF,
    WHOLE_RUN,
    Average,
    EditedRunError,
    Reference,
    RoundingErrors,
    Source,
    StopRun,
    TorchRun,
    TorchTrial,
    WeightSet,
    link_part,
)
from ._source_lines import users_line, without_absolute_paths
from ._trials import ModelPair, ModelTrial
