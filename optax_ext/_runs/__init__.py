"""A run on the Optax side, which can be saved and loaded without PyTorch.

`interop` does not build a transformation directly. It writes a **description**: a tree of `Call`s
whose arguments are plain values, such as `Call(adamw, (Call(step_lr, (0.1, 30)),))`. They name our
public factories and the private wrappers in `_parts`. Building that tree gives `Run.tx`. `Run.save`
writes the same tree as JSON (`_description`) beside the arrays (`_folder`), and `load_run` builds
it again. So a loaded run cannot differ from the one that was saved.

The names and the arguments of those functions are thereby a stored format, like the state's tree.
"""

from . import _parts as parts
from ._arrangement import Arrangement, Layout, Shape, unchanged
from ._call import Call, build_transformation, built
from ._conversion import Conversion, Entries, Piece, Quantity, converted, positions, tensor_path
from ._description import to_json
from ._labels import FROZEN, group_label, optimizer_label
from ._run import Run, load_run
from ._sampled import EncodedTable, sampled
from ._trees import equinox_classes, is_weight, only_weights, placement_problems, sharding_of
