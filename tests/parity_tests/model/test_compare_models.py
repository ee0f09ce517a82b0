"""`compare_models`: what it leaves alone, what it refuses, its notes and its report."""

import copy
import json
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from torch import nn

from parity_tests import assert_models_match, compare_models
from parity_tests.__main__ import main
from parity_tests._model._notes import matmul_precision
from parity_tests._model._torch._torch_side import tf32_uses

from .ports import cnn
from .ports.small import ODD_NAME, Does, mlp

slow = pytest.mark.slow


SGD = partial(torch.optim.SGD, lr=0.1)


def test_the_models_the_random_state_and_the_settings_are_left_alone():
    arguments = cnn.nnx_port("padding")
    arguments["jax_model"] = model = cnn.NnxNet(("padding",), nnx.Rngs(0))
    net = arguments["torch_model"]
    before = copy.deepcopy(net.state_dict()), jax.tree.leaves(nnx.state(model))
    state, settings = torch.get_rng_state(), dict(jax.config.values)
    with torch.no_grad():
        report = compare_models(**arguments)
    assert [finding.module for finding in report.findings] == ["conv1"]
    torch.testing.assert_close(net.state_dict(), before[0], rtol=0, atol=0)
    assert all(p.grad is None for p in net.parameters())
    assert all(a is b for a, b in zip(jax.tree.leaves(nnx.state(model)), before[1], strict=True))
    assert (model.drop.rate, net.drop.p, net.training) == (0.2, 0.2, True)
    assert torch.equal(torch.get_rng_state(), state)
    assert (torch.get_default_dtype(), dict(jax.config.values)) == (torch.float32, settings)
    assert report.stages == ["forward", "backward", "buffers"]
    assert any("biased variance in bn" in note for note in report.notes)


def test_statistics_that_the_loss_does_not_return_are_said_to_be_unchecked():
    arguments = cnn.linen_port("momentum default")
    report = compare_models(**arguments | {"jax_loss": lambda *x: arguments["jax_loss"](*x)[0]})
    assert report.stages == ["forward", "backward"]
    assert any("PyTorch updates bn.running_mean" in note for note in report.notes)


def test_another_initialisation_is_a_note():
    ids = np.arange(50)
    report = assert_models_match(
        nn.Embedding(50, 64),
        nnx.Embed(50, 64, rngs=nnx.Rngs(0)),
        [ids],
        torch_loss=lambda model, ids: model(ids).sin().mean(),
        jax_loss=lambda model, ids: jnp.sin(model(ids)).mean(),
    )
    (note,) = report.notes
    assert note.startswith("Initialisation")
    assert ", 0.12" in note


def test_reduced_precision_on_an_accelerator_is_a_note():
    cpu, gpu = (tf32_uses(torch.device(name)) for name in ("cpu", "cuda"))
    assert list(matmul_precision(cpu, "cpu")) == []
    assert "JAX uses TF32" in next(matmul_precision(cpu, "gpu"))
    assert "PyTorch uses TF32 for convolutions" in next(matmul_precision(gpu, "cpu"))
    with jax.default_matmul_precision("highest"):
        assert list(matmul_precision(cpu, "tpu")) == []


def test_a_whole_list_is_read_and_the_end_of_a_stream_is_noted():
    arguments = mlp(batches=[np.ones((5, 3))] * 6 + [np.full((5, 3), 99.0)])
    right = arguments["jax_loss"]
    arguments["jax_loss"] = lambda p, x: right(p, x.clip(max=50))
    assert compare_models(**arguments).trial == "perturbed weights, batch 7"
    report = assert_models_match(**arguments | {"batches": iter(arguments["batches"])})
    assert report.notes[-1].startswith("No batch after number 5 was read")


def test_progress_is_shown_only_in_a_terminal(monkeypatch, capsys):
    compare_models(**mlp(steps=1))
    assert not capsys.readouterr().err
    monkeypatch.setenv("FORCE_COLOR", "1")  # Rich then takes any stream for a terminal.
    monkeypatch.setenv("TERM", "xterm")
    compare_models(**mlp(steps=1))
    assert "comparing on" in capsys.readouterr().err


def noisy(x):
    return jnp.tanh(x) * jax.random.bernoulli(jax.random.key(0), 0.5, x.shape)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda: mlp(jax_model={"a": {"kernel": np.ones((3, 4))}}), "a.bias matches no leaf"),
        (lambda: mlp(jax_model="model"), "must be an NNX module"),
        (lambda: mlp(jax_model=cnn.LinenNet(())), "give its variables"),
        (lambda: mlp(torch_model={}), "must be a torch.nn.Module"),
        (lambda: mlp(torch_loss=lambda net, x: net(x)), r"torch_loss must .* shape \(5, 2\)"),
        (lambda: mlp(jax_loss=lambda p, x: x), r"jax_loss must .* shape \(5, 3\)"),
        (lambda: mlp(torch_loss=lambda net, x: x.sum()), "use its first argument"),
        (lambda: mlp(torch_loss=lambda net, x: net(x).sum() / 0), "not finite"),
        (lambda: mlp(lambda x: x if x.sum() > 0 else -x), "can trace, .* at .*test_compare_models"),
        (lambda: mlp(noisy), "jax_loss depends on random numbers, drawn at .*test_compare_models"),
        (lambda: mlp(jnp.tanh, ("c", Does(lambda x: x + torch.randn_like(x)))), "from randn_like"),
        (lambda: mlp(batches=[]), "batches is empty"),
        (lambda: mlp(batches=np.ones((5, 3))), "put a single one in a list"),
        (lambda: mlp(tx=optax.sgd(0.1)), "go together"),
        (lambda: mlp(accumulate=2), "need make_torch"),
        (lambda: mlp(steps=0), "steps must be"),
    ],
)
def test_what_cannot_run_says_what_to_change(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        compare_models(**arguments())
    assert torch.get_default_dtype() == torch.float32


def test_the_report_as_text_html_and_json(tmp_path):
    arguments = mlp(jax.nn.relu, steps=1)
    with pytest.raises(AssertionError, match="with relu in place of this tanh") as raised:
        assert_models_match(**arguments)
    report = compare_models(**arguments)
    (finding,) = report.findings
    assert (finding.module, finding.operation, bool(report)) == (ODD_NAME, "tanh", False)
    assert str(raised.value) == str(report)
    assert "\x1b" not in str(report)
    assert "&lt;b&gt;" in report._repr_html_()
    assert "<b>" not in report._repr_html_()
    report.save_json(tmp_path / "report.json")
    saved = json.loads((tmp_path / "report.json").read_text())
    assert (saved["ok"], saved["findings"][0]["stage"]) == (False, "forward")
    assert saved["findings"][0]["cause"] == finding.cause


def test_the_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "given", sys.modules[__name__])
    (tmp_path / "port.py").write_text(
        "from given import jax, mlp\nwrong, broken, lacking = mlp(jax.nn.relu), mlp(batches=[]), {}"
    )
    assert main(["check", "port.py:mlp", "--steps", "1"]) == 0
    assert "1 batch, float64" in capsys.readouterr().out
    assert main(["check", "port.py:wrong", "--json", "out.json", "--plot", "out.svg"]) == 1
    assert "with relu in place" in capsys.readouterr().out
    assert json.loads((tmp_path / "out.json").read_text())["reports"][0]["ok"] is False
    assert "1. Activation" in (tmp_path / "out.svg").read_text()
    for target, message in (
        (["port.py:broken"], "batches is empty"),
        (["port.py:lacking"], "must hold the arguments of compare_models"),
        (["port.py:wrong", "--dtype", "float32"], "--dtype is for optimizers"),
    ):
        assert main(["check", *target]) == 2
        assert message in capsys.readouterr().err


@slow
def test_a_loss_that_holds_a_gradient():
    def torch_loss(net, x):
        (slope,) = torch.autograd.grad(
            net(x.requires_grad_()).square().mean(), x, create_graph=True
        )
        return slope.square().sum()

    def jax_loss(p, x, through=lambda slope: slope):
        return jnp.square(through(jax.grad(mlp()["jax_loss"], 1)(p, x))).sum()

    def weaker(slope):  # The same values, with nine tenths of their gradient.
        return 0.9 * slope + 0.1 * jax.lax.stop_gradient(slope)

    assert_models_match(**mlp(torch_loss=torch_loss, jax_loss=jax_loss))
    assert not compare_models(
        **mlp(torch_loss=torch_loss, jax_loss=partial(jax_loss, through=weaker))
    )


@slow
@pytest.mark.parametrize(
    ("changes", "text"),
    [
        (dict(jax_loss=lambda p, x: x.mean()), "jax_loss does not depend on the model"),
        (dict(batches=(np.ones((5, 3)), np.ones(5))), "seems to be one batch"),
        (dict(make_torch=SGD, tx={}), "tx must be an Optax transformation"),
        (dict(make_torch=lambda _: SGD([torch.ones(1)]), tx=optax.sgd(0.1)), "that it is given"),
        (dict(torch_hook=print), "torch_hook, .* need make_torch"),
    ],
)
def test_a_slip_in_the_call_is_named(changes, text):
    with pytest.raises((TypeError, ValueError), match=text):
        compare_models(**mlp(**changes))
