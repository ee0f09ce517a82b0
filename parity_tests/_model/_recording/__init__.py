"""A recording: PyTorch's side of a check, in one file. Reading it needs no PyTorch.

`_file` stores a tree of JSON values and arrays. `_weights`, `_batches` and `_trials` turn the parts
of a check into such trees and back. `_side` then stands where a live model would, and `_causes`
proves causes from what their runs gave when the recording was made. `_recorded_update` does
likewise for the optimizers.

The keys of these trees are a stored format, and so is whatever they rely on: the sets of weights,
`uniform`, `sketch` and `fingerprint`. tests/checkpoints has a file that must always load.
"""

from ._batches import batch_data
from ._causes import RecordedSearch, draws_of, summary
from ._file import check_destination, read_file, write_file
from ._recorded_update import RecordedUpdate, StandIns
from ._side import RecordedSide, tensor_data
from ._trials import QUANTILES, SKETCH_LENGTH, is_kept_whole, trial_data
from ._weights import Weights, description_of
