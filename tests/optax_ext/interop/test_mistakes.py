"""The usual mistakes of a move by hand. Each is large, and `to_optax` does not make it."""

import jax
import pytest
import torch

import torch_ref
from optax_ext import interop
from tests.optax_ext.interop import network as net
from tests.optax_ext.interop import small

pytestmark = pytest.mark.usefixtures("x64")


def adafactor(params):
    return torch_ref.AdafactorBigVision(params, 0.01, min_dim_size_to_factor=2)


def adamw(params):
    return torch.optim.AdamW(params, 0.01)


def fresh_state(run):
    return run.tx.init(run.params)


def moments_not_transposed(run):
    return jax.tree.map(lambda x: x.T, run.opt_state)


def count_not_copied(run):
    return run.opt_state._replace(count=0 * run.opt_state.count)


def rows_for_columns(run):
    state = run.opt_state
    return state._replace(
        v_row=jax.tree.map(lambda x: x.T, state.v_col),
        v_col=jax.tree.map(lambda x: x.T, state.v_row),
    )


@pytest.mark.parametrize(
    ("make", "mistake"),
    [
        (adamw, fresh_state),
        (adamw, moments_not_transposed),
        (adamw, count_not_copied),
        (adafactor, rows_for_columns),
    ],
)
def test_the_mistake_shows_and_is_not_made(make, mistake):
    model = small.linear()
    optimizer = make(model.parameters())
    small.train(model, optimizer, None, range(30))
    run, start = (
        interop.to_optax(model, optimizer, like=small.like(), trial=False),
        net.weights(model),
    )
    small.train(model, optimizer, None, range(30, 60))

    def error(state):
        params, _ = small.go_on(run, range(30, 60), state)
        found = {"weight": params["kernel"].T, "bias": params["bias"]}
        return net.error(found, net.weights(model), start)

    assert error(run.opt_state) < 1e-12
    assert error(mistake(run)) > 0.02


def test_state_follows_the_parameter_and_not_its_number_in_the_state_dict():
    model = torch.nn.Sequential(small.linear(seed=1), small.linear(seed=2))
    optimizer = adamw([{"params": layer.parameters()} for layer in reversed(model)])
    small.train(model, optimizer, None, range(3))
    mu = interop.to_optax(model, optimizer).opt_state.mu
    by_number = optimizer.state_dict()["state"]
    assert mu["1.weight"].tolist() == by_number[0]["exp_avg"].tolist()
    assert mu["0.weight"].tolist() == by_number[2]["exp_avg"].tolist()


def test_tied_weights_are_one_leaf_or_a_refusal_that_names_them():
    model = net.TorchNet()
    optimizer = adamw(model.parameters())
    assert "head.weight" not in interop.to_optax(model, optimizer).params
    untied = net.nnx.to_pure_dict(net.abstract()[1]) | small.shapes(head={"kernel": (4, 7)})
    text = small.refusal(lambda: interop.to_optax(model, optimizer, like=untied), model, optimizer)
    assert "embed.weight and head.weight are tied" in text
    assert "head.kernel" in text


@pytest.mark.parametrize("in_optimizer", [True, False])
def test_a_frozen_parameter_neither_moves_nor_decays_nor_has_state(in_optimizer):
    model = small.linear()
    model.weight.requires_grad_(not in_optimizer)
    optimizer = adamw(model.parameters() if in_optimizer else [model.bias])
    small.train(model, optimizer, None, range(3))
    run = interop.to_optax(model, optimizer, like=small.like(), trial=False)
    assert all(x.ndim < 2 for x in jax.tree.leaves(run.opt_state))
    assert small.drift(run, model, optimizer, None, range(3, 9)) < 1e-12
