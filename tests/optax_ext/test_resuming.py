"""Checkpoints: a resumed run is the uninterrupted one, and released formats keep opening."""

import optax
import orbax.checkpoint as ocp
import pytest
from flax import serialization

import optax_ext
from tests.checkpoints import optax_states
from tests.checkpoints.flax_files import restore_whole
from tests.optax_ext.problem import (
    OPTIMIZERS,
    RATE,
    assert_identical,
    assert_same_path,
    every_optimizer,
    make_params,
    reordered_bound,
    run,
)


@pytest.mark.parametrize("name", optax_states.CASES)
def test_format_1_opens_whole_and_continues(name, x64):
    tx, params = optax_states.CASES[name](), optax_states.start(name)
    saved = restore_whole(optax_states.path(name), params, tx.init(params))
    end, _ = run(tx, saved["params"], state=saved["state"])
    assert_same_path(end, saved["later"], saved["params"], reordered_bound(name))


@every_optimizer
@pytest.mark.slow
def test_saved_with_a_float_rate_and_resumed_with_a_schedule_and_a_mask(name, tmp_path):
    params = make_params("bfloat16")
    saved = dict(zip(("params", "state"), run(OPTIMIZERS[name](RATE), params), strict=True))
    tx = OPTIMIZERS[name](optax.constant_schedule(RATE), weight_decay_mask=optax_ext.decay_mask)
    like = {"params": params, "state": tx.init(params)}
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "step", saved)
        checkpointer.wait_until_finished()
        assert_identical(checkpointer.restore(tmp_path / "step", like), saved)
    assert_identical(serialization.from_bytes(like, serialization.to_bytes(saved)), saved)
