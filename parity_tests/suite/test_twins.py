"""The twins of torch.optim's optimizers and clipping, against PyTorch itself."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch

from benchmarks.porting_table import PORTS, errors
from optax_ext import torch_optim
from parity_tests import Case, assert_parity, compare
from parity_tests._optimizer import bowl, starting_point
from parity_tests._optimizer._stepping import OptaxRunner, Sides, TorchRunner
from parity_tests.pairs._common import defaults
from parity_tests.pairs.torch_optim import PAIRS
from parity_tests.suite.older_versions import muon_adjusts_by
from parity_tests.suite.one_side import trajectory
from parity_tests.suite.ours import assert_agrees

CLASSES = {
    name.lower(): getattr(torch.optim, name)
    for name in torch.optim.__all__
    if name.lower() in torch_optim.__all__
}
LEAVES = {"tall": (6, 4), "tiny": (2, 3)}
# What only chooses among PyTorch's kernels.
NO_EFFECT = {"params", "foreach", "fused", "capturable", "differentiable"}


@pytest.mark.parametrize("name", CLASSES)
def test_options_and_defaults_are_pytorchs(name):
    wanted = {key: value for key, value in defaults(CLASSES[name]).items() if key not in NO_EFFECT}
    wanted |= dict(
        learning_rate=wanted.pop("lr"), weight_decay_mask=None, mask=None, state_dtype=None
    )
    if "betas" in wanted:
        wanted["b1"], wanted["b2"] = wanted.pop("betas")
    if name == "adafactor":
        wanted["eps1"], wanted["eps2"] = wanted.pop("eps")
    if wanted.get("momentum") == 0:
        wanted["momentum"] = None
    if name in ("adafactor", "muon"):
        wanted["axis_name"] = None
    if name in ("adam", "adamw"):
        wanted["like_torchao"] = False
    assert defaults(getattr(torch_optim, name)) == wanted | {"pack": False}


def test_decay_that_drowns_the_gradient_is_chaotic_in_pytorch_itself():
    """This is why the pairs' cases with coupled decay have no tiny leaf."""

    def end(decay):
        rng = np.random.default_rng(0)
        start = starting_point({"tiny": (4, 4)}, rng)
        sides = Sides(lambda ps: torch.optim.NAdam(ps, 0.01, (0.8, 0.95), 1e-6, decay), None)
        *_, last = trajectory(TorchRunner, sides, start, bowl(start, rng), 400)
        return last["tiny"]

    assert np.abs(end(0.1) - end(math.nextafter(0.1, 1))).max() > 1e-7


@pytest.mark.skipif(not muon_adjusts_by("spectral_unclamped"), reason="it came with PyTorch 2.14")
def test_muon_with_the_unclamped_adjustment():
    case = Case("", {"adjust_lr_fn": "spectral_unclamped"})
    leaves = {"tall": (6, 4), "wide": (3, 5)}
    assert_agrees(PAIRS["torch_optim.muon"], case, steps=10, leaves=leaves)


@pytest.mark.real_compiler
def test_muon_rounds_to_bfloat16_where_pytorch_does():
    """`compare` lifts that rounding, so this steps each side as it is."""
    rng, sides = np.random.default_rng(0), Sides(torch.optim.Muon, torch_optim.muon())
    start = starting_point({"zero": (24, 17)}, rng)
    gradients = bowl(start, rng)
    theirs, ours = (
        np.array([x["zero"] for x in trajectory(runner, sides, start, gradients, 1)])
        for runner in (TorchRunner, OptaxRunner)
    )
    # A sum in another order may round the other way, but with no rounding no weight is equal.
    assert np.mean(np.isclose(ours, theirs, rtol=1e-9, atol=0)) > 0.5


def test_sgd_makes_its_buffer_on_the_first_step_with_momentum():
    def set_momentum(step, optimizer):
        optimizer.param_groups[0]["momentum"] = 0.9 if step % 6 >= 3 else 0.0

    assert_parity(
        lambda params: torch.optim.SGD(params, dampening=0.5),
        torch_optim.sgd(momentum=lambda t: jnp.where(t % 6 >= 3, 0.9, 0.0), dampening=0.5),
        torch_hook=set_momentum,
        leaves=LEAVES,
        steps=20,
        horizon=0,
    )


@pytest.mark.parametrize(("name", "options"), [("sgd", {"dampening": 0.5}), ("rmsprop", {})])
def test_zero_momentum_is_no_momentum(name, options):
    tx = getattr(torch_optim, name)(momentum=0, **options)
    assert_parity(
        lambda params: CLASSES[name](params, **options), tx, leaves=LEAVES, steps=20, horizon=0
    )


@pytest.mark.parametrize(
    ("dtype", "grad_dtype"), [("bfloat16", "bfloat16"), ("float32", "bfloat16")]
)
@pytest.mark.real_compiler
def test_adafactors_floor_follows_the_parameters_dtype(dtype, grad_dtype):
    theirs = torch.nn.Parameter(torch.zeros(3, dtype=getattr(torch, dtype)))
    theirs.grad = torch.full_like(theirs, 2**-10)  # Between the two machine epsilons.
    torch.optim.Adafactor([theirs]).step()
    tx, params = torch_optim.adafactor(), jnp.zeros(3, dtype)
    ours, _ = jax.jit(tx.update)(jnp.full(3, 2**-10, grad_dtype), tx.init(params), params)
    np.testing.assert_allclose(np.float32(ours), theirs.detach().float(), rtol=1e-2)


@pytest.mark.parametrize("norm_type", [2.0, 3.0, math.inf])
@pytest.mark.real_compiler
def test_clipping_treats_odd_gradients_as_pytorch_does(norm_type):
    update = jax.jit(torch_optim.clip_grad_norm(1.0, norm_type=norm_type).update)
    for odd in (0.0, math.nan, math.inf):
        grads = [np.float32([odd, 0.0]), np.float32([2.0 * bool(odd)])]
        params = [torch.zeros(g.shape, requires_grad=True) for g in grads]
        for p, g in zip(params, grads, strict=True):
            p.grad = torch.tensor(g)
        torch.nn.utils.clip_grad_norm_(params, 1.0, norm_type)
        for ours, p in zip(update(grads, optax.EmptyState())[0], params, strict=True):
            np.testing.assert_array_equal(ours, p.grad)


def test_a_mismatch_with_stock_optax_names_the_twin():
    report = compare(torch.optim.RMSprop, optax.rmsprop(1e-2), leaves=LEAVES, diagnose=False)
    assert not report.ok
    assert "optax_ext.torch_optim.rmsprop" in str(report)


def test_the_porting_table_measures_both_sides_and_names_the_true_cause():
    port = dataclasses.replace(PORTS["RMSprop"], leaves=LEAVES)
    stock, twin = errors(port, steps=10)
    assert stock > 0.5
    assert twin < 1e-9
    mended = dataclasses.replace(port, stock=optax.rmsprop(1e-2, decay=0.99, eps_in_sqrt=False))
    assert errors(mended, steps=10)[0] < 1e-9
    assert {port.kind.lower() for port in PORTS.values()} == set(CLASSES)
