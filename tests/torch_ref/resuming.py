"""Resuming through `torch.distributed.checkpoint`, in one process or on several ranks."""

import copy
from functools import partial

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.tensor import DTensor

import torch_ref
from tests.torch_ref.problem import OPTIMIZERS, assert_equal, params_of, pattern


def in_groups(make, model, **second):
    params = list(model.parameters())
    return make([{"params": params[:2]}, {"params": params[2:], **second}])


def config(name, **options):
    return partial(torch_ref.get_optimizer, config=dict(optimizer=name, lr=0.02, **options))


sam = partial(torch_ref.SAM, lr=0.02)
_CLASSES = OPTIMIZERS | {
    "prodigy_whole": partial(torch_ref.Prodigy, d0=0.01, use_bias_correction=True),
    "xadam_radam": partial(
        torch_ref.XAdam, lr=0.02, t_total=9, warmup=0.2, with_radam=True, b2=0.8
    ),
    "adafactor_unscaled": partial(OPTIMIZERS["adafactor_bv"], unscaled_wd=True, weight_decay=0.1),
    "adamw_scale_no_eps": partial(torch_ref.AdamWScale, eps=0.0, compound=True, capturable=True),
    "lion_foreach": partial(OPTIMIZERS["lion"], foreach=True),
    "sam_prodigy": partial(sam, base_optimizer=OPTIMIZERS["prodigy"]),
}
# Each builds an optimizer from a model. Those of `PYTORCHS` step with a class of `torch.optim`.
PYTORCHS = {
    "sam_torch_adamw": partial(in_groups, partial(sam, base_optimizer=torch.optim.AdamW)),
    "asam_torch_sgd": partial(
        in_groups, partial(sam, base_optimizer=torch.optim.SGD, momentum=0.9, adaptive=True)
    ),
    **{f"config_{name}": config(name) for name in ("muon", "adamw", "sam_adamw")},
}
BUILDERS = PYTORCHS | {name: partial(in_groups, make) for name, make in _CLASSES.items()}
BUILDERS["prodigy_frozen"] = partial(in_groups, OPTIMIZERS["prodigy"], lr=0.0)

_FLAT, _FULL = {"flatten_optimizer_state_dict": True}, {"full_state_dict": True}
OPTIONS = {
    "sharded": {},
    "flat": _FLAT,
    "offloaded": {"cpu_offload": True, "ignore_frozen_params": True, "strict": False},
    "full": _FULL,
    "full_flat": _FULL | _FLAT,
    "broadcast": _FULL | {"cpu_offload": True, "broadcast_from_rank0": True},
}


def build(name, dtype, shard=lambda model: model, seed=0):
    """Two ranks split the rows unevenly, and the last layer's one row leaves one of them none."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3), nn.Tanh(), nn.Linear(3, 1))
    model = shard(model.to(dtype))
    return model, BUILDERS[name](model)


def fit(model, optimizer, steps):
    """Every rank takes the whole batch, so the gradients do not depend on their number."""
    for step in steps:
        batch = pattern((8, 4), step).to(params_of(optimizer)[0].dtype)

        def closure(batch=batch):
            optimizer.zero_grad()
            (model(batch) - 1).square().mean().backward()

        if hasattr(optimizer, "update_hessian"):
            closure()
            optimizer.update_hessian()
        optimizer.zero_grad()
        optimizer.step(closure=closure)
        optimizer.zero_grad()
    return weights(model)


def whole(value):
    """A copy of nested dicts and lists, with each `DTensor` gathered."""
    if isinstance(value, dict):
        return {key: whole(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [whole(entry) for entry in value]
    if isinstance(value, torch.Tensor):
        return (value.full_tensor() if isinstance(value, DTensor) else value).detach().clone()
    return value


def weights(model):
    return whole(list(model.parameters()))


def contents(model, optimizer):
    """The weights and the state, whatever the sharding."""
    saved = whole(optimizer.state_dict())
    for group in saved["param_groups"]:
        del group["params"]  # PyTorch replaces the indices with names.
    return weights(model), saved


def state_of(run, options):
    model, optimizer = get_state_dict(*run, options=StateDictOptions(**options))
    return {"model": model, "optimizer": optimizer}


def save(run, folder, options, **kwargs):
    """Write a folder. A gathered state is returned, as `torch.load` would return it."""
    state = state_of(run, options)
    if options.get("full_state_dict"):
        return copy.deepcopy(state)
    dcp.save(state, checkpoint_id=folder, **kwargs)
    return folder


def load(run, saved, options, **kwargs):
    if isinstance(saved, dict):
        state = copy.deepcopy(saved)
    else:
        dcp.load(state := state_of(run, options), checkpoint_id=saved, **kwargs)
    if options.get("full_state_dict"):  # With both, PyTorch fails for its own optimizers too.
        options = options | {"flatten_optimizer_state_dict": False}
    if not dist.is_initialized():
        options = options | {"broadcast_from_rank0": False}
    # `set_state_dict` would skip the broadcast on a rank whose dicts are empty.
    set_model_state_dict(run[0], state["model"], options=StateDictOptions(**options))
    set_optimizer_state_dict(*run, state["optimizer"], options=StateDictOptions(**options))


def assert_resumes(make, folder, kinds=OPTIONS):
    """Under each kind of options, a new run holds what was saved and takes the same next steps."""
    original = make()
    middle = fit(*original, range(3))
    saved = {kind: save(original, folder / kind, OPTIONS[kind]) for kind in kinds}
    held, expected = contents(*original), fit(*original, range(3, 5))
    assert not torch.equal(middle[0], expected[0])
    for kind in kinds:
        resumed = make(seed=1)
        load(resumed, saved[kind], OPTIONS[kind])
        assert_equal(contents(*resumed), held)
        assert_equal(fit(*resumed, range(3, 5)), expected)
