"""`compare_models`: what it leaves alone, what it refuses, its notes and its update stage."""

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
from flax import linen, nnx
from torch import nn
from torch.utils.checkpoint import checkpoint

from optax_ext import torch_optim
from parity_tests import assert_models_match, compare_models
from parity_tests.__main__ import main
from parity_tests._model._notes import matmul_precision

from .ports import cnn, transformer

ODD_NAME = "<b>$\\frac$\x1b"
slow = pytest.mark.slow


def mlp(activation=jnp.tanh, *middle, **changes):
    """A two-layer network and its port. `middle` goes between PyTorch's layers."""
    torch.manual_seed(0)
    net = nn.Sequential()
    for name, module in (
        ("a", nn.Linear(3, 4)),
        (ODD_NAME, nn.Tanh()),
        *middle,
        ("b", nn.Linear(4, 2)),
    ):
        net.add_module(name, module)
    sizes = {"a": (3, 4), "b": (4, 2)}
    params = {k: {"kernel": np.ones(s, "f"), "bias": np.zeros(s[1], "f")} for k, s in sizes.items()}

    def jax_loss(p, x):
        hidden = activation(x @ p["a"]["kernel"] + p["a"]["bias"])
        return jnp.square(hidden @ p["b"]["kernel"] + p["b"]["bias"]).mean()

    rng = np.random.default_rng(0)
    batches = [scale * rng.normal(size=(5, 3)) for scale in (1, 3)]
    losses = dict(torch_loss=lambda net, x: net(x).square().mean(), jax_loss=jax_loss)
    return dict(torch_model=net, jax_model=params, batches=batches, **losses) | changes


class Does(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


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
    assert any("Dropout" in note and "0.2 in PyTorch" in note for note in report.notes)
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
    cpu, gpu = torch.device("cpu"), torch.device("cuda")
    assert list(matmul_precision(cpu, "cpu")) == []
    assert "JAX uses TF32" in next(matmul_precision(cpu, "gpu"))
    assert "PyTorch uses TF32 for convolutions" in next(matmul_precision(gpu, "cpu"))
    with jax.default_matmul_precision("highest"):
        assert list(matmul_precision(cpu, "tpu")) == []


def test_a_fault_that_only_a_later_batch_shows():
    arguments = mlp(batches=[np.ones((5, 3)), np.full((5, 3), 9.0)])
    right = arguments["jax_loss"]
    report = compare_models(**arguments | {"jax_loss": lambda p, x: right(p, x.clip(max=5))})
    assert (report.findings[0].module, report.trial) == ("a", "perturbed weights, batch 2")


def test_a_gradient_that_is_not_a_number_fails():
    report = compare_models(**mlp(lambda x: jnp.tanh(x) + jnp.sqrt(x - x)))
    (finding,) = report.findings
    assert (finding.stage, finding.kind, finding.cause) == ("backward", "Not finite", None)
    assert report.to_dict()["gradient_errors"]["a.weight"] is None


@pytest.mark.parametrize(
    "module",
    [
        Does(lambda x: x.float().mul_(2).div(2).type_as(x) + torch.zeros(4, dtype=torch.float32)),
        Does(lambda x: checkpoint(lambda y: y.float() * 1, x, use_reentrant=False)),
        Does(lambda x: x if torch.rand([]) < 2 else 0 * x),
        nn.Dropout(0.5, inplace=False),
    ],
)
def test_casts_checkpoints_and_idle_randomness_are_no_fault(module):
    assert assert_models_match(**mlp(jnp.tanh, ("extra", module))).max_error < 1e-14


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
        (lambda: mlp(lambda x: x.astype("bfloat16")), "bfloat16 at .*test_compare_models.py"),
        (lambda: mlp(jnp.tanh, ("c", Does(lambda x: x.half()))), "PyTorch model fixes its dtype"),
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


SGD, ADAMW = partial(torch.optim.SGD, lr=0.1), partial(torch.optim.AdamW, lr=1e-2)
CLIP, LOOP = optax.clip_by_global_norm(0.05), dict(accumulate=2, max_grad_norm=0.05, steps=4)


def test_clipping_and_accumulation_in_pytorchs_order_match():
    tx = optax.MultiSteps(optax.chain(CLIP, optax.sgd(0.1)), 2)
    report = assert_models_match(**mlp(make_torch=SGD, tx=tx, **LOOP))
    assert report.stages[-1] == "update"
    assert len(report.update_errors) == 4
    assert max(report.update_errors) < 2**-23  # MultiSteps accumulates in float32.


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (
            dict(make_torch=SGD, tx=optax.chain(CLIP, optax.MultiSteps(optax.sgd(0.1), 2)), **LOOP),
            "Clipping: JAX clips the gradient of each batch",
        ),
        pytest.param(dict(make_torch=ADAMW, tx=optax.adamw(1e-2)), "Weight decay", marks=slow),
        pytest.param(
            dict(make_torch=SGD, tx=optax.sgd(0.1), max_grad_norm=0.05), "JAX does not", marks=slow
        ),
        pytest.param(
            dict(make_torch=SGD, tx=optax.MultiSteps(optax.sgd(0.1), 2, False), accumulate=2),
            "JAX sums the gradients",
            marks=slow,
        ),
    ],
)
def test_a_fault_of_the_update_is_named(options, cause):
    (finding,) = compare_models(**mlp(**options)).findings
    assert finding.stage == "update"
    assert cause in finding.cause


@slow
def test_a_frozen_weight_that_jax_trains():
    arguments = mlp(make_torch=SGD, tx=optax.sgd(0.1))
    arguments["torch_model"].a.requires_grad_(False)
    (finding,) = compare_models(**arguments).findings
    assert (finding.stage, finding.kind, finding.module) == ("update", "Frozen weight", "a")
    tx = optax.selective_transform(optax.sgd(0.1), freeze_mask={"a": True, "b": False})
    assert_models_match(**arguments | {"tx": tx})


@slow
@pytest.mark.parametrize(
    "port", [transformer.scanned_port, transformer.linen_port, cnn.equinox_port]
)
def test_whole_training_steps_match(port):
    def make_torch(params):
        optimizer = ADAMW(params)
        return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    tx = torch_optim.adamw(optax.exponential_decay(1e-2, 1, 0.9))
    report = assert_models_match(**port(), make_torch=make_torch, tx=tx)
    assert len(report.update_errors) == 5


@slow
def test_a_fault_of_the_model_does_not_hide_one_of_the_optimizer():
    report = compare_models(**transformer.nnx_port("gelu"), make_torch=ADAMW, tx=optax.adamw(1e-2))
    assert [(x.stage, x.kind) for x in report.findings] == [
        ("forward", "Activation"),
        ("update", "Weight decay"),
    ]


def test_the_report_as_text_html_json_and_a_plot(tmp_path):
    with pytest.raises(AssertionError, match="JAX uses relu where PyTorch uses tanh") as raised:
        assert_models_match(**mlp(jax.nn.relu))
    report = compare_models(**mlp(jax.nn.relu))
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
    report.save_plot(tmp_path / "depth.svg")
    assert "1. Activation" in (tmp_path / "depth.svg").read_text()


def test_the_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "given", sys.modules[__name__])
    (tmp_path / "port.py").write_text(
        "from given import jax, mlp\nwrong, broken, lacking = mlp(jax.nn.relu), mlp(batches=[]), {}"
    )
    assert main(["check", "port.py:mlp", "--steps", "1"]) == 0
    assert "1 batch, float64" in capsys.readouterr().out
    assert main(["check", "port.py:wrong", "--json", "out.json", "--plot", "out.png"]) == 1
    assert "JAX uses relu" in capsys.readouterr().out
    assert json.loads((tmp_path / "out.json").read_text())["reports"][0]["ok"] is False
    assert (tmp_path / "out.png").stat().st_size
    for target, message in (
        (["port.py:broken"], "batches is empty"),
        (["port.py:lacking"], "must hold the arguments of compare_models"),
        (["port.py:wrong", "--dtype", "float32"], "--dtype is for optimizers"),
    ):
        assert main(["check", *target]) == 2
        assert message in capsys.readouterr().err


class Written(nn.Module):
    def forward(self, x):
        return 0.5 * x * (1 + torch.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)))


def waves(base):
    angles = np.arange(5)[:, None] * base ** -np.array([0, 0.5])
    return np.concatenate([np.sin(angles), np.cos(angles)], 1).astype("float32")


def normalised(x, eps):
    return x / jnp.sqrt((x * x).mean(-1, keepdims=True) + eps)


@slow
@pytest.mark.parametrize(
    ("module", "port", "cause"),
    [
        (Written(), partial(jax.nn.gelu, approximate=False), "JAX uses exact gelu"),
        (Does(torch.sigmoid), lambda x: x, "JAX leaves out this sigmoid"),
        (Does(lambda x: x + torch.tensor(waves(1e4))), lambda x: x + waves(1e3), "1000 in JAX"),
        (nn.RMSNorm(4, elementwise_affine=False), partial(normalised, eps=1e-6), "is 1.19209e-07"),
        (Does(lambda x: x / x.std(0)), lambda x: x / x.std(0), "divides the variance by n,"),
        (Does(lambda x: x.softmax(0)), jax.nn.softmax, "over axis 0, and JAX's over 1"),
        (Does(lambda x: x * x.detach()), lambda x: x * x, "JAX has no stop_gradient"),
        (Does(lambda x: nn.functional.relu6(6.5 * x)), lambda x: jax.nn.relu(6.5 * x), "uses relu"),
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


def test_a_difference_that_cannot_be_placed_still_fails(monkeypatch):
    monkeypatch.setattr("parity_tests._model._search.explain_forward", lambda *_: 1 / 0)
    report = compare_models(**mlp(jax.nn.relu))
    (finding,) = report.findings
    assert (finding.stage, finding.cause, report.is_complete) == ("forward", None, False)
    assert "the loss is" in finding.evidence
    assert "ZeroDivisionError" in report.notes[-1]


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


class Block(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.a, self.b, self.run = nn.Linear(3, 3), nn.Linear(3, 3), forward

    def forward(self, x):
        return self.run(self, x)


def block(theirs, ours, **changes):
    """Two dense layers, and how each side uses them."""
    torch.manual_seed(0)
    rngs = nnx.Rngs(0)
    net = nnx.Dict(a=nnx.Linear(3, 3, rngs=rngs), b=nnx.Linear(3, 3, rngs=rngs))
    return (
        mlp(
            torch_model=Block(theirs),
            jax_model=net,
            jax_loss=lambda m, x: jnp.square(ours(m, x)).mean(),
        )
        | changes
    )


@slow
def test_a_forgotten_residual_is_not_taken_for_an_activation():
    arguments = block(lambda m, x: m.b(x + m.a(x).relu()), lambda m, x: m.b(nnx.relu(m.a(x))))
    (finding,) = compare_models(**arguments).findings
    assert "leaves out the first term of this sum" in finding.cause


@slow
def test_a_cap_is_reached_with_huge_weights():
    def port(activation):
        arguments = block(
            lambda m, x: m.b(nn.functional.relu6(m.a(x))), lambda m, x: m.b(activation(m.a(x)))
        )
        return compare_models(**arguments | {"batches": arguments["batches"][:1]})

    assert port(nnx.relu6).ok
    assert "relu where PyTorch uses relu6" in port(nnx.relu).findings[0].cause


@slow
def test_clipping_that_these_steps_do_not_reach_is_still_a_finding():
    report = compare_models(**mlp(make_torch=SGD, tx=optax.sgd(0.1), max_grad_norm=500.0))
    assert [(x.stage, x.kind) for x in report.findings] == [("update", "Clipping")]
    assert "Clipping" in str(report)


@slow
def test_a_later_rate_is_a_finding_within_the_horizon_and_a_note_without_one():
    def make_torch(params):
        return (optimizer := SGD(params)), torch.optim.lr_scheduler.StepLR(optimizer, 30)

    arguments = mlp(make_torch=make_torch, tx=optax.sgd(0.1))
    assert "give its length as horizon" in " ".join(assert_models_match(**arguments).notes)
    assert compare_models(**arguments, horizon=25).ok
    assert [x.step for x in compare_models(**arguments, horizon=100).findings] == [31]


@slow
def test_a_constant_that_jax_trains_is_named():
    arguments = block(lambda m, x: m.b(m.a(x) + m.table), lambda m, x: m.b(m.a(x) + m.table[...]))
    arguments["torch_model"].register_buffer("table", torch.ones(3))
    arguments["jax_model"].table = nnx.Param(jnp.ones(3))
    (finding,) = compare_models(**arguments, make_torch=SGD, tx=optax.sgd(0.1)).findings
    assert "table is a constant in PyTorch, and tx moves it" in finding.cause


@slow
@pytest.mark.parametrize(
    ("changes", "text"),
    [
        (dict(jax_loss=lambda p, x: x.mean()), "jax_loss does not depend on the model"),
        (dict(batches=(np.ones((5, 3)), np.ones(5))), "seems to be one batch"),
        (dict(make_torch=SGD, tx={}), "tx an Optax transformation"),
        (dict(make_torch=lambda _: SGD([torch.ones(1)]), tx=optax.sgd(0.1)), "that it is given"),
        (dict(make_torch=SGD, tx=optax.sgd(0.1), accumulate=2, horizon=9), "in place of horizon"),
    ],
)
def test_a_slip_in_the_call_is_named(changes, text):
    with pytest.raises((TypeError, ValueError), match=text):
        compare_models(**mlp(**changes))


@slow
def test_another_route_is_not_blamed_when_a_later_cause_explains_everything():
    """Packed sequences hold other numbers than padded ones, and the faulty loss cannot vouch."""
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
