"""`float64=False` compares the port only as it trains, on its own devices."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from jax import P, lax
from jax.sharding import AxisType

from parity_tests import assert_models_match, compare_models, compare_recording
from parity_tests._model._precision import _activations, _port

from ..ports import cnn, mixed, recurrent, transformer
from ..ports.small import Does, mlp
from ..recording.recorded import of_jax, record

slow = pytest.mark.slow


def mesh(kind=AxisType.Auto):
    return jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), (kind, kind)))


def only_finding(arguments):
    (finding,) = compare_models(**arguments, float64=False).findings
    return finding


def test_the_report_claims_only_what_ran():
    report = assert_models_match(**mlp(), float64=False)
    assert (report.stages, report.float64) == (["forward", "backward"], False)
    assert 0 < report.max_error < 1e-5
    assert (
        "Dropout, running statistics and state between batches were not checked" in report.notes[0]
    )
    assert "2 batches, as trained," in str(report)
    with pytest.raises(ValueError, match="update stage needs float64"):
        compare_models(**mlp(), make_torch=torch.optim.SGD, tx=optax.sgd(1), float64=False)


@pytest.mark.parametrize(
    ("port", "stage", "operation"),
    [
        (jnp.sin, "forward", "tanh"),
        (lambda x: jnp.tanh(x) + jnp.nan, "forward", "linear"),
        (lambda x: jnp.tanh(lax.stop_gradient(x)), "backward", "linear"),
    ],
)
def test_a_fault_is_placed(port, stage, operation):
    finding = only_finding(mlp(port))
    assert (finding.stage, finding.operation, finding.cause) == (stage, operation, None)
    assert "small.py" in finding.torch_source
    assert finding.jax_source.startswith("tests/parity_tests/model/")


def test_a_recording_without_float64_is_checked_so(tmp_path):
    path = record(tmp_path / "file", mlp(), float64=False)
    report = assert_models_match(path, **of_jax(mlp()))
    assert (report.float64, report.batches) == (False, 2)
    assert compare_recording(path, **of_jax(mlp(jnp.sin))).findings[0].operation == "tanh"
    with pytest.raises(ValueError, match="was recorded with float64=False"):
        compare_recording(path, **of_jax(mlp()), float64=True)


def test_a_random_loss_is_refused():
    with pytest.raises(ValueError, match="depends on random numbers"):
        compare_models(**mlp(jnp.tanh, ("c", Does(lambda x: x + torch.rand(4)))), float64=False)


def test_a_converter_is_followed_and_checked():
    def arguments(bias):
        def convert(net):
            a, b = ({k: x.numpy(force=True).T for k, x in y.state_dict().items()} for y in net[::2])
            return {"a": np.vstack([a["weight"], a["bias"]]) / 2, "b": b["weight"]} | bias(b)

        def jax_loss(p, x):
            hidden = jnp.tanh(2 * (x @ p["a"][:3] + p["a"][3]))
            return jnp.square(hidden @ p["b"] + p.get("bias", 0)).mean()

        return mlp(jax_model=convert, jax_loss=jax_loss, steps=1, float64=False)

    assert_models_match(**arguments(lambda b: {"bias": b["bias"]}))
    assert compare_models(**arguments(lambda _: {})).findings[0].kind == "Converter"


def test_a_sharded_batch_stays_so():
    plain = mlp()["jax_loss"]
    mean = lambda p, x: lax.pmean(plain(p, x), "data")  # noqa: E731
    with mesh(AxisType.Explicit):
        batch = jax.device_put(np.arange(12.0).reshape(4, 3) / 9, P("data"))
        loss = jax.shard_map(mean, in_specs=(P(), P("data")), out_specs=P())
        assert_models_match(**mlp(jax_loss=loss, batches=[batch]), float64=False)


@slow
@pytest.mark.parametrize(
    ("port", "fault", "module"),
    [
        (cnn.linen_port, "pool", "pool"),
        (recurrent.linen_port, "half", ""),
        (transformer.scanned_port, "norm eps", "norm"),
    ],
)
def test_other_kinds_of_model(port, fault, module):
    assert_models_match(**port(), float64=False)
    assert only_finding(port(fault)).module == module


@slow
@pytest.mark.parametrize("side", ["torch", "jax"])
def test_one_side_may_compute_the_last_position(side):
    arguments = mixed.port("base", dtype="float32", depth=1, width=8, shape=(2, 7))
    arguments["torch_loss"] = lambda net, ids: net(ids)[:, :-1].sin().mean()
    arguments["jax_loss"] = lambda model, ids: jnp.sin(model(ids[:, :-1])).mean()
    if side == "jax":
        arguments["torch_loss"] = lambda net, ids: net(ids[:, :-1]).sin().mean()
        arguments["jax_loss"] = lambda model, ids: jnp.sin(model(ids)[:, :-1]).mean()
    assert only_finding(arguments).module == "blocks.0.attn"


@slow
@pytest.mark.parametrize(
    ("kind", "dtype"), [(AxisType.Auto, "bfloat16"), (AxisType.Explicit, "float32")]
)
def test_a_sharded_port(kind, dtype, tmp_path):
    """The one in bfloat16 is checked against a recording."""

    def check(*faults):
        arguments = mixed.port(*faults, dtype=dtype, depth=1)
        if dtype == "float32":
            return compare_models(**arguments, float64=False)
        return compare_recording(tmp_path / "file", **of_jax(arguments))

    record(tmp_path / "file", mixed.port(dtype=dtype, depth=1), float64=False)
    with mesh(kind):
        assert check().ok
        (psum,), (base,) = check("psum").findings, check("base").findings
    assert (psum.module, base.module) == ("blocks.0.down", "blocks.0.attn")
    assert psum.jax_source == line_with("part = hidden @")
    assert base.jax_source == line_with("return x * cos")
    assert f"{line_with('torch.outer')}, a table that leads here" in base.evidence


def line_with(text):
    with open(mixed.__file__, encoding="utf-8") as file:
        number = next(number for number, line in enumerate(file, 1) if text in line)
    return f"tests/parity_tests/model/ports/mixed.py:{number}"


def held_by_a_device():
    """The bytes of the live arrays on the first device."""
    every = (shard for x in jax.live_arrays() for shard in x.addressable_shards)
    shards = (shard.data for shard in every if shard.device == jax.devices()[0])
    return sum({x.unsafe_buffer_pointer(): x.nbytes for x in shards}.values())


def peak_of(function, *arguments):
    """Those, and what XLA allocates on a device to run a jitted function."""
    memory = function.lower(*arguments).compile().memory_analysis()
    new = memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return held_by_a_device() + new


@slow
def test_a_device_holds_little_more_than_in_the_ports_own_step(monkeypatch):
    peaks = []

    def watched(function):
        return lambda *x: (peaks.append(peak_of(function, *x)), function(*x))[1]

    jitted, project = _port.Port._jitted, _port.Port._project.func
    monkeypatch.setattr(_port.Port, "_jitted", lambda *x: watched(jitted(*x)))
    monkeypatch.setattr(_port.Port, "_project", property(lambda x: watched(project(x))))
    monkeypatch.setattr(
        _activations,
        "_jitted",
        lambda *x, is_nested, make=_activations._jitted: (
            make(*x, is_nested=True) if is_nested else watched(make(*x, is_nested=False))
        ),
    )
    before = held_by_a_device()
    with mesh():
        arguments = mixed.port("base", dtype="float32", depth=1, width=256)
        graph, state = nnx.split(arguments["jax_model"])
        state = jax.tree.map(lambda x: jax.device_put(np.ones(x.shape, "f"), x.sharding), state)
        step = jax.jit(jax.grad(lambda state, ids: mixed.jax_loss(nnx.merge(graph, state), ids)))
        own = peak_of(step, state, arguments["batches"][0])
        assert only_finding(arguments | {"jax_model": nnx.merge(graph, state)}).stage == "forward"
    assert len(peaks) > 20
    assert max(peaks) - before <= 1.5 * (own - before)
