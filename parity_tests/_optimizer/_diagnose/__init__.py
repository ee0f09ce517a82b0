"""Name the cause of a mismatch, from how each side responds to probes.

`_causes` has the order in which causes are tried. A function that tests for one returns a list of
findings, which is empty if the cause does not fit.
"""

from ._causes import find_causes
from ._probes import Probes
from ._quantization import find_eight_bit_storage
from ._size import clipping
from ._small_steps import find_lost_steps
