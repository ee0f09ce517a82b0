"""SOAP against the recorded run of its source, and against pytorch_optimizer's."""

from functools import partial

import pytest
import pytorch_optimizer

import optax_ext
import torch_ref
from parity_tests import compare
from parity_tests._optimizer._stepping import OptaxRunner, Sides, TorchRunner
from parity_tests._report import Kind
from parity_tests.suite.matrix_runs import replay_error
from parity_tests.suite.ours import assert_ok

SQUARE = {"square": (6, 6), "bias": (4,)}
LEAVES = SQUARE | {"tall": (9, 4)}


@pytest.mark.parametrize("side", ["per-tensor", "foreach", "optax"])
def test_the_recorded_run_is_reproduced(side, device):
    sides = Sides(partial(torch_ref.SOAP, foreach=side == "foreach"), optax_ext.soap())
    runner = OptaxRunner if side == "optax" else TorchRunner
    assert replay_error("soap", runner, sides, device) < 1e-12


@pytest.mark.slow
@pytest.mark.parametrize(
    ("leaves", "options"),
    [
        (SQUARE | {"long": (4, 30)}, dict(shampoo_beta=0.8, precondition_frequency=4)),
        ({"conv": (2, 3, 2, 3)}, dict(merge_dims=True, correct_bias=False)),
        ({"conv": (3, 2, 3, 2)}, dict(merge_dims=True, data_format="channels_last")),
    ],
)
def test_pytorch_optimizer_takes_the_same_steps_where_the_bases_are_unique(leaves, options):
    theirs = partial(pytorch_optimizer.SOAP, max_precondition_dim=6, **options)
    ours = optax_ext.soap(max_precond_dim=6, **options)
    # It takes its QR in float32.
    assert_ok(compare(theirs, ours, leaves=leaves, steps=25, min_tolerance=1e-4, diagnose=False))


@pytest.mark.slow
def test_the_checker_passes_our_pair_on_its_own_leaves_and_looks_ahead():
    report = compare(torch_ref.SOAP, optax_ext.soap())
    assert_ok(report)
    assert report.horizon > 100_000


@pytest.mark.slow
def test_a_basis_that_rounding_chose_is_named_as_the_only_cause():
    report = compare(pytorch_optimizer.SOAP, optax_ext.soap(), leaves=LEAVES, steps=15)
    (finding,) = report.findings
    assert (finding.kind, finding.leaves) == (Kind.ROUNDING, ["tall"])
    assert "not square: PyTorch's own steps change" in finding.evidence


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mistake", "kind"),
    [
        (dict(learning_rate=4e-3, weight_decay=0.0075), Kind.RATE),
        (dict(weight_decay=0.1), Kind.WEIGHT_DECAY),
        (dict(b1=0.9), Kind.MOMENTUM),
        (dict(b2=0.99), Kind.SECOND_MOMENT),
        (dict(eps=1e-6), Kind.EPS),
        (dict(correct_bias=False), Kind.STEP_SIZE),
        (dict(precondition_frequency=5), Kind.BASIS),
    ],
    ids=str,
)
def test_a_mistake_is_given_its_own_cause(mistake, kind):
    report = compare(torch_ref.SOAP, optax_ext.soap(**mistake), leaves=LEAVES, steps=15)
    assert [finding.kind for finding in report.findings] == [kind], str(report)
