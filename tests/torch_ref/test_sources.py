"""torch_ref against the packages that it replaces, and their checkpoints."""

import copy
import inspect
from functools import partial

import lion_pytorch
import prodigyopt
import pytest
import torch

import torch_ref
from benchmarks.timm_files import from_timm
from tests.torch_ref.problem import (
    OPTIMIZERS,
    assert_equal,
    assert_same_path,
    make_params,
    train,
)

PRODIGY = prodigyopt.Prodigy, torch_ref.Prodigy
LION = lion_pytorch.Lion, torch_ref.Lion
LIVE = [
    (*PRODIGY, {}),
    (*PRODIGY, dict(use_bias_correction=True, safeguard_warmup=True, weight_decay=0.1)),
    (*PRODIGY, dict(decouple=False, weight_decay=0.1, betas=(0.0, 0.9), d_coef=0.5)),
    (*PRODIGY, dict(slice_p=3, growth_rate=1.2, beta3=0.8, eps=1e-3, d0=1e-3, lr=0.5)),
    (*LION, {}),
    (*LION, dict(lr=0.01, betas=(0.8, 0.95), weight_decay=0.1)),
    (torch.optim.AdamW, partial(torch_ref.AdamWScale, scale_lr=False), dict(amsgrad=True)),
]
live = pytest.mark.parametrize(("source", "ours", "options"), LIVE)


def start():
    """With an all-zero leaf, for which prodigyopt stores a scalar `p0`."""
    return [*make_params(), torch.nn.Parameter(torch.zeros(3, 2, dtype=torch.float64))]


def grouped(params):
    return [{"params": params[:2]}, {"params": params[2:], "weight_decay": 0.0}]


@live
def test_every_step_equals_the_source_s(source, ours, options):
    theirs, mine = source(grouped(start()), **options), ours(grouped(start()), **options)
    paths = [zip(*(train(x, [step]) for step in range(60)), strict=True) for x in (mine, theirs)]
    assert_same_path(*([torch.stack(leaf) for leaf in path] for path in paths), start(), 1e-10)


@live
def test_a_run_continues_from_the_source_s_checkpoint(source, ours, options):
    theirs = source(grouped(start()), **options)
    middle = train(theirs, range(15))
    mine = ours(grouped([torch.nn.Parameter(p.clone()) for p in middle]))
    mine.load_state_dict(theirs.state_dict())
    assert_same_path(train(mine, range(15, 30)), train(theirs, range(15, 30)), middle)


@live
def test_the_source_continues_from_our_checkpoint(source, ours, options):
    mine = ours(grouped(start()), **options)
    middle = train(mine, range(15))
    theirs = source(grouped([torch.nn.Parameter(p.clone()) for p in middle]))
    theirs.load_state_dict(copy.deepcopy(mine.state_dict()))
    assert_same_path(train(mine, range(15, 30)), train(theirs, range(15, 30)), middle)


def test_timm_continues_from_our_adafactor_s_checkpoint():
    mine = OPTIMIZERS["adafactor_bv"](make_params())
    middle = train(mine, range(5))
    timms = from_timm("optim.adafactor_bv", "AdafactorBigVision")
    theirs = timms([torch.nn.Parameter(p.clone()) for p in middle])
    theirs.load_state_dict(copy.deepcopy(mine.state_dict()))
    assert_same_path(train(mine, range(5, 10)), train(theirs, range(5, 10)), middle)


def test_prodigy_has_prodigyopt_s_arguments_and_keys_and_few_more():
    def describe(kind):
        optimizer = kind(make_params())
        train(optimizer, [0])
        saved = optimizer.state_dict()
        arguments = [(a.name, a.default) for a in inspect.signature(kind).parameters.values()]
        return arguments, saved["state"][0].keys(), saved["param_groups"][0].keys()

    arguments, state, group = describe(prodigyopt.Prodigy)
    added = {"foreach": None, "rounding": "stochastic"}
    expected = [*arguments, *added.items()], state, {*group, *added, "idle_steps"}
    assert describe(torch_ref.Prodigy) == expected


SOPHIA_KEYS = "lr betas rho weight_decay maximize capturable"
# The options in each source's groups, and the entries of a factorable matrix's state.
FORMATS = {
    "sophia": (SOPHIA_KEYS, "step exp_avg hessian"),
    "sophia_g": (SOPHIA_KEYS, "step exp_avg hessian"),
    "adafactor_bv": (
        "lr min_dim_size_to_factor decay_rate decay_offset beta2_cap momentum momentum_dtype eps "
        "weight_decay clipping_threshold unscaled_wd foreach",
        "step exp_avg exp_avg_sq_r exp_avg_sq_c",
    ),
    "xadam": (
        "lr schedule warmup t_total b1 b2 e weight_decay_rate lr_ends max_grad_norm with_radam "
        "radam_th",
        "step next_m next_v",
    ),
    "adamw_scale": (
        "lr betas eps weight_decay amsgrad maximize foreach capturable differentiable fused",
        "step exp_avg exp_avg_sq max_exp_avg_sq",
    ),
    "prodigy": (
        "lr betas beta3 eps weight_decay d d0 d_max d_numerator d_coef k growth_rate decouple "
        "use_bias_correction safeguard_warmup fsdp_in_use",
        "step s p0 exp_avg exp_avg_sq",
    ),
}
# What each source keeps outside its groups, so that the constructor has to say it again.
UNSAVED = {"adafactor_bv": {"legacy": True}, "xadam": {"opt_type": "admax"}}


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("count", [int, lambda n: torch.tensor([float(n)])], ids=["int", "tensor"])
def test_a_checkpoint_without_our_extra_keys_continues(name, count):
    make = partial(OPTIMIZERS[name], **UNSAVED.get(name, {}))
    group_keys, state_keys = (keys.split() for keys in FORMATS[name])
    original = make(make_params())
    middle = train(original, range(5))
    saved = copy.deepcopy(original.state_dict())
    assert saved["state"][0].keys() == set(state_keys)
    saved["param_groups"] = [
        {key: saved["param_groups"][0][key] for key in ["params", *group_keys]}
    ]
    for index in range(len(middle)):
        saved["state"][index]["step"] = count(5)
    if name == "xadam":
        saved["state"]["global_step"] = 5
    resumed = make([torch.nn.Parameter(p) for p in middle])
    resumed.load_state_dict(saved)
    assert_equal(train(resumed, range(5, 10)), train(original, range(5, 10)))


def test_prodigy_loads_unflattened_state_and_tensor_valued_d():
    original = torch_ref.Prodigy(make_params(), d0=0.01)
    middle = train(original, range(5))
    saved = copy.deepcopy(original.state_dict())
    for key in ("s", "p0"):
        saved["state"][0][key] = saved["state"][0][key].reshape(5, 4)
    group = saved["param_groups"][0]
    group |= {k: torch.tensor(group[k], dtype=torch.float64) for k in ("d", "d_max", "d_numerator")}
    resumed = torch_ref.Prodigy([torch.nn.Parameter(p) for p in middle])
    resumed.load_state_dict(saved)
    assert_equal(train(resumed, range(5, 10)), train(original, range(5, 10)))


def test_sam_loads_the_original_s_checkpoint_and_a_plain_optimizer_s():
    make = partial(torch_ref.SAM, base_optimizer=torch.optim.AdamW, rho=0.3)
    expected = train(make(make_params()), range(3))
    original = make(make_params()).state_dict()
    original["state"] = {i: {"old_p": p.detach()} for i, p in enumerate(make_params())}
    for saved in (original, torch.optim.AdamW(make_params()).state_dict()):
        sam = make(make_params())
        sam.load_state_dict(saved)
        assert_equal(train(sam, range(3)), expected)
