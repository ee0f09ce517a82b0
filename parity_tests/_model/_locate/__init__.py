"""Where a mismatch begins, and why. The docstring of `parity_tests._model` has a worked example.

`_matching` looks up each PyTorch activation among JAX's, by its numbers alone. A *suspect* is one
that JAX lacks, unless something that is computed from it has a convincing match. The fault is at
the first suspect, or in the `_region` around it, which reaches to the next *layer*: an operation
that combines weights with data, such as `linear`.

`_eps` looks first, since a wrong eps may leave no suspect. `_causes` and `_measured` then guess
what the port does, as edits to PyTorch's run, and `_forward` names the guess that passes `_proof`.
`_repeating` tries it in the later blocks, and `_search` goes on to the next fault. If no guess
fits, `_unknown` says what each side does there, and overwrites the suspect with JAX's value, after
which only the forward pass is searched. With no suspect at all, `_backward` searches the gradients.
"""

from ._fault import Fault, fault_at, merged_findings
from ._matching import Matching
from ._search import Search
