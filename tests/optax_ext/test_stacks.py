"""Stacked leaves take the steps that their layers would take as leaves of their own."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import optax_ext
from optax_ext import torch_optim
from optax_ext._core._paths import by_path
from tests.optax_ext.problem import assert_same_path, run

STACK = {"layers": 0}


def params_of(axis=0):
    """The same model with its layers stacked, and with a list of them."""
    rng = np.random.default_rng(0)

    def layer(size):
        return {"ln1": {"scale": rng.normal(size=4)}, "kernel": size * rng.normal(size=(4, 5))}

    layers, head = [layer(size) for size in (0.1, 1, 3)], rng.normal(size=(5, 2))
    stacked = jax.tree.map(lambda *x: jnp.stack(x, axis), *layers)
    return {"layers": stacked, "head": head}, {"layers": layers, "head": head}


def by_rank(params):
    return jax.tree.map(lambda p: "matrix" if p.ndim == 2 else "other", params)


@pytest.mark.parametrize(
    ("tx", "axis"),
    [
        (torch_optim.adafactor(weight_decay=0.1, mask=optax_ext.decay_mask), 0),
        (optax_ext.prodigy(d0=0.01, slice_p=3), 1),
        (optax_ext.sam(optax.lamb(0.01)), -1),
        (optax.partition({"matrix": torch_optim.muon(), "other": optax.adam(0.01)}, by_rank), 0),
    ],
    ids=["adafactor", "sliced_prodigy", "sam_of_lamb", "muon"],
)
def test_per_layer_takes_the_steps_of_a_list_of_layers(tx, axis, x64):
    stacked, listed = params_of(axis)
    found, _ = run(optax_ext.per_layer(tx, {"layers": axis}), stacked)
    wanted, _ = run(tx, listed)
    wanted["layers"] = jax.tree.map(lambda *x: jnp.stack(x, axis), *wanted["layers"])
    assert_same_path(found, wanted, stacked)


def test_per_layer_works_inside_a_partition_that_hides_the_stack():
    stacked, _ = params_of()
    parts = {x: optax_ext.per_layer(torch_optim.adafactor(), STACK) for x in "ab"}
    state = optax.partition(parts, {"layers": "a", "head": "b"}).init(stacked)
    assert len(state.inner_states["a"].inner_state.inner_state.v["layers"]["kernel"]) == 3


def test_decay_mask_does_not_count_the_axis_of_the_layers():
    stacked, _ = params_of()
    stacked["mlp"] = {"layers": [{"kernel": jnp.ones((2, 2))}]}  # As `nnx.Sequential` has.
    mask = partial(optax_ext.decay_mask, stack=STACK)
    layers = {"kernel": True, "ln1": {"scale": False}}
    assert mask(stacked) == {"head": True, "layers": layers, "mlp": {"layers": [{"kernel": True}]}}
    boxed = nnx.State(jax.tree.map(nnx.Param, {"layers": stacked["layers"]}))
    assert jax.tree.leaves(mask(boxed)) == [True, False]


@pytest.mark.parametrize("gain", ["scale", "weight"])
def test_decay_mask_sees_a_stack_by_its_norms(gain):
    layers = {"ln1": {gain: (3, 4)}, "gamma": (3, 4), "mlp": {"kernel": (3, 4, 5)}}
    shapes = {"blocks": layers, "embedding": (9, 4), "head": {"kernel": (3, 9), "scale": (3, 1)}}
    params = jax.tree.map(jnp.ones, shapes, is_leaf=lambda x: isinstance(x, tuple))
    decaying = [path for path, on in by_path(optax_ext.decay_mask(params)).items() if on]
    assert decaying == ["blocks.mlp.kernel", "embedding", "head.kernel", "head.scale"]
    assert all(jax.tree.leaves(optax_ext.decay_mask(params, stack={})))


@pytest.mark.parametrize("name", ["adamw", "lion", "adafactor", "adafactor_bv", "muon"])
def test_a_config_steps_a_stack_as_its_layers_or_names_the_remedy(name, x64):
    stacked, listed = params_of()
    tx = on_stack = optax_ext.get_optimizer({"optimizer": name, "lr": 0.01, "weight_decay": 0.1})
    if name not in ("adamw", "lion"):
        with pytest.raises(ValueError, match=r"layers.kernel holds stacked layers.*per_layer"):
            tx.init(stacked)
        on_stack = optax_ext.per_layer(tx, stack=STACK)
    wanted, _ = run(tx, listed)
    wanted["layers"] = jax.tree.map(lambda *x: jnp.stack(x), *wanted["layers"])
    assert_same_path(run(on_stack, stacked)[0], wanted, stacked)


@pytest.mark.parametrize(
    ("stack", "problem"),
    [
        ("layers", "stack must map the name of the layers to their axis"),
        ({"layers": 0.0}, "stack must map"),
        ({"layer": 0}, "'layer', which is in the path of no stacked leaf"),
        ({"layers": 2}, r"layers.ln1.scale has shape \(3, 4\), so its layers are not on axis 2"),
        ({"layers": -1}, "the leaves of 'layers' differ in size on axis -1"),
        ({"layers": 0, "ln1": 1}, "layers.ln1.scale is named twice"),
    ],
)
def test_a_mistaken_stack_is_refused(stack, problem):
    stacked, _ = params_of()
    with pytest.raises((TypeError, ValueError), match=problem):
        optax_ext.per_layer(optax.sgd(0.1), stack).init(stacked)
    with pytest.raises((TypeError, ValueError), match=problem):
        optax_ext.decay_mask(stacked, stack=stack)
