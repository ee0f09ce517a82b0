"""What some supported versions of Optax, Flax and PyTorch lack, found by trying it."""

import inspect

import optax
import torch
from flax import nnx
from torch.optim import lr_scheduler

# If so, it adds up in float32 by default. If not, it does so in the parameters' dtype.
MULTI_STEPS_TAKES_A_DTYPE = "accumulator_dtype" in inspect.signature(optax.MultiSteps).parameters


def multi_steps(tx, every):
    """It adds up float64 gradients in float64."""
    options = {"accumulator_dtype": float} if MULTI_STEPS_TAKES_A_DTYPE else {}
    return optax.MultiSteps(tx, every, **options)


def advances_a_scheduled_decay():
    """Whether Optax's own optimizers go on from step 0 in a schedule of the weight decay."""
    tx = optax.add_decayed_weights(lambda count: count)
    return bool(tx.update(0.0, tx.init(0.0), 0.0)[1].count)


def sharded(*axes):
    """The metadata that shards an NNX variable. Its older name is now a deprecated property."""
    return {"out_sharding" if hasattr(nnx.Variable, "sharding_names") else "sharding_names": axes}


def skips_an_empty_stage():
    """Whether SequentialLR begins with its second stage if its first milestone is 0."""
    optimizer = torch.optim.SGD([torch.zeros(())], lr=1.0)
    stages = [lr_scheduler.ConstantLR(optimizer, factor) for factor in (0.25, 0.5)]
    return lr_scheduler.SequentialLR(optimizer, stages, [0]).get_last_lr() == [0.5]


def muon_adjusts_by(name):
    try:
        torch.optim.Muon([torch.zeros(2, 2)], adjust_lr_fn=name)
    except ValueError:
        return False
    return True
