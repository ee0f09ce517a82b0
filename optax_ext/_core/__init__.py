"""What the optimizers are made of.

An optimizer is a `Rule` (`_rule`): the arithmetic for one leaf. `_rule` makes an Optax
transformation of it, with masks, packing, 8-bit state and rounding. The other files are its parts.
"""

from ._adam import adam_step, normalized, rectification, running_max, second_moment
from ._batches import AnyMesh, batched, checked_mesh
from ._blocks import BLOCK, scales_shape
from ._callers import callers, check_nothing_follows
from ._caution import with_caution, with_cautious_decay
from ._codes import decode
from ._curves import LAST_STEP, between, powers, real, since, steps
from ._derivatives import rsqrt, sqrt, times
from ._factored import factored_zeros, mean_square_along, rms, statistic
from ._fusion import in_one_kernel, stored
from ._leaves import (
    Leaves,
    PyTree,
    accumulate,
    counter,
    ema,
    float_leaves,
    is_box,
    is_half,
    paired_leaves,
    placeholder,
    read,
    restore,
    round_to,
    rounded,
    scalar,
    state_dtype_for,
    state_like,
    tree_of,
    unbox,
    unshared,
    wide_leaves,
    widen,
    zeros,
)
from ._masks import Mask, decay_mask, is_function, selected
from ._newton_schulz import newton_schulz, newton_schulz_in_bfloat16, rate_adjustment
from ._noise import Key, Stream, first_key, key_words, next_key
from ._options import check_state, choice, flag, integer, number, scheduled, static, transformation
from ._packing import Pack, Packed, Packing, is_packed, members
from ._paths import by_path, dotted, from_paths
from ._quantization import (
    EIGHT_BIT,
    SMALL,
    Quantized,
    Storage,
    UnsignedQuantized,
    dequantize,
    is_quantized,
    quantize,
)
from ._rounding import random_update, randomly_rounded
from ._rule import LeafDecays, Rule, Step, direction, optimizer
from ._scalars import (
    AxisName,
    Scalar,
    bias_correction,
    check_axis_name,
    check_whole,
    is_zero,
    log,
    norm,
    total,
    weak,
)
from ._stacks import Stack, apparent_stacks, checked_stack, layer_axes, refusing_stacks
