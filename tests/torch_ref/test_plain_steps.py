"""Each plain step, called on ordinary tensors with nothing around it, against its class."""

import copy

import pytest
import torch
from torch.nn.utils import parameters_to_vector

from tests.torch_ref.problem import (
    LEAVES,
    VARIANTS,
    assert_same_path,
    bowl,
    make_params,
    params_of,
    train,
)
from torch_ref._adafactor_bv import adafactor_step
from torch_ref._adamw_scale import adamw_scale_step
from torch_ref._fast import _leaves
from torch_ref._lion import lion_step
from torch_ref._muon import adamw_step, layout_of, muon_step
from torch_ref._prodigy import prodigy_step
from torch_ref._sam import sam_ascent
from torch_ref._schedule_free import advance, schedule_free_step
from torch_ref._soap import soap_step
from torch_ref._sophia import sophia_g_step, sophia_step
from torch_ref._xadam import xadam_step

N = 8  # The step that is compared. By then RAdam moves, and Prodigy's d has risen.
ADAM = "exp_avg", "exp_avg_sq"


def leaves(optimizer, *keys):
    return [(p, p.grad, *map(optimizer.state[p].get, keys)) for p in params_of(optimizer)]


def lion(optimizer, group):
    for leaf in leaves(optimizer, "exp_avg"):
        lion_step(*leaf, group)


def muon(optimizer, group):
    for param in group["params"]:
        is_matrix, state = param.ndim > 1, optimizer.state[param]
        keys = ("momentum_buffer", "second_momentum_buffer") if is_matrix else ADAM
        leaf = param, param.grad, *map(state.get, keys), layout_of(param, group), param.shape, N
        (muon_step if is_matrix else adamw_step)(leaf, group)


def soap(optimizer, group):
    for param in group["params"]:
        keys = *ADAM, *(f"{key}_{k}" for key in ("GG", "Q") for k in range(param.ndim))
        state = map(optimizer.state[param].get, keys)
        soap_step((param, param.grad, *state, param.shape, N), group)


def sophia(optimizer, group, step=sophia_step):
    for leaf in leaves(optimizer, "exp_avg", "hessian"):
        step(*leaf, N, group)


def adafactor(optimizer, group):
    for leaf in leaves(optimizer, "exp_avg", "exp_avg_sq", "exp_avg_sq_r", "exp_avg_sq_c"):
        adafactor_step((*leaf, leaf[0].shape, N), group)


def adamw_scale(optimizer, group):
    found = leaves(optimizer, "exp_avg", "exp_avg_sq", "max_exp_avg_sq")
    adamw_scale_step(group["params"], [(*leaf, N) for leaf in found], group)


def xadam(optimizer, group):
    norm = torch.cat([p.grad.flatten() for p in group["params"]]).norm().item()
    lr = group["lr"] * optimizer.get_group_lr_sch(group, N - 1)
    xadam_step(leaves(optimizer, "next_m", "next_v"), group, N, lr, 1.0, norm)


def prodigy(optimizer, group):
    def total(terms):
        return [sum(term[i] for term in terms).item() for i in (1, 2)]

    every = slice(None, None, group["slice_p"])
    found = leaves(optimizer, "s", "p0")
    slices = [(theta.flatten()[every], g.flatten()[every], *rest) for theta, g, *rest in found]
    part = group, slices, leaves(optimizer, "exp_avg", "exp_avg_sq")
    group.update(prodigy_step([part], group, total))


def schedule_free(optimizer, group):
    c = advance(group)
    for leaf in leaves(optimizer, "z", "exp_avg_sq"):
        schedule_free_step(*leaf, group | {"c": c})


PLAIN = {
    "AdamWScheduleFree": schedule_free,
    "SGDScheduleFree": schedule_free,
    "Lion": lion,
    "Muon": muon,
    "SOAP": soap,
    "Sophia": sophia,
    "SophiaG": lambda optimizer, group: sophia(optimizer, group, sophia_g_step),
    "AdafactorBigVision": adafactor,
    "AdamWScale": adamw_scale,
    "XAdam": xadam,
    "Prodigy": prodigy,
    "SAM": lambda optimizer, group: sam_ascent([(group, leaves(optimizer))]),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_class_takes_the_plain_step_on_every_path(name, monkeypatch):
    start = VARIANTS[name](make_params(shapes=LEAVES))
    origin, kind = train(start, range(N - 1)), type(start).__name__

    @torch.no_grad()
    def stepped(step, foreach=False):
        optimizer = copy.deepcopy(start)
        (group,) = optimizer.param_groups
        group["foreach"] = foreach
        for param in group["params"]:
            param.grad = bowl(param, N)
        step(optimizer, group)
        state = [x for each in optimizer.state.values() for k, x in each.items() if k != "step"]
        return group["params"], state, [group.get(key, 0) for key in ("d", "d_max", "lr_factor")]

    params, *rest = stepped(PLAIN[kind])
    monkeypatch.setattr(_leaves, "MOST_THREADS", 1)
    for foreach, block in (False, 2**18), (True, 2**18), (False, 8), (True, 64):
        monkeypatch.setattr(_leaves, "CPU_BLOCK", block)
        found = stepped(lambda x, _: x.first_step() if kind == "SAM" else x.step(), foreach)
        # Joined, since a cautious step may leave a leaf where it was.
        assert_same_path(*([parameters_to_vector(x)] for x in (found[0], params, origin)), 1e-12)
        torch.testing.assert_close(found[1:], rest, rtol=1e-12, atol=1e-15)
