"""Which module a fault is laid to, and what is said of one that has no known cause."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from parity_tests import compare_models

from ..ports.small import block

ROWS = np.array([0, 1, 1, 3])


def one_finding(in_torch, in_jax):
    (finding,) = compare_models(**block(in_torch, in_jax)).findings
    return finding


def test_the_order_of_a_layers_input_is_its_callers_fault():
    def network(join, step):
        def forward(m, x):
            h = m.a(x)
            return m.b(join([h[:, :1] * h[:, 1:2], h[:, 1:] * h[:, :2]][::step], 1))

        return forward

    finding = one_finding(network(torch.cat, 1), network(jnp.concatenate, -1))
    assert (finding.module, finding.operation) == ("", "cat")
    assert "order (1, 0)" in finding.cause


@pytest.mark.parametrize(
    "prepare",
    [lambda h, x: h[jnp.argsort(x[:, 0])[:3]], lambda h, x: h[ROWS] * jax.nn.sigmoid(x[ROWS, :1])],
    ids=["other rows", "weighted rows"],
)
def test_so_are_the_rows_that_it_is_given(prepare):
    finding = one_finding(lambda m, x: m.b(m.a(x)[ROWS]), lambda m, x: m.b(prepare(m.a(x), x)))
    assert (finding.module, finding.operation, finding.cause) == ("", "getitem", None)


def test_a_scatter_that_overwrites_is_not_listed_as_one_that_adds():
    finding = one_finding(
        lambda m, x: m.b(x.index_add(0, torch.tensor(ROWS), m.a(x[:4]))),
        lambda m, x: m.b(x.at[ROWS].set(m.a(x[:4]))),
    )
    listed = " ".join(finding.jax_operations)
    assert "scatter" in listed
    assert "scatter-add" not in listed


def test_a_wrong_input_is_not_held_against_the_other_users_of_the_right_one():
    def in_torch(m, x):
        h = m.a(x).tanh()
        return m.b(h.cumsum(0)) + h.sin()

    def in_jax(m, x):
        h = jnp.tanh(m.a(x))
        return m.b((h + jnp.array([0.3, 0.0, -0.7])).cumsum(0)) + jnp.sin(h)

    assert one_finding(in_torch, in_jax).operation == "cumsum"


def test_a_routers_missing_factor_is_not_called_a_renormalisation():
    def in_torch(m, x):
        weights = m.a(x).softmax(-1).topk(2).values
        weights = weights / weights.sum(-1, keepdim=True) * 2.5
        return m.b(x) * weights[:, :1]

    def in_jax(m, x):
        weights = jax.lax.top_k(jax.nn.softmax(m.a(x)), 2)[0]
        return m.b(x) * (weights / weights.sum(-1, keepdims=True))[:, :1]

    assert "without this scaling" in one_finding(in_torch, in_jax).cause
