"""A state that a release pickled opens whole, and continues as it did under that release."""

import pickle

import jax
import pytest

from tests.checkpoints import pickled_states
from tests.checkpoints.pickled_states import CASES, OURS, RELEASES, by_key, train
from tests.optax_ext.problem import assert_identical, assert_same_path, reordered_bound


def unpickled(commit, name):
    return pickle.loads(pickled_states.path(commit, name).read_bytes())


@pytest.mark.parametrize(
    ("commit", "name"), [(commit, name) for commit, names in RELEASES.items() for name in names]
)
def test_it_opens_whole_and_continues(commit, name, x64):
    saved = unpickled(commit, name)
    assert_identical(by_key(saved["state"]), saved["leaves"])

    optimizer, _, dtype = name.rpartition("-")
    is_rounded = optimizer in OURS and dtype.endswith("float16")
    tx, _, _ = CASES[name](rounding="nearest") if is_rounded else CASES[name]()
    end, state = train(tx, saved["params"], saved["state"])
    assert_same_path(end, saved["later"], saved["params"], reordered_bound(f"torch_optim.{name}"))
    # Or it could not be the carry of a `lax.scan`.
    assert jax.tree.structure(state) == jax.tree.structure(saved["state"])


def test_the_pickles_name_every_class_that_a_released_state_could_hold():
    named = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            named.add(f"{module}.{name}")
            return super().find_class(module, name)

    for commit, names in RELEASES.items():
        for name in names:
            with pickled_states.path(commit, name).open("rb") as file:
                Recorder(file).load()
    assert {x.removeprefix("optax_ext.") for x in named if x.startswith("optax_ext.")} == {
        f"{module}.{name}"
        for module, names in {
            "_adafactor_bv": "AdafactorState",
            "_adamw_scale": "AdamWScaleState",
            "_epochs": "with_epochs",
            "_layout": "InLayoutState",
            "_lion": "LionState",
            "_master_weights": "MasterWeightsState",
            "_packing": "Pack Packed",
            "_per_layer": "PerLayerState",
            "_prodigy": "ProdigyState",
            "_runs._parts": "ScheduledState",
            "_sophia": "SophiaState SophiaGState",
            "_xadam": "XAdamState",
            "huggingface._adafactor": "HuggingFaceAdafactorState",
            "interop._wrappers": "ScheduledState",
            "torch_optim._adafactor": "AdafactorState",
            "torch_optim._adam": "AdamState AdamaxState NAdamState RAdamState",
            "torch_optim._adaptive": "AdadeltaState AdagradState RMSpropState",
            "torch_optim._muon": "MuonState",
            "torch_optim._plateau": "PlateauOptions PlateauState",
            "torch_optim._sgd": "SGDState",
        }.items()
        for name in names.split()
    }
