"""The parts of the config factory that only PyTorch has: classes, groups and the scheduler."""

import io
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import torch_ref
from tests.torch_ref.problem import train

CLASSES = {
    "adamw": torch.optim.AdamW,
    "adamw_scale": torch_ref.AdamWScale,
    "lion": torch_ref.Lion,
    "sophia": torch_ref.Sophia,
    "sophia_g": torch_ref.SophiaG,
    "sam_adamw": torch_ref.SAM,
    "prodigy": torch_ref.Prodigy,
    "adafactor_bv": torch_ref.AdafactorBigVision,
    "xadam": torch_ref.XAdam,
}


def first_group(**config):
    return torch_ref.get_optimizer(nn.Linear(2, 2), config).param_groups[0]


@pytest.mark.parametrize("name", CLASSES)
def test_each_name_builds_its_class_with_two_groups(name):
    names = ["kernel", "vector", "bias_table", "LayerNorm_scale", "frozen"]
    model = nn.ParameterDict({n: torch.ones(2 if n == "vector" else (2, 2)) for n in names})
    model["frozen"].requires_grad_(False)
    config = SimpleNamespace(Optimizer=name.upper(), LEARNING_RATE="1e-2", weight_decay=0.2, x=1)
    optimizer = torch_ref.get_optimizer(model, config)
    assert type(optimizer) is CLASSES[name]
    path = {param: name for name, param in model.items()}
    key = "weight_decay_rate" if name == "xadam" else "weight_decay"
    assert [(g[key], {path[p] for p in g["params"]}) for g in optimizer.param_groups] == [
        (0.2, {"kernel"}),
        (0.0, {"vector", "bias_table", "LayerNorm_scale"}),
    ]


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (dict(optimizer="lion", learning_rate=None), dict(lr=1e-4, betas=(0.9, 0.99))),
        (dict(optimizer="lion", learning_rate=1, beta2="0.5"), dict(lr=0.3, betas=(0.9, 0.5))),
        (dict(optimizer="adamw", beta1=0), dict(lr=1e-3, betas=(0, 0.999), weight_decay=0.01)),
        (dict(optimizer="adafactor_bv", eps="1e-9"), dict(eps=1e-9)),
        (dict(optimizer="xadam", learning_rate=1, eps=0.1, beta1=0.5), dict(e=0.1, b1=0.5)),
        (dict(optimizer="sophia_g", optimizer_kwargs={"Batch_Size": "64"}), dict(bs=64, rho=0.04)),
        (
            dict(
                optimizer="xadam",
                learning_rate=1,
                eps=1,
                optimizer_kwargs=dict(eps=0, betas=["0.5", 0.6]),
            ),
            dict(e=0, b1=0.5, b2=0.6),
        ),
        (
            dict(optimizer="prodigy", optimizer_kwargs=SimpleNamespace(b3=0.5, decouple="False")),
            dict(beta3=0.5, decouple=False),
        ),
        (
            dict(
                optimizer="sam_adamw", optimizer_kwargs=dict(rho=2, adaptive="true", amsgrad=True)
            ),
            dict(rho=2, adaptive=True, amsgrad=True),
        ),
    ],
)
def test_keys_reach_the_group(config, expected):
    group = first_group(**config)
    assert {key: group[key] for key in expected} == expected


def test_one_option_under_two_spellings_is_refused():
    with pytest.raises(ValueError, match=r"must set beta3 once, got 0\.5 and 0\.6"):
        first_group(optimizer="prodigy", optimizer_kwargs={"b3": 0.5, "beta3": 0.6})


def test_a_frozen_model_is_refused():
    with pytest.raises(ValueError, match="model must have a parameter that requires gradients"):
        torch_ref.get_optimizer(nn.Linear(2, 2).requires_grad_(False), {"optimizer": "lion"})


@pytest.mark.parametrize("name", ["adamw", "sam_adamw"])
def test_adamw_stays_finite_in_float16(name):
    optimizer = torch_ref.get_optimizer(nn.Linear(2, 2).half(), {"optimizer": name})
    end = train(optimizer, range(2), lambda p, step: torch.full_like(p, 300.0 * step))
    assert all(p.isfinite().all() for p in end)
    assert {state["exp_avg_sq"].dtype for state in optimizer.state.values()} == {torch.float32}


def test_the_scheduler_resumes_with_weights_only():
    config = dict(optimizer="lion", lr_scheduler="polynomial", warmup_steps=2, total_steps=9)

    def build():
        optimizer = torch_ref.get_optimizer(nn.Linear(2, 2), config)
        return optimizer, torch_ref.get_scheduler(optimizer, config)

    def rates(optimizer, scheduler):
        for _ in range(4):
            yield optimizer.param_groups[0]["lr"]
            optimizer.step()
            scheduler.step()

    original, resumed, file = build(), build(), io.BytesIO()
    early = list(rates(*original))
    torch.save([part.state_dict() for part in original], file)
    file.seek(0)
    for part, saved in zip(resumed, torch.load(file, weights_only=True), strict=True):
        part.load_state_dict(saved)
    assert list(rates(*resumed)) == list(rates(*original)) != early


def test_muon_is_pytorchs_muon_for_matrices_and_adamw_for_the_rest():
    def network():
        torch.manual_seed(0)
        return nn.ModuleDict({"dense": nn.Linear(3, 2), "conv": nn.Conv1d(2, 2, 2)})

    def advance(model, *optimizers):
        for param in model.parameters():
            param.grad = param.detach().cos()
        for optimizer in optimizers:
            optimizer.step()

    config = dict(optimizer="muon", lr=0.02, momentum=0.8, betas=[0.5, 0.6])
    ours, theirs = network(), network()
    biases = {"params": [theirs.dense.bias, theirs.conv.bias], "weight_decay": 0}
    expected = (
        torch.optim.Muon([theirs.dense.weight], 0.02, momentum=0.8),
        torch.optim.AdamW([{"params": theirs.conv.weight}, biases], 0.02, (0.5, 0.6), 1e-8, 0.1),
    )
    saved = torch_ref.get_optimizer(ours, config).state_dict()
    for _ in range(3):  # Each step is taken by a new optimizer, from the last one's state.
        optimizer = torch_ref.get_optimizer(ours, config)
        optimizer.load_state_dict(saved)
        advance(ours, optimizer)
        advance(theirs, *expected)
        saved = optimizer.state_dict()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
