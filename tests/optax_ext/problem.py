"""Every exported transformation, and a small problem to run them on."""

import functools
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType

import optax_ext
from benchmarks.optimizer_table import TABLE
from optax_ext import torch_optim
from optax_ext._core._paths import by_path
from optax_ext._per_layer import layers_apart

# Each takes a learning rate and options.
OPTIMIZERS = {name: partial(row.factory, **row.optax_options) for name, row in TABLE.items()}
RATE = 0.05


@functools.wraps(optax_ext.xadam)
def _quantising_small_leaves(*args, **options):
    """Only `init` chooses what is quantised, so this makes the small problem a test of 8 bits."""
    tx = optax_ext.xadam(*args, **options)
    return tx._replace(init=mock.patch("optax_ext._core._quantization.SMALL", 64)(tx.init))


# Each takes nothing more.
TRANSFORMS = {
    **{name: partial(factory, RATE) for name, factory in OPTIMIZERS.items()},
    "prodigy-sliced": partial(optax_ext.prodigy, RATE, d0=0.1, slice_p=3),
    "xadam-8bit": partial(_quantising_small_leaves, RATE, state_dtype="8bit"),
    **{
        name: partial(getattr(optax_ext, name))
        for name in optax_ext.__all__
        if name.startswith("scale_by_")
    },
    "cautious": partial(optax_ext.cautious, optax_ext.scale_by_lion()),
    "add_cautious_weight_decay": partial(optax_ext.add_cautious_weight_decay, 0.1),
    "sam": partial(optax_ext.sam, optax_ext.xadam(RATE)),
    "master_weights": partial(optax_ext.master_weights, optax_ext.xadam(RATE)),
    "stochastic_rounding": partial(
        optax_ext.stochastic_rounding, optax_ext.xadam(RATE), np.array([0, 1], np.uint32)
    ),
    "in_layout": partial(
        optax_ext.in_layout, optax_ext.xadam(RATE), partial(jax.tree.map, jnp.transpose)
    ),
    # The tests' trees have many names, so this is `per_layer` with another way to find the stacks.
    "per_layer": partial(
        layers_apart,
        optax_ext.xadam(RATE),
        lambda tree: {
            path: 0 for path, x in by_path(tree).items() if len(x.shape) > 1 and x.shape[0] <= 4
        },
    ),
    "torch_optim.reduce_lr_on_plateau": partial(
        torch_optim.reduce_lr_on_plateau, torch_optim.adam, learning_rate=RATE
    ),
    "torch_optim.clip_grad_norm": partial(torch_optim.clip_grad_norm, 1.0),
    "torch_optim.clip_grad_value": partial(torch_optim.clip_grad_value, 0.5),
}


# Each is built like an optimizer that the quick tests cover, or compiles for long, as SOAP does.
_ALIKE = {"sophia", "soap", "schedule_free_sgd", "huggingface.adafactor"} | {
    f"torch_optim.{name}"
    for name in ("adam", "adamax", "nadam", "radam", "rmsprop", "adagrad", "adadelta")
}


def each_of(names):
    cases = [pytest.param(x, marks=pytest.mark.slow if x in _ALIKE else ()) for x in names]
    return pytest.mark.parametrize("name", cases)


every_optimizer = each_of(OPTIMIZERS)
every_transform = each_of(TRANSFORMS)
# A `scale_by_` form is its optimizer's own rule, so one of them stands for all.
every_rule = each_of(x for x in TRANSFORMS if "scale_by_" not in x or x == "scale_by_lion")
both_axis_types = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
SPECS = {"thin": jax.P(None, "x"), "wide": jax.P("x", None)}  # For `make_params`.


def make_mesh(kind=AxisType.Auto, size=4):
    return jax.make_mesh((size,), ("x",), (kind,), devices=jax.devices()[:size])


def make_params(dtype=None):
    """One leaf that Adafactor factors and one that it does not. Muon wants matrices."""
    rng = np.random.default_rng(0)
    shapes = {"thin": (4, 8), "wide": (16, 20)}
    return {k: jnp.asarray(rng.normal(size=s), dtype or float) for k, s in shapes.items()}


def alike_params(dtype=None):
    """Matrices for two packs, one of which Adafactor factors, and a matrix that is in neither."""
    rng = np.random.default_rng(0)
    shapes = {"a": (4, 8), "b": (16, 17), "c": (4, 8), "d": (3, 5), "e": (16, 17), "f": (4, 8)}
    return {k: jnp.asarray(rng.normal(size=s), dtype or float) for k, s in shapes.items()}


def large_params(dtype=None):
    """Leaves that 8-bit state quantises: whole blocks in a row, across rows, and a short block."""
    rng = np.random.default_rng(0)
    shapes = {"rows": (16, 256), "across": (64, 72), "ragged": (68, 65), "small": (4, 8)}
    return {k: jnp.asarray(rng.normal(size=s), dtype or float) for k, s in shapes.items()}


def gradient(params):
    """Leaf by leaf, so that it serves any tree."""
    return jax.tree.map(lambda p: jnp.sin(3 * p) + p / 2, params)


def step(tx, params, state, grads=None):
    grads = gradient(params) if grads is None else grads
    updates, state = tx.update(grads, state, params, grad_fn=gradient)
    return optax.apply_updates(params, updates), state


def run(tx, params, steps=3, state=None):
    """The parameters and state after some jitted steps."""
    state = jax.jit(tx.init)(params) if state is None else state
    advance = jax.jit(partial(step, tx))
    for _ in range(steps):
        params, state = advance(params, state)
    return params, state


def descend(tx, params, steps, gradient):
    """`run` for many steps, in one program."""

    def advance(carry, _):
        return step(tx, *carry, gradient(carry[0])), None

    return jax.jit(lambda p: jax.lax.scan(advance, (p, tx.init(p)), length=steps)[0])(params)


@functools.cache
def plain_run(name):
    """What three steps give in float64 with nothing around the transformation."""
    with jax.enable_x64(True):
        return jax.device_get(run(TRANSFORMS[name](), make_params())[0])


def assert_same_path(found, wanted, start, tolerance=1e-9):
    """Leaf by leaf, as a share of the distance travelled."""
    for a, b, p in zip(*map(jax.tree.leaves, (found, wanted, start)), strict=True):
        a, b, p = (np.asarray(x, np.float64) for x in (a, b, p))
        assert np.linalg.norm(a - b) < tolerance * np.linalg.norm(b - p)


def reordered_bound(name):
    """The bound where sums may be taken in another order."""
    return TABLE[name].tolerance if name in TABLE else 1e-9


def assert_sharded_like(state, params, name):
    """The arrays of state that have a parameter's shape are sharded like it, and there are some."""
    leaves = jax.tree.leaves(state)
    pairs = [(x, p) for x in leaves for p in jax.tree.leaves(params) if x.shape == p.shape]
    assert all(x.sharding.is_equivalent_to(p.sharding, p.ndim) for x, p in pairs)
    # These keep nothing, or only arrays of other shapes.
    others = ("torch_optim.clip_grad_norm", "torch_optim.clip_grad_value", "torch_optim.adafactor")
    assert bool(pairs) == (name not in (*others, "in_layout", "add_cautious_weight_decay"))


def assert_identical(found, wanted):
    assert jax.tree.structure(found) == jax.tree.structure(wanted)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
        np.testing.assert_array_equal(a, b, strict=True)


def types(tree):
    return jax.tree.map(lambda x: (x.shape, x.dtype, getattr(x, "weak_type", False)), tree)
