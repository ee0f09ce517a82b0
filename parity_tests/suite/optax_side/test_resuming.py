"""Checkpoints: a resumed run is the uninterrupted one, and released formats keep opening."""

from pathlib import Path

import jax
import optax
import orbax.checkpoint as ocp
import pytest
from flax import serialization

import optax_ext

from .table import (
    OPTIMIZERS,
    RATE,
    TRANSFORMS,
    assert_identical,
    assert_same_path,
    every_optimizer,
    make_params,
    reordered_bound,
    run,
)

# Each file holds "params" and "state" after three steps, and "later", the parameters three steps
# on. They are never rewritten: a change of layout needs a migration and a new folder.
FORMAT_1 = Path(__file__).parent / "checkpoints" / "format_1"
SAVED = {
    **{
        name: TRANSFORMS[name]
        for name in [*OPTIMIZERS, "prodigy-sliced", "sam", "master_weights", "in_layout"]
    },
    "config-adamw_scale": lambda: optax_ext.get_optimizer({"optimizer": "adamw_scale"}),
}


def start(name):
    return make_params("float16" if name == "master_weights" else None)


@pytest.mark.parametrize("name", SAVED)
def test_format_1_opens_whole_and_continues(name, x64):
    tx, params = SAVED[name](), start(name)
    data = (FORMAT_1 / f"{name}.msgpack").read_bytes()
    like = {"params": params, "state": tx.init(params), "later": params}
    saved = serialization.from_bytes(like, data)
    assert_identical(serialization.to_state_dict(saved), serialization.msgpack_restore(data))
    assert jax.tree.all(
        jax.tree.map(lambda a, b: (a.shape, a.dtype) == (b.shape, b.dtype), saved, like)
    )
    end, _ = run(tx, saved["params"], state=saved["state"])
    assert_same_path(end, saved["later"], saved["params"], reordered_bound(name))


@every_optimizer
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
