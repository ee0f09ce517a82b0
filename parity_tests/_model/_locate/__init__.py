"""Where a mismatch begins, and why. The docstring of `parity_tests._model` has a worked example.

`_matching` looks up each PyTorch activation among JAX's, by its numbers alone. A *suspect* is one
that JAX lacks, and from which nothing is computed that JAX has. The fault is at the first suspect.

`_causes` then guesses what the port does there, as edits to PyTorch's run, and `_forward` keeps the
guess that brings the matches back. `_backward` does the same for gradients, and `_eps` for a fault
that is too small to leave a suspect. If no guess fits, `_patching` overwrites the suspect with
JAX's value. Either way PyTorch now follows the port past that fault, and `_search` begins again.
"""

from ._fault import Fault, fault_at, merged_findings
from ._matching import Matching
from ._search import Search
