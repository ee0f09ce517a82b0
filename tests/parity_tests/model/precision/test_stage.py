"""The `precision` stage, which follows a match in float64 if a side uses half precision."""

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from jax import lax
from torch import nn

from parity_tests import assert_models_match, compare_models, compare_recording

from ..ports import mixed
from ..ports.small import Does, mlp
from ..recording.recorded import of_jax, record

slow = pytest.mark.slow


def note(report, start):
    return next((each for each in report.notes if each.startswith(start)), "")


def lookup(dtype):
    """An embedding and a dense layer under autocast, on 4,096 tokens of four kinds."""
    torch.manual_seed(0)
    rngs = nnx.Rngs(0)
    model = nnx.Dict(
        embed=nnx.Embed(4, 32, dtype=dtype, rngs=rngs),
        head=nnx.Linear(32, 32, dtype=jnp.bfloat16, rngs=rngs),
    )

    def torch_loss(net, ids):
        with torch.autocast("cpu", torch.bfloat16):
            return net.head(net.embed(ids)).float().square().mean()

    def jax_loss(model, ids):
        x = model.embed(ids)
        return jnp.square(model.head(x).astype("float32")).mean()

    return dict(
        torch_model=nn.ModuleDict(dict(embed=nn.Embedding(4, 32), head=nn.Linear(32, 32))),
        jax_model=model,
        batches=[np.random.default_rng(0).integers(0, 4, 4096)],
        torch_loss=torch_loss,
        jax_loss=jax_loss,
    )


@pytest.mark.real_compiler
def test_an_embedding_in_bfloat16_is_found():
    (finding,) = (report := compare_models(**lookup(jnp.bfloat16))).findings
    assert (finding.stage, finding.module, finding.kind) == ("precision", "embed", "Precision")
    assert finding.leaves == ["embed.weight"]
    assert "Look the rows up in float32" in finding.cause
    assert "test_stage.py" in finding.torch_source
    assert finding.jax_source.endswith(f":{lookup(None)['jax_loss'].__code__.co_firstlineno + 1}")
    in_jax, in_torch = report.precision_errors["embed.weight"]
    assert in_jax > 10 * in_torch
    assert report.max_error < 1e-12
    assert report.to_dict()["precision_errors"]["embed.weight"] == [in_jax, in_torch]


def test_one_in_float32_passes():
    assert assert_models_match(**lookup(None)).stages == ["forward", "backward", "precision"]


@slow
def test_a_recording_has_the_stage_too(tmp_path):
    path = record(tmp_path / "file", lookup(None))
    assert "precision" in assert_models_match(path, **of_jax(lookup(None))).stages
    for float64 in (True, False):
        (finding,) = compare_recording(path, **of_jax(lookup("bfloat16")), float64=float64).findings
        assert (finding.stage, finding.module) == ("precision", "embed")


@slow
@pytest.mark.parametrize("seed", range(10))
def test_a_right_port_in_bfloat16_passes(seed):
    assert "precision" in assert_models_match(**mixed.port(seed=seed, depth=1)).stages


@slow
def test_a_narrower_place_and_the_sums_of_a_cpu_are_only_noted():
    report = assert_models_match(**mixed.port("narrow residual", depth=1))
    in_jax, in_torch = report.precision_errors["head.bias"]
    assert in_jax > 5 * in_torch
    assert "head.bias" in note(report, "Sums on a CPU")
    assert "no harm was measured on this batch" in note(report, "Narrower")
    assert "lose more as the batch grows" in note(report, "Narrower")
    assert "add in blocks.0 (tests/parity_tests/model/ports/mixed.py" in note(report, "Narrower")


@slow
def test_angles_in_bfloat16_are_found_at_512_positions():
    (finding,) = compare_models(**mixed.port("narrow angles", depth=1, shape=(1, 513))).findings
    assert (finding.stage, finding.module) == ("precision", "blocks.0.attn")
    assert "a table that leads here. PyTorch has that in float32" in finding.cause


def test_float32_has_no_such_stage():
    report = assert_models_match(**mlp(steps=1))
    assert (report.stages, report.precision_errors) == (["forward", "backward"], {})


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_port_is_not_held_to_the_errors_of_a_wider_pytorch(dtype):
    arguments = mlp(steps=1)
    plain, params = arguments["jax_loss"], arguments["jax_model"]
    arguments["jax_model"] = {
        k: {n: x.astype(dtype) for n, x in v.items()} for k, v in params.items()
    }
    report = assert_models_match(**arguments | {"jax_loss": lambda p, x: plain(p, x.astype(dtype))})
    assert note(report, "Only JAX")
    assert 0.01 < report.precision_errors["a.weight"][0] / jnp.finfo(dtype).eps < 4


def test_a_scan_may_carry_half_precision():
    def jax_loss(p, x):
        step = lambda h, _: (jnp.tanh(h @ p["kernel"]), None)  # noqa: E731
        return lax.scan(step, x.astype("bfloat16"), length=2)[0].astype("float32").sum()

    torch.manual_seed(0)
    report = assert_models_match(
        nn.Linear(3, 3, bias=False, dtype=torch.bfloat16),
        {"kernel": jnp.ones((3, 3), "bfloat16")},
        mlp()["batches"][:1],
        torch_loss=lambda net, x: net(net(x).tanh()).tanh().float().sum(),
        jax_loss=jax_loss,
    )
    assert "precision" in report.stages


def test_autocast_around_the_call_counts():
    with torch.autocast("cpu", torch.bfloat16):
        report = assert_models_match(**mlp(steps=1))
        assert torch.is_autocast_enabled("cpu")
    in_jax, in_torch = report.precision_errors["a.weight"]
    assert in_jax < 1e-6 < 1e-3 < in_torch


def test_a_stage_that_could_not_run_is_not_claimed():
    raising = assert_models_match(**mlp(jnp.tanh, ("c", Does(torch.Tensor.bfloat16)), steps=1))
    assert "torch_loss raises in its own dtypes" in note(raising, "Half precision was not checked")
    differing = compare_models(**mlp(lambda x: jnp.sin(x.astype("bfloat16")), steps=1))
    assert "differ in float64" in note(differing, "Half precision was not checked")
    assert "precision" not in raising.stages + differing.stages
