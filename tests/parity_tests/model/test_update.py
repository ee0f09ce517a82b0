"""The update stage: both optimizers, PyTorch's loop, and whole training steps."""

from functools import partial

import jax
import jax.numpy as jnp
import optax
import pytest
import torch
from flax import nnx

import optax_ext
import torch_ref
from optax_ext import torch_optim
from parity_tests import assert_models_match, compare_models

from .ports import cnn, recurrent, transformer
from .ports.small import block, mlp

slow = pytest.mark.slow


SGD, ADAMW = partial(torch.optim.SGD, lr=0.1), partial(torch.optim.AdamW, lr=1e-2)


CLIP, LOOP = optax.clip_by_global_norm(0.05), dict(accumulate=2, max_grad_norm=0.05, steps=4)


def test_clipping_and_accumulation_in_pytorchs_order_match():
    tx = optax.MultiSteps(optax.chain(CLIP, optax.sgd(0.1)), 2)
    report = assert_models_match(**mlp(make_torch=SGD, tx=tx, **LOOP))
    assert report.stages[-1] == "update"
    assert len(report.update_errors) == 4
    assert max(report.update_errors) < 2**-23  # MultiSteps accumulates in float32.


@slow
@pytest.mark.parametrize(
    ("options", "cause"),
    [  # The guide's own example has clipping outside MultiSteps.
        (dict(make_torch=ADAMW, tx=optax.adamw(1e-2)), "Weight decay"),
        (dict(make_torch=SGD, tx=optax.sgd(0.1), max_grad_norm=0.05), "JAX does not"),
        (
            dict(make_torch=SGD, tx=optax.MultiSteps(optax.sgd(0.1), 2, False), accumulate=2),
            "JAX sums the gradients",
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


@slow
def test_clipping_that_these_steps_do_not_reach_is_still_a_finding():
    report = compare_models(**mlp(make_torch=SGD, tx=optax.sgd(0.1), max_grad_norm=500.0))
    assert [(x.stage, x.kind) for x in report.findings] == [("update", "Clipping")]
    assert "Clipping" in str(report)


def accumulating(tx, every):
    return dict(tx=optax.MultiSteps(tx, every) if every > 1 else tx, accumulate=every)


@slow
@pytest.mark.parametrize(("accumulate", "drop"), [(1, 10), (2, 10), (3, 5000)])
def test_a_later_rate_is_a_finding_unless_the_horizon_ends_before_it(accumulate, drop):
    def check(tx, **options):
        return compare_models(**mlp(make_torch=make, **accumulating(tx, accumulate)), **options)

    def make(params):
        return (optimizer := SGD(params)), torch.optim.lr_scheduler.MultiStepLR(optimizer, [drop])

    (finding,) = check(optax.sgd(0.1)).findings
    assert (finding.stage, finding.kind, finding.step) == ("update", "Schedule", drop + 1)
    assert check(optax.sgd(0.1), horizon=drop).ok
    assert check(optax.sgd(optax.piecewise_constant_schedule(0.1, {drop: 0.1})), horizon=9000).ok


@slow
def test_a_later_rate_is_found_beside_a_recurrent_cells_two_biases():
    def make(params):
        return (optimizer := SGD(params)), torch.optim.lr_scheduler.StepLR(optimizer, 30)

    report = compare_models(**recurrent.nnx_port(), make_torch=make, tx=optax.sgd(0.1), horizon=50)
    assert [(x.kind, x.step) for x in report.findings] == [("Schedule", 31)]


@slow
@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_hook_sets_options_before_each_step_of_the_optimizer(accumulate):
    def hook(step, optimizer):
        optimizer.param_groups[0]["lr"] = 0.1 / (1 + step)

    def check(rate):
        options = accumulating(optax.sgd(rate), accumulate)
        return compare_models(**mlp(make_torch=SGD, torch_hook=hook, horizon=100, **options))

    assert max(check(lambda t: 0.1 / (1 + t)).update_errors) < 1e-6
    (finding,) = check(lambda t: 0.1 / (1 + jnp.minimum(t, 50))).findings
    assert (finding.kind, finding.step) == ("Schedule", 52)


@slow
def test_a_clipping_norm_that_counts_frozen_weights_is_named():
    def frozen(tx):
        return optax.selective_transform(tx, freeze_mask={"a": True, "b": False})

    arguments = mlp(make_torch=SGD, max_grad_norm=0.05, horizon=0)
    arguments["torch_model"].a.requires_grad_(False)
    (finding,) = compare_models(**arguments, tx=optax.chain(CLIP, frozen(optax.sgd(0.1)))).findings
    assert finding.cause.startswith("Clipping: tx counts the gradients of frozen weights")
    assert_models_match(**arguments, tx=frozen(optax.chain(CLIP, optax.sgd(0.1))))


@slow
def test_whole_steps_of_an_optimizer_that_rounds_are_lifted():
    make_torch = partial(torch_ref.AdafactorBigVision, lr=1e-2)
    report = assert_models_match(**mlp(make_torch=make_torch, tx=optax_ext.adafactor_bv(1e-2)))
    assert max(report.update_errors) < 1e-9


@slow
def test_a_constant_that_jax_trains_is_named():
    arguments = block(lambda m, x: m.b(m.a(x) + m.table), lambda m, x: m.b(m.a(x) + m.table[...]))
    arguments["torch_model"].register_buffer("table", torch.ones(3))
    arguments["jax_model"].table = nnx.Param(jnp.ones(3))
    (finding,) = compare_models(**arguments, make_torch=SGD, tx=optax.sgd(0.1)).findings
    assert "table is a constant in PyTorch, and tx moves it" in finding.cause


@slow
@pytest.mark.parametrize("accumulate", [1, 2])
def test_an_unused_parameter_is_not_decayed(accumulate):
    arguments = block(lambda m, x: m.a(x), lambda m, x: m.a(x), accumulate=accumulate, steps=4)

    def check(tx):
        tx = accumulating(tx, accumulate)["tx"]
        return compare_models(**arguments, make_torch=partial(ADAMW, weight_decay=0.1), tx=tx)

    def only_a(params):
        return jax.tree.map_with_path(lambda path, _: path[0].key == "a", params)

    tx = torch_optim.adamw(1e-2, weight_decay=0.1)
    (finding,) = check(tx).findings
    assert finding.module == "b"
    assert "has no gradient on some batch" in finding.cause
    assert check(optax.masked(tx, only_a)).ok


@slow
def test_a_hook_on_a_gradient_counts_in_training():
    arguments = mlp(make_torch=SGD, tx=optax.sgd(0.1), steps=2)
    arguments["torch_model"].a.bias.register_hook(lambda gradient: gradient / 2)
    plain = arguments["jax_loss"]

    def jax_loss(p, x):
        bias = (p["a"]["bias"] + jax.lax.stop_gradient(p["a"]["bias"])) / 2
        return plain(p | {"a": p["a"] | {"bias": bias}}, x)

    assert max(assert_models_match(**arguments | {"jax_loss": jax_loss}).update_errors) < 1e-9
