"""Running the PyTorch model: a copy in float64, one operation at a time under a `Recorder`."""

from parity_tests._float64 import map_tensors

from ._dropout import without_dropout
from ._loop import Loop
from ._recorder import Recorder, tensors_in
from ._rounding import round_in_place, rounded
from ._source import TorchSource, check_model
from ._torch_side import TorchSide, random_loss_error
from ._training_steps import train, unused_params
