"""What a recording holds and leaves out, and what is said of a file that cannot be used."""

import collections
import dataclasses
import json
import os

import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from parity_tests import assert_models_match, compare_recording
from parity_tests.__main__ import main
from parity_tests._model._recording import read_file, write_file

from ..ports.small import mlp
from .recorded import check, of_jax, record


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    return record(tmp_path_factory.mktemp("recording") / "new" / "mlp.safetensors", mlp(steps=1))


def test_it_guards_a_port(recording):
    report = assert_models_match(recording, **of_jax(mlp()))
    assert report.max_error < 1e-14
    assert "The loss agrees exactly, and" in str(dataclasses.replace(report, loss_error=0.0))
    assert report.versions["torch"] == torch.__version__
    assert report.notes[-1].startswith("No batch after number 1 was read")
    with pytest.raises(AssertionError, match="with sigmoid in place of this tanh"):
        assert_models_match(path=recording, **of_jax(mlp(lambda x: 1 / (1 + jnp.exp(-x)))))


def test_the_command_takes_one(recording, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "port.py").write_text(
        f"from {__name__} import jnp, mlp, of_jax\nlacking = dict(path={str(recording)!r})\n"
        "right, wrong = lacking | of_jax(mlp()), lacking | of_jax(mlp(jnp.sin))"
    )
    assert main(["check", "port.py:right"]) == 0
    assert main(["check", "port.py:wrong"]) == 1
    assert main(["check", "port.py:lacking"]) == 2
    assert "the arguments of compare_recording" in capsys.readouterr().err
    assert main(["check", "port.py:right", "--steps", "3"]) == 2


def test_it_holds_neither_weights_nor_statistics_nor_folders(tmp_path, monkeypatch):
    """Two models that differ in the order of their weights give the same contents."""

    def contents(is_reversed):
        arguments = mlp(jnp.tanh, ("norm", torch.nn.BatchNorm1d(4).eval()), steps=1)
        net = arguments["torch_model"]
        net.norm.running_var.uniform_(1, 2)
        net.register_buffer("codebook", torch.randn(5))
        for x in net.state_dict().values() if is_reversed else ():
            x.copy_(x.flatten().flip(0).view_as(x))
        with safe_open(record(tmp_path / "file", arguments), "numpy") as file:
            return file.metadata()

    monkeypatch.chdir(tmp_path)
    one, other = contents(False), contents(True)
    assert one == other
    assert '"small.py:' in one["contents"]
    assert os.sep not in one["contents"]


def test_own_weights_are_stored_and_used(tmp_path):
    arguments = mlp(steps=1)
    path = record(tmp_path / "file", arguments, own_weights=True)
    net, x = arguments["torch_model"], torch.tensor(arguments["batches"][0])
    data = read_file(path)
    assert (data["weights"]["a.weight"]["values"] == net.a.weight.detach().numpy()).all()
    assert data["trials"][-1]["loss"]["value"] == pytest.approx(
        net.double()(x).square().mean().item()
    )
    assert check(path, arguments).ok


def changed(**changes):
    def change(path):
        with safe_open(path, "numpy") as file:
            metadata = file.metadata()
        save_file(load_file(path), path, metadata | changes)

    return change


def with_bytes(function):
    return lambda path: path.write_bytes(function(path.read_bytes()))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (with_bytes(lambda x: x[:-1]), "truncated"),
        (with_bytes(lambda x: x[:100]), "truncated"),
        (with_bytes(lambda x: x[:-1] + bytes([x[-1] ^ 1])), "checksum"),
        (with_bytes(lambda x: x.replace(b"tanh", b"relu", 1)), "checksum"),
        (with_bytes(lambda x: x.replace(b"F64", b"I64", 1)), "checksum"),
        (with_bytes(lambda _: b""), "not a recording"),
        (with_bytes(lambda _: b"version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
        (lambda path: torch.save({}, path), "not a recording"),
        (lambda path: save_file({"w": np.ones(2)}, path), "not one from record_model"),
        (changed(version="2"), "version '2'.*Upgrade"),
    ],
)
def test_a_bad_file_is_refused(recording, tmp_path, spoil, message):
    (path := tmp_path / "file").write_bytes(recording.read_bytes())
    spoil(path)
    with pytest.raises(ValueError, match=message):
        check(path, mlp())


def test_bad_arguments_are_refused(recording, tmp_path):
    wider = mlp()["jax_model"] | {"b": {"kernel": np.ones((4, 3)), "bias": np.ones(3)}}
    with pytest.raises(ValueError, match=r"b.weight \(2, 4\) becomes .* but b.kernel is \(4, 3\)"):
        check(recording, mlp(jax_model=wider))
    with pytest.raises(ValueError, match="holds no optimizer"):
        check(recording, mlp(tx=optax.sgd(0.1)))
    with pytest.raises(FileNotFoundError, match="no recording"):
        compare_recording(tmp_path / "missing", **of_jax(mlp()))
    with pytest.raises(TypeError, match="cannot hold object in a batch"):
        record(tmp_path / "file", mlp(batches=[[object()]]))
    with pytest.raises(ValueError, match="names no tensor"):
        record(tmp_path / "file", mlp(), ignore="c")
    with pytest.raises(ValueError, match="is a folder"):
        record(tmp_path, mlp())
    assert not list(tmp_path.iterdir())
    save_file({"weight": np.ones(2)}, tmp_path / "model.safetensors")
    torch.save({}, tmp_path / "model.pt")
    for checkpoint in tmp_path.iterdir():
        with pytest.raises(ValueError, match="exists and is no readable recording"):
            record(checkpoint, mlp())


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    write_file(path := tmp_path / "file", {"x": [np.arange(3), -np.inf]})
    (tmp_path / "plain").touch()
    assert path.stat().st_mode == (tmp_path / "plain").stat().st_mode
    monkeypatch.setattr(os, "fsync", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        write_file(path, {})
    assert json.dumps(read_file(path), default=np.ndarray.tolist) == '{"x": [[0, 1, 2], -Infinity]}'
    assert len(list(tmp_path.iterdir())) == 2


def test_a_batch_comes_back_in_its_form(tmp_path):
    inner = dataclasses.make_dataclass("Inner", ["x", "scale"])
    outer = collections.namedtuple("Outer", ["items", "name"])
    plain = mlp()

    def x(batch):
        assert batch.name == "$array"
        return batch.items[3][0].x * batch.items[3][0].scale

    arguments = plain | {
        "batches": [outer({3: [inner(torch.ones(5, 3), 0.5)]}, "$array")],
        "torch_loss": lambda net, batch: plain["torch_loss"](net, x(batch)),
        "jax_loss": lambda params, batch: plain["jax_loss"](params, x(batch)),
    }
    assert check(record(tmp_path / "file", arguments), arguments).ok
