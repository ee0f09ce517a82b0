"""Optax transformations that take the same steps as their PyTorch originals."""

from _optax_ext_common import __version__ as __version__
from optax_ext import huggingface, torch_optim
from optax_ext._adafactor_bv import AdafactorState, adafactor_bv, scale_by_adafactor_bv
from optax_ext._adamw_scale import AdamWScaleState, adamw_scale
from optax_ext._cautious import CautiousDecayState, add_cautious_weight_decay, cautious
from optax_ext._config import get_optimizer, get_schedule
from optax_ext._core import Quantized, UnsignedQuantized, decay_mask
from optax_ext._diagnostics import diagnostics
from optax_ext._hessian import gauss_newton_bartlett, hutchinson, update_hessian
from optax_ext._layout import InLayoutState, in_layout
from optax_ext._lion import LionState, lion, scale_by_lion
from optax_ext._master_weights import MasterWeightsState, master_weights
from optax_ext._matrix_layouts import muon_layouts
from optax_ext._muon import MuonState, muon
from optax_ext._packing import repack
from optax_ext._per_layer import PerLayerState, per_layer
from optax_ext._prodigy import ProdigyState, prodigy
from optax_ext._runs import load_run
from optax_ext._sam import sam, sam_value_and_grad
from optax_ext._schedule_free import (
    ScheduleFreeState,
    schedule_free_adamw,
    schedule_free_eval_params,
    schedule_free_sgd,
)
from optax_ext._schedules import xadam_schedule
from optax_ext._soap import SOAPState, soap
from optax_ext._sophia import (
    SophiaGState,
    SophiaState,
    scale_by_sophia,
    scale_by_sophia_g,
    sophia,
    sophia_g,
)
from optax_ext._stochastic_rounding import StochasticRoundingState, stochastic_rounding
from optax_ext._xadam import XAdamState, scale_by_xadam, xadam

__all__ = [
    "AdafactorState",
    "AdamWScaleState",
    "CautiousDecayState",
    "InLayoutState",
    "LionState",
    "MasterWeightsState",
    "MuonState",
    "PerLayerState",
    "ProdigyState",
    "Quantized",
    "SOAPState",
    "ScheduleFreeState",
    "SophiaGState",
    "SophiaState",
    "StochasticRoundingState",
    "UnsignedQuantized",
    "XAdamState",
    "adafactor_bv",
    "adamw_scale",
    "add_cautious_weight_decay",
    "cautious",
    "decay_mask",
    "diagnostics",
    "gauss_newton_bartlett",
    "get_optimizer",
    "get_schedule",
    "huggingface",
    "hutchinson",
    "in_layout",
    "lion",
    "load_run",
    "master_weights",
    "muon",
    "muon_layouts",
    "per_layer",
    "prodigy",
    "repack",
    "sam",
    "sam_value_and_grad",
    "scale_by_adafactor_bv",
    "scale_by_lion",
    "scale_by_sophia",
    "scale_by_sophia_g",
    "scale_by_xadam",
    "schedule_free_adamw",
    "schedule_free_eval_params",
    "schedule_free_sgd",
    "soap",
    "sophia",
    "sophia_g",
    "stochastic_rounding",
    "torch_optim",
    "update_hessian",
    "xadam",
    "xadam_schedule",
]
