"""Faults in the port of a transformers mixture of experts, and in its rotary positions."""

import pytest

from parity_tests import assert_models_match, compare_models

from ..ports.experts import port

pytestmark = pytest.mark.slow
LAYER = "model.layers.0"


def test_the_right_port_passes():
    assert assert_models_match(**port()).max_error < 1e-6


@pytest.mark.parametrize(
    ("fault", "module", "cause"),
    [
        ("halved", "", "0.5 gives JAX's result. This is in the router's auxiliary loss."),
        ("padding", "", "padding counted, and not masked out, gives JAX's result. This is in the"),
        ("unnormalised", f"{LAYER}.mlp.gate", "without renormalising the weights"),
        ("sigmoid", f"{LAYER}.mlp.gate", "a sigmoid of the router's logits"),
        ("top 3", f"{LAYER}.mlp.gate", "top 3 experts in place of the top 2"),
        ("stop", f"{LAYER}.mlp.gate", "gradient to the chosen experts' weights stopped"),
        ("swapped", f"{LAYER}.mlp.experts", "exchanging gate and up"),
        ("partial", f"{LAYER}.self_attn", "rotating 4 of each head's 8 features in place of 8"),
    ],
)
def test_the_cause_of_a_fault(fault, module, cause):
    report = compare_models(**port(fault, implementation="grouped_mm"))
    (finding,) = report.findings
    assert finding.module == module
    assert cause in finding.cause
    assert report.is_complete


def test_a_fault_in_a_loop_over_the_experts_is_not_taken_for_another_choice_of_them():
    """The port runs every expert, so PyTorch would match some of its values by choosing all."""
    (finding,) = compare_models(**port("relu")).findings
    assert finding.module == f"{LAYER}.mlp.experts.act_fn"
    assert "with relu in place of this silu" in finding.cause


@pytest.mark.parametrize("scaling", ["llama3", "yarn"])
def test_a_scaling_of_the_frequencies_that_the_port_lacks(scaling):
    (finding,) = compare_models(**port(scaling=scaling)).findings
    assert finding.module == "model.rotary_emb"
    assert "without the scaling of its rotary frequencies, at the base 10000," in finding.cause
