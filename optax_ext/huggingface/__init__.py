"""Twins of the Hugging Face Trainer's optimization, with no need for PyTorch or transformers.

The Trainer clips the gradient, steps an optimizer over two groups, of which one decays, and then
steps a schedule. `get_optimizer` builds all of that from its arguments. `get_scheduler` and
`adafactor` are the parts that transformers has of its own. The rest are in `optax_ext.torch_optim`.
"""

from optax_ext.huggingface._adafactor import HuggingFaceAdafactorState, adafactor
from optax_ext.huggingface._optimizer import get_optimizer
from optax_ext.huggingface._schedules import get_scheduler

__all__ = ["HuggingFaceAdafactorState", "adafactor", "get_optimizer", "get_scheduler"]
