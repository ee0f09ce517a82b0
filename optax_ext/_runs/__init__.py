"""A run on the Optax side, which can be saved and loaded without PyTorch.

`interop` does not build a transformation directly. It writes a **description**: a tree of `Call`s
(`_call`) to our public factories and to a few private **parts** (`_parts`), whose arguments are
plain values. Building that tree gives `Run.tx`. `Run.save` writes the same tree as JSON
(`_description`) beside the arrays (`_folder`), and `load_run` builds it again. So a loaded run
cannot differ from the one that was saved.

The names and the arguments of the parts are thereby a stored format, like the tree of the state.
"""

from . import _parts as parts
from ._arrangement import Arrangement, Layout, Shape, unchanged
from ._call import Call, built
from ._run import Run, load_run
from ._sampled import packed, sampled
from ._trees import equinox_classes, is_weight, only_weights, placement_faults, sharding_of
