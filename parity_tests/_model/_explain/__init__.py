"""Why a port differs, found by editing a live run of PyTorch.

`_eps`, `_causes` and `_measured` guess what the port does, as edits to PyTorch's run. `_forward`
and `_backward` name the guess that passes `_proof`. `_repeating` tries it in the later blocks, and
`_search` goes on to the next fault. If no guess fits, `_unknown` overwrites the suspect with JAX's
value, after which only the forward pass is searched.

For a recording, `_ahead` runs the guesses before there is a port.
"""

from ._ahead import backward_causes, forward_causes
from ._search import LiveSearch
