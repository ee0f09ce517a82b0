"""Where a mismatch begins. It needs no PyTorch. `parity_tests._model` has a worked example.

`_matching` looks up each PyTorch activation among JAX's, by its numbers alone. A *suspect* is one
that JAX lacks, unless something that is computed from it has a convincing match. The fault is at
the first suspect, or in the `_region` around it, which reaches to the next *layer*: an operation
that combines weights with data, such as `linear`.

`_search` looks first for a wrong eps, which may leave no suspect (`_errors`), and then for the
cause of the first suspect. If none is proven, `_difference` says what each side does there. With no
suspect at all, `_gradients` searches the backward pass. Causes come from a subclass of `Search`.
"""

from ._difference import destinations, first_difference
from ._errors import NO_ERROR, activations_in, adds_no_error, allowed_error, inherited_error
from ._fault import Fault, call_site, edits_of, fault_at, is_in_caller, merged_findings, repeated_at
from ._gradients import gradient_fault
from ._matching import Matching, ancestors, edited_run, first_arithmetic, is_layer_result
from ._region import Region, place_of, region_of, routed_block, unmatched_ancestors, window_of
from ._search import Search
