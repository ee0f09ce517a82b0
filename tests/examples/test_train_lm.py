import argparse
import functools
import json
import os
import re
import signal
import subprocess
import sys
import time

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import optax_ext
from tests.examples.conftest import EXAMPLES

BATCHES = np.random.default_rng(0).integers(256, size=(2, 3, 5))
KEY = jax.random.key(0)


def saved_bytes(folder):
    """Every array of a checkpoint, by its path."""
    with ocp.PyTreeCheckpointer() as reader:
        as_numpy = ocp.RestoreArgs(restore_type=np.ndarray)
        how = jax.tree.map(lambda _: as_numpy, reader.metadata(folder).item_metadata.tree)
        tree = reader.restore(folder, restore_args=how)
    return {jax.tree_util.keystr(k): x.tobytes() for k, x in jax.tree.leaves_with_path(tree)}


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_bits(tmp_path):
    """With every feature on: SophiaG, accumulation, bfloat16 and two devices."""
    options = "--steps 150 --width 16 --layers 1 --context 8 --batch 4 --accumulate 2 --bfloat16"
    sample = (EXAMPLES / "lm.yaml").read_text()
    (tmp_path / "c.yaml").write_text(re.sub("(?m)^optimizer: .*", "optimizer: sophia_g", sample))
    command = [sys.executable, EXAMPLES / "train_lm.py", "--config", "c.yaml", *options.split()]
    env = os.environ | {
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": "2",
        "XLA_FLAGS": "",
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }

    def finish(*args):
        done = subprocess.run(
            [*command, *args], cwd=tmp_path, env=env, capture_output=True, text=True, timeout=600
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    whole = finish("--out", "whole", "--save-every", "150")
    assert "with 2 device(s)" in whole
    assert 0 < float(re.search(r"sophia_unclipped (\S+)", whole)[1]) < 1
    assert float(re.search(r"Held-out loss: (\S+)", whole)[1]) < 3.5  # From ln 256 = 5.5.

    # It saves at every step, so it is slow, and the kill is likely to land inside a save.
    checkpoints = tmp_path / "out/lm/checkpoints"
    with subprocess.Popen([*command, "--save-every", "1"], cwd=tmp_path, env=env) as process:
        try:
            deadline = time.monotonic() + 600
            while not list(checkpoints.glob("[3-9]")) and process.poll() is None:
                assert time.monotonic() < deadline
                time.sleep(0.02)
        finally:
            process.kill()
    assert process.returncode == -signal.SIGKILL

    resumed = finish("--resume")
    assert 3 <= int(re.search(r"Resumed at step (\d+)", resumed)[1]) < 150
    expected = saved_bytes(tmp_path / "whole/checkpoints/150/default")
    assert all(any(part in path for path in expected) for part in ("master", "hessian", "head"))
    assert saved_bytes(checkpoints / "150/default") == expected


@pytest.fixture
def lm(example):
    return example("train_lm")


def build(lm, tx, bfloat16=False):
    args = argparse.Namespace(context=4, width=16, layers=0, seed=0, bfloat16=bfloat16)
    return lm.build(args, tx)


def test_sam_over_micro_batches_is_sam_over_the_whole_batch(lm):
    model, optimizer = build(lm, optax_ext.sam(optax.sgd(1.0), rho=0.5))
    before = nnx.clone(model)
    both_passes = optax_ext.sam_value_and_grad(lambda m: m.loss(BATCHES.reshape(6, 5)), rho=0.5)
    loss, grads = jax.jit(both_passes)(before)
    numbers = nnx.jit(lm.train_step, static_argnums=4)(model, optimizer, BATCHES, KEY, None)
    np.testing.assert_allclose(numbers["loss"], loss, rtol=1e-5)
    for old, new, grad in zip(*map(jax.tree.leaves, (before, model, grads)), strict=True):
        np.testing.assert_allclose(old - new, grad, atol=1e-5)


def test_the_hessian_is_estimated_every_k_optimizer_steps(lm):
    model, optimizer = build(lm, optax_ext.sophia_g())
    step = nnx.jit(lm.train_step, static_argnums=4)
    history = [0.0]
    for _ in range(5):
        step(model, optimizer, BATCHES, KEY, 3)
        history.append(np.sum(np.asarray(optimizer.opt_state.hessian["head"]["kernel"][...])))
    assert np.flatnonzero(np.diff(history)).tolist() == [0, 3]


def test_each_optimizer_of_a_config_fits_the_step(lm, example):
    def step(tx, every):
        model, optimizer = build(lm, tx, bfloat16=True)
        return lm.train_step(model, optimizer, BATCHES, KEY, every), nnx.state(model)

    for name in example("train_digits").OPTIMIZERS:
        tx = optax_ext.get_optimizer({"optimizer": name, "learning_rate": 0.1})
        every = 2 if name.startswith("sophia") else None
        numbers, params = jax.eval_shape(functools.partial(step, tx, every))
        assert {leaf.dtype.name for leaf in jax.tree.leaves(params)} == {"bfloat16"}
        assert ("prodigy_d" in numbers) == (name == "prodigy")


@pytest.fixture
def started(lm, run, monkeypatch, tmp_path):
    """The arguments of a run that was stopped before its first step."""

    def stop(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(lm, "train", stop)
    (tmp_path / "a.txt").write_text("some prose " * 100)
    (tmp_path / "a.yaml").write_text("optimizer: Sophia_G\nlearning_rate: 0.1\ntotal_steps: 1e1")
    args = ["train_lm", "--text", "a.txt", "--config", "a.yaml"]
    with pytest.raises(KeyboardInterrupt):
        run(*args)
    return args


def test_a_run_is_never_overwritten(started, refusal):
    assert "already holds a run: add --resume" in refusal(*started)


def test_a_run_is_not_shared_between_two_trainers(started, refusal, lm, tmp_path):
    settings = json.loads((tmp_path / "out/lm/settings.json").read_text())
    assert settings["optimizer_kwargs"] == {"batch_size": 16 * 64}
    with lm.open_run(tmp_path / "out/lm", settings, resume=True):
        assert "another process is training" in refusal(*started, "--resume")


def test_resuming_names_what_changed(started, refusal, run, tmp_path):
    resume = [*started, "--resume"]
    assert "accumulate was 1 and is now 2" in refusal(*resume, "--accumulate", 2)
    assert "total_steps was 10 and is now 20" in refusal(*resume, "--steps", 20)
    (tmp_path / "b.yaml").write_text("optimizer: sophia_g\nlearning_rate: 0.2\ntotal_steps: 10")
    assert "learning_rate was 0.1 and is now 0.2" in refusal(*resume, "--config", "b.yaml")
    (tmp_path / "a.txt").rename(tmp_path / "b.txt")
    (tmp_path / "a.txt").write_text("more prose " * 100)
    assert "the text's SHA-256 was" in refusal(*resume)
    with pytest.raises(KeyboardInterrupt):  # The same text under another name gets to train.
        run(*resume, "--text", "b.txt")


def test_a_section_in_another_spelling_is_followed(lm, tmp_path):
    text = "optim: {opt: AdamW, lr: 5e-5, warmup_ratio: 0.25, max_steps: 8, grad_clip: 1}\nseed: 3"
    (tmp_path / "c.yaml").write_text(text)
    args = argparse.Namespace(config=tmp_path / "c.yaml", section="optim", steps=40)
    assert lm.load_config(args) == dict(
        optimizer="adamw", learning_rate=5e-5, max_grad_norm=1, warmup_steps=10, total_steps=40
    )


def test_a_run_records_our_own_keys_as_they_are_written(lm, tmp_path):
    """Folders from the first release hold these values, and --resume compares them."""
    (tmp_path / "c.yaml").write_text("optimizer: Lion\nlearning_rate: 5e-3\ntotal_steps: 1e1")
    config = lm.load_config(
        argparse.Namespace(config=tmp_path / "c.yaml", section=None, steps=None)
    )
    assert config == dict(optimizer="lion", learning_rate="5e-3", total_steps=10)


@pytest.mark.parametrize(
    ("config", "args", "cause"),
    [
        ("optimizer: tiger", [], "'tiger'"),
        ("optimizer: [", [], "cannot read c.yaml"),
        ("optimizer: lion\nOptimizer: adamw", [], "must set optimizer once"),
        ("optimizer: lion\nlearning_rate: -1", [], "learning_rate"),
        ("optimizer: lion\nwarmup_epochs: 1", [], "not followed: warmup_epochs"),
        ("optimizer: lion", ["--section", "train"], "has no section train"),
        ("optimizer: lion", ["--steps", "0"], "a whole number from 1, got 0"),
        ("optimizer: lion", ["--text", "absent.txt"], "absent.txt"),
        ("optimizer: lion", ["--text", "c.yaml"], "--text needs 650 bytes"),
        ("optimizer: lion", ["--width", "20"], "multiple of 16"),
        ("optimizer: lion", ["--out", "c.yaml"], "c.yaml"),
        ("optimizer: lion", ["--resume"], "holds no run to resume"),
    ],
)
def test_bad_input_is_one_line_and_starts_no_run(refusal, tmp_path, config, args, cause):
    (tmp_path / "c.yaml").write_text(f"total_steps: 5\n{config}")
    assert cause in refusal("train_lm", "--config", "c.yaml", *args)
    assert not (tmp_path / "out").exists()
