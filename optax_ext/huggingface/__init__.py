"""Twins of the Hugging Face Trainer's optimization, with no need for PyTorch or transformers.

The Trainer clips the gradient, steps an optimizer over two groups, of which one decays, and then
steps a schedule. `get_optimizer` builds all of that from its arguments. `get_scheduler` and
`adafactor` are the parts that transformers has of its own. The rest are in `optax_ext.torch_optim`.
"""

from optax_ext.huggingface._adafactor import HuggingFaceAdafactorState, adafactor
from optax_ext.huggingface._optimizer import (
    TWINS,
    build_optimizer,
    get_optimizer,
    lengths,
    nearest,
    optimizer_options,
)
from optax_ext.huggingface._schedules import get_scheduler

# The other names are not public. They serve `interop` and the checker's command.
__all__ = ["HuggingFaceAdafactorState", "adafactor", "get_optimizer", "get_scheduler"]
