"""PyTorch references for the optimizers in ``optax_ext``.

Each class keeps the name, arguments, defaults and state keys of the implementation that it
replaces, so changing the import is the whole migration and old ``state_dict``s load.

Each optimizer's file opens with one function that is its whole step, in the paper's symbols.
"""

from _optax_ext_common import __version__ as __version__
from _optax_ext_common import require as _require

_require("torch_ref", "torch")

from torch_ref._adafactor_bv import AdafactorBigVision
from torch_ref._adamw_scale import AdamWScale
from torch_ref._caution import caution_, cautious_decay_
from torch_ref._config import get_optimizer, get_scheduler
from torch_ref._lion import Lion, lion
from torch_ref._matrix_layouts import muon_layouts
from torch_ref._muon import Muon
from torch_ref._prodigy import Prodigy
from torch_ref._sam import SAM
from torch_ref._schedule_free import AdamWScheduleFree, SGDScheduleFree
from torch_ref._soap import SOAP
from torch_ref._sophia import Sophia, SophiaG, sophia
from torch_ref._xadam import XAdam, adamw

__all__ = [
    "SAM",
    "SOAP",
    "AdafactorBigVision",
    "AdamWScale",
    "AdamWScheduleFree",
    "Lion",
    "Muon",
    "Prodigy",
    "SGDScheduleFree",
    "Sophia",
    "SophiaG",
    "XAdam",
    "adamw",
    "caution_",
    "cautious_decay_",
    "get_optimizer",
    "get_scheduler",
    "lion",
    "muon_layouts",
    "sophia",
]
