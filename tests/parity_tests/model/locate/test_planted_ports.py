"""Right ports pass, and each planted fault is found at its module, with its cause or with none."""

import pytest

from parity_tests import assert_models_match, compare_models

from ..ports import cnn, llama, transformer
from ..ports.planted import FAULTS, RIGHT

QUICK = ("cnn.nnx_port", "transformer.scanned_port-stop")
TOGETHER = ("padding", "eps", "flatten", "smoothing", "kink", "momentum copied")
IN_ONE_CALL = [x for x in FAULTS if x.port is cnn.nnx_port and x.fault in TOGETHER]


def cases(each):
    return [
        pytest.param(x, id=str(x), marks=() if str(x).startswith(QUICK) else pytest.mark.slow)
        for x in each
    ]


@pytest.mark.parametrize("name", cases(RIGHT))
@pytest.mark.parametrize("seeds", [[0], pytest.param(range(1, 10), marks=pytest.mark.slow)])
def test_a_right_port_passes(name, seeds):
    for seed in seeds:
        assert assert_models_match(**RIGHT[name](seed=seed)).max_error < 1e-6


def check(finding, planted):
    assert (finding.stage, finding.module) == (planted.stage, planted.module)
    assert planted.cause in finding.cause if planted.cause else finding.cause is None
    assert "ports/" in finding.torch_source
    assert "ports/" in finding.jax_source
    assert 1e-7 < finding.size <= 2


@pytest.mark.parametrize("planted", cases(x for x in FAULTS if x not in IN_ONE_CALL))
def test_a_planted_fault_is_found(planted):
    report = compare_models(**planted.port(planted.fault))
    (finding,) = report.findings
    check(finding, planted)
    assert report.is_complete == bool(planted.cause)


def test_faults_in_every_stage_are_found_in_one_call():
    report = compare_models(**cnn.nnx_port(*TOGETHER))
    for finding, planted in zip(report.findings, IN_ONE_CALL, strict=True):
        check(finding, planted)
    assert report.is_complete


@pytest.mark.slow
@pytest.mark.parametrize(
    ("port", "faults", "found"),
    [
        (transformer.scanned_port, "eps scale gelu mean", ["Eps", "Scale", "Activation", "Loss"]),
        (transformer.nnx_port, "strange positions unshifted", ["Input", "Unknown", "Loss"]),
        (llama.equinox_port, "eps base tile", ["Positions", "Eps", "Attention heads"]),
    ],
)
def test_several_faults_are_found_in_one_call(port, faults, found):
    assert [x.kind for x in compare_models(**port(*faults.split())).findings] == found


@pytest.mark.slow
@pytest.mark.parametrize("shorter", ["torch", "jax"])
@pytest.mark.parametrize(
    ("fault", "module"), [("gelu", "blocks.0.act"), ("strange", "blocks.0.down")]
)
def test_one_side_may_drop_the_last_token_first(shorter, fault, module):
    def logits(side, model, ids):
        return model(ids[:, :-1]) if side == shorter else model(ids)[:, :-1]

    def torch_loss(model, batch):
        return logits("torch", model, batch["ids"]).square().mean()

    def jax_loss(model, batch):
        return (logits("jax", model, batch["ids"]) ** 2).mean()

    arguments = transformer.nnx_port(fault) | {"torch_loss": torch_loss, "jax_loss": jax_loss}
    (finding,) = compare_models(**arguments).findings
    assert finding.modules == [module, module.replace("0", "1")]


@pytest.mark.slow
def test_a_fault_in_every_layer_is_one_finding():
    (finding,) = compare_models(**transformer.nnx_port("ln2 eps")).findings
    assert finding.modules == ["blocks.0.ln2", "blocks.1.ln2"]
