"""Checkpoints: a resumed run is the uninterrupted one, and released formats keep opening."""

import pkgutil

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

# A pickled state names its classes, so each must stay where format 1 had it.
PICKLED_CLASSES = {
    "_adafactor_bv": ["AdafactorState"],
    "_adamw_scale": ["AdamWScaleState"],
    "_layout": ["InLayoutState"],
    "_lion": ["LionState"],
    "_master_weights": ["MasterWeightsState"],
    "_packing": ["Pack", "Packed"],
    "_prodigy": ["ProdigyState"],
    "_quantization": ["Quantized", "UnsignedQuantized"],
    "_sophia": ["SophiaState", "SophiaGState"],
    "_stochastic_rounding": ["StochasticRoundingState"],
    "_xadam": ["XAdamState"],
    "torch_optim._adafactor": ["AdafactorState"],
    "torch_optim._adam": ["AdamState", "NAdamState"],
    "torch_optim._adaptive": ["AdadeltaState", "AdagradState", "RMSpropState"],
    "torch_optim._muon": ["MuonState"],
    "torch_optim._sgd": ["SGDState"],
}


@pytest.mark.parametrize("name", optax_states.CASES)
def test_format_1_opens_whole_and_continues(name, x64):
    tx, params = optax_states.CASES[name](), optax_states.start(name)
    saved = restore_whole(optax_states.path(name), params, tx.init(params))
    end, _ = run(tx, saved["params"], state=saved["state"])
    assert_same_path(end, saved["later"], saved["params"], reordered_bound(name))


def test_a_pickled_state_finds_its_classes():
    for module, names in PICKLED_CLASSES.items():
        for name in names:
            assert issubclass(pkgutil.resolve_name(f"optax_ext.{module}:{name}"), tuple)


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
