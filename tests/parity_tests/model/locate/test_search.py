"""Placing a fault in one layer, and naming its cause or none."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import linen, nnx
from torch import nn

from parity_tests import compare_models
from parity_tests._model._locate import Matching
from parity_tests._model._runs import ModelTrial

from ..ports.small import Does, block, mlp

slow = pytest.mark.slow


def test_a_fault_that_only_a_later_batch_shows():
    arguments = mlp(batches=[np.ones((5, 3)), np.full((5, 3), 9.0)])
    right = arguments["jax_loss"]
    report = compare_models(**arguments | {"jax_loss": lambda p, x: right(p, x.clip(max=5))})
    assert (report.findings[0].module, report.trial) == ("a", "perturbed weights, batch 2")


def test_a_gradient_that_is_not_a_number_fails():
    report = compare_models(**mlp(lambda x: jnp.tanh(x) + jnp.sqrt(x - x)))
    (finding,) = report.findings
    assert (finding.stage, finding.kind, finding.cause) == ("backward", "NaN", str(finding))
    assert report.to_dict()["gradient_errors"]["a.weight"] is None


class Written(nn.Module):
    def forward(self, x):
        return 0.5 * x * (1 + torch.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)))


def waves(base):
    angles = np.arange(5)[:, None] * base ** -np.array([0, 0.5])
    return np.concatenate([np.sin(angles), np.cos(angles)], 1).astype("float32")


def normalised(x, eps):
    return x / jnp.sqrt((x * x).mean(-1, keepdims=True) + eps)


@pytest.mark.parametrize(
    ("module", "port", "cause"),
    [
        (Written(), partial(jax.nn.gelu, approximate=False), "with exact gelu"),
        (Does(torch.sigmoid), lambda x: x, "without this sigmoid"),
        (Does(lambda x: x + torch.tensor(waves(1e4))), lambda x: x + waves(1e3), "base 1000 in"),
        (nn.RMSNorm(4, elementwise_affine=False), partial(normalised, eps=1e-6), "of 1.19209e-07"),
        (Does(lambda x: x / x.std(0)), lambda x: x / x.std(0), "correction=0"),
        (Does(lambda x: x.softmax(0)), jax.nn.softmax, "dim=1 in place of 0"),
        (Does(lambda x: x * x.detach()), lambda x: x * x, "without this detach"),
        (
            Does(lambda x: nn.functional.relu6(6.5 * x)),
            lambda x: jax.nn.relu(6.5 * x),
            "with relu in",
        ),
    ],
)
def test_the_cause_in_one_layer(module, port, cause):
    (finding,) = compare_models(**mlp(lambda x: port(jnp.tanh(x)), ("c", module))).findings
    assert finding.module == "c"
    assert cause in finding.cause


@slow
def test_a_fault_is_found_behind_weights_that_start_at_zero():
    arguments = mlp(lambda x: 2 * jnp.tanh(x))
    nn.init.zeros_(arguments["torch_model"].b.weight)
    (finding,) = compare_models(**arguments).findings
    assert (finding.stage, finding.module) == ("forward", "b")
    assert "by 2" in finding.cause


@slow
def test_a_forgotten_residual_is_not_taken_for_an_activation():
    arguments = block(lambda m, x: m.b(x + m.a(x).relu()), lambda m, x: m.b(nnx.relu(m.a(x))))
    (finding,) = compare_models(**arguments).findings
    assert "without the first term of this sum" in finding.cause


@slow
def test_a_cap_is_reached_with_huge_weights():
    def port(activation):
        arguments = block(
            lambda m, x: m.b(nn.functional.relu6(m.a(x))), lambda m, x: m.b(activation(m.a(x)))
        )
        return compare_models(**arguments | {"batches": arguments["batches"][:1]})

    assert port(nnx.relu6).ok
    assert "relu in place of this relu6" in port(nnx.relu).findings[0].cause


@slow
def test_another_route_is_not_blamed_when_a_later_cause_explains_everything():
    """Packed sequences hold other numbers than padded ones, and a faulty loss clears nothing."""
    x, lengths = np.random.default_rng(0).normal(size=(3, 5, 4)), np.array([3, 5, 5])
    labels = np.where(np.arange(5) < lengths[:, None], 1, -100)
    torch.manual_seed(0)
    net = nn.ModuleDict({"gru": nn.GRU(4, 5, batch_first=True), "out": nn.Linear(5, 3)})

    def torch_loss(net, x):
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=False)
        hidden, _ = nn.utils.rnn.pad_packed_sequence(net.gru(packed)[0], True)
        return nn.functional.cross_entropy(net.out(hidden).mT, torch.tensor(labels))

    class Port(linen.Module):
        def setup(self):
            self.gru, self.out = linen.RNN(linen.GRUCell(5)), linen.Dense(3)

        def __call__(self, x):
            return (-jax.nn.log_softmax(self.out(self.gru(x)))[..., 1] * (labels > 0)).mean()

    params = jax.eval_shape(Port().init, jax.random.key(0), x)
    report = compare_models(net, params, [x], torch_loss=torch_loss, jax_loss=Port().apply)
    assert [finding.kind for finding in report.findings] == ["Loss"]


def test_a_difference_that_cannot_be_placed_still_fails(monkeypatch):
    monkeypatch.setattr(Matching, "is_suspect", lambda *_: False)
    monkeypatch.setattr(Matching, "gradient_suspects", [])
    report = compare_models(**mlp(jax.nn.relu))
    (finding,) = report.findings
    assert (finding.stage, finding.cause, report.is_complete) == ("forward", None, False)
    assert "the loss is" in finding.evidence


def test_a_model_that_raises_with_a_cause_in_place_keeps_its_finding():
    def checks_its_range(x):  # Only a tanh keeps the second batch within it.
        return x * (1 / int(x.abs().max() < 100))

    batches = [np.random.default_rng(0).normal(size=(5, 3)) * scale for scale in (1, 1e4)]
    report = compare_models(**mlp(jax.nn.relu, ("c", Does(checks_its_range)), batches=batches))
    (finding,) = report.findings
    assert "with relu in place of this tanh" in finding.cause
    assert not report.is_complete
    assert "ZeroDivisionError" in report.notes[-1]


def test_a_bug_in_a_cause_is_not_hidden(monkeypatch):
    monkeypatch.setattr("parity_tests._model._explain._causes._layers.CAUSES", [lambda _: 1 / 0])
    with pytest.raises(ZeroDivisionError):
        compare_models(**mlp(jax.nn.relu))


@slow
@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.group_norm(x, 2),
        lambda x: torch.embedding(x, torch.arange(5).flip(0)) ** 2,
        lambda x: (x * torch.polar(torch.ones(5, 4), torch.arange(20.0).view(5, 4))).real,
        lambda x: x.sin() + torch.eye(5, 4).to_sparse(),
        lambda x: x.sin() * x.sum().softmax(0),
        lambda x: nn.functional.layer_norm(x, (4,), eps=torch.tensor(1e-3)),
        lambda x: torch.cat([x.sin(), x[:0] * torch.ones(0, 4)]),
    ],
)
def test_a_call_in_a_form_that_no_cause_reads_is_still_placed(function):
    report = compare_models(**mlp(jnp.tanh, ("c", Does(function))))
    assert report.findings[0].module == "c"


@slow
def test_a_gradient_that_is_wrong_from_the_loss_on():
    def jax_loss(p, x):
        loss = mlp()["jax_loss"](p, x)
        return 0.7 * loss + jax.lax.stop_gradient(0.3 * loss)

    (finding,) = compare_models(**mlp(jax_loss=jax_loss)).findings
    assert (finding.stage, finding.cause) == ("backward", None)


def test_a_large_model_gets_few_runs_and_the_promising_variants_first(monkeypatch):
    monkeypatch.setattr("parity_tests._model._explain._budget._LEAST_WORK", 0)
    runs, run_torch = [], ModelTrial.run_torch
    monkeypatch.setattr(
        ModelTrial, "run_torch", lambda *x, **k: runs.append(1) or run_torch(*x, **k)
    )
    (finding,) = compare_models(**mlp(jax.nn.softplus)).findings
    assert "softplus in place of this tanh" in finding.cause
    runs.clear()
    (finding,) = compare_models(**mlp(jnp.sin)).findings
    assert finding.cause is None
    assert len(runs) < 35  # With no limit, it takes over 50.
