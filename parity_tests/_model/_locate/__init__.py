"""Where a mismatch begins, and why: steps 3 to 6 in the docstring of `parity_tests._model`.

`_search` drives the rest. `_matching` finds the suspects. `_eps`, `_forward` and `_backward` try
the variants from `_causes` on them, and `_patching` takes over when none fits.
"""

from ._fault import Fault, fault_at, merged_findings
from ._matching import Matching
from ._search import Search

__all__ = ["Fault", "Matching", "Search", "fault_at", "merged_findings"]
