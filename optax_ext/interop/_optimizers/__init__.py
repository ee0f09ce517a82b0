"""One adapter for each PyTorch optimizer: its options and its state, on both sides.

Most optimizers need only a row in a module's `ADAPTERS`. One whose options or state differ in form
between the frameworks subclasses `Adapter`.
"""

from . import (
    _huggingface,
    _muon,
    _prodigy,
    _references,
    _schedule_free,
    _soap,
    _timm,
    _torch_optim,
    _torchao,
)
from ._adapter import Adapter, Group, Options
from ._torchao import REMEDIES

ADAPTERS = _torch_optim.ADAPTERS | _prodigy.ADAPTERS | _references.ADAPTERS | _huggingface.ADAPTERS
ADAPTERS |= _muon.ADAPTERS | _schedule_free.ADAPTERS | _soap.ADAPTERS | _timm.ADAPTERS
ADAPTERS |= _torchao.ADAPTERS
