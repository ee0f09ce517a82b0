"""Twins of `torch.optim`: its optimizers, schedulers and clipping, with no need for PyTorch.

Each takes the same steps as its namesake, with the same defaults. `lr` is `learning_rate`, and
`betas` is `b1` and `b2`. A scheduler becomes a function of the step count, which starts at 0.
"""

from optax_ext.torch_optim._adafactor import AdafactorState, adafactor
from optax_ext.torch_optim._adam import (
    AdamaxState,
    AdamState,
    NAdamState,
    RAdamState,
    adam,
    adamax,
    adamw,
    nadam,
    radam,
)
from optax_ext.torch_optim._adaptive import (
    AdadeltaState,
    AdagradState,
    RMSpropState,
    adadelta,
    adagrad,
    rmsprop,
)
from optax_ext.torch_optim._clipping import clip_grad_norm, clip_grad_value
from optax_ext.torch_optim._cycles import (
    cyclic_lr,
    cyclic_momentum,
    one_cycle_lr,
    one_cycle_momentum,
)
from optax_ext.torch_optim._muon import MuonState, muon
from optax_ext.torch_optim._plateau import PlateauState, reduce_lr_on_plateau, report_metric
from optax_ext.torch_optim._schedules import (
    constant_lr,
    cosine_annealing_lr,
    cosine_annealing_warm_restarts,
    exponential_lr,
    linear_lr,
    multi_step_lr,
    polynomial_lr,
    sequential_lr,
    step_lr,
)
from optax_ext.torch_optim._sgd import SGDState, sgd

__all__ = [
    "AdadeltaState",
    "AdafactorState",
    "AdagradState",
    "AdamState",
    "AdamaxState",
    "MuonState",
    "NAdamState",
    "PlateauState",
    "RAdamState",
    "RMSpropState",
    "SGDState",
    "adadelta",
    "adafactor",
    "adagrad",
    "adam",
    "adamax",
    "adamw",
    "clip_grad_norm",
    "clip_grad_value",
    "constant_lr",
    "cosine_annealing_lr",
    "cosine_annealing_warm_restarts",
    "cyclic_lr",
    "cyclic_momentum",
    "exponential_lr",
    "linear_lr",
    "multi_step_lr",
    "muon",
    "nadam",
    "one_cycle_lr",
    "one_cycle_momentum",
    "polynomial_lr",
    "radam",
    "reduce_lr_on_plateau",
    "report_metric",
    "rmsprop",
    "sequential_lr",
    "sgd",
    "step_lr",
]
