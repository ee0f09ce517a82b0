"""Every transformation inside Optax's wrappers and JAX's transforms equals its plain run."""

import re
from collections import namedtuple
from functools import partial

import jax
import jax.numpy as jnp
import optax
import pytest

import optax_ext
from benchmarks.optimizer_table import TABLE
from optax_ext import torch_optim
from parity_tests.suite.older_versions import multi_steps
from tests.optax_ext.problem import (
    TRANSFORMS,
    assert_identical,
    assert_same_path,
    every_rule,
    every_transform,
    gradient,
    make_params,
    plain_run,
    run,
    step,
    types,
)

pytestmark = pytest.mark.usefixtures("x64")
# Optax's wrappers and JAX's loops see an optimizer only through the shared `_rule.py`. So they are
# run on one of each form: state with scalars, state of other shapes, a direction, and all that does
# not use that file. What depends on an optimizer's own code is run on every one.
FORMS = [
    "prodigy-sliced",
    "adafactor_bv",
    "scale_by_lion",
    *(x for x in TRANSFORMS if x not in TABLE and not re.match("scale_by|prodigy|add_", x)),
]
each_form = pytest.mark.parametrize("name", FORMS)
# SAM refuses these wrappers, as test_sam.py shows.
each_form_but_sam = pytest.mark.parametrize("name", [name for name in FORMS if name != "sam"])


def test_the_table_holds_every_exported_transformation():
    exported = {
        prefix + name
        for prefix, module in (
            ("", optax_ext),
            ("torch_optim.", torch_optim),
            ("huggingface.", optax_ext.huggingface),
        )
        for name in module.__all__
        if getattr(getattr(module, name), "__annotations__", {}).get("return")
        is optax.GradientTransformationExtraArgs
    }
    assert exported - set(TRANSFORMS) == {"get_optimizer", "huggingface.get_optimizer"}
    is_optimizer = {k for k, f in TRANSFORMS.items() if "weight_decay" in f.func.__annotations__}
    is_optimizer.remove("add_cautious_weight_decay")
    assert is_optimizer - {"prodigy-sliced", "xadam-8bit"} == TABLE.keys()


@each_form_but_sam
def test_chain(name):
    tx = optax.chain(optax.identity(), TRANSFORMS[name](), optax.scale(2.0), optax.scale(0.5))
    assert_same_path(run(tx, make_params())[0], plain_run(name), make_params())


@pytest.mark.parametrize("wrapper", ["partition", "masked"])
@each_form
def test_on_part_of_a_tree(name, wrapper):
    params, tx = {"ours": make_params(), "other": jnp.ones(3)}, TRANSFORMS[name]()
    if wrapper == "partition":
        tx = optax.partition({"a": tx, "b": optax.sgd(0.1)}, {"ours": "a", "other": "b"})
    else:
        tx = optax.masked(tx, {"ours": True, "other": False})
    if name == "sam":
        with pytest.raises(ValueError, match="outermost"):
            tx.init(params)
    else:
        assert_same_path(run(tx, params)[0]["ours"], plain_run(name), make_params())


@each_form_but_sam
def test_multi_steps(name):
    tx = multi_steps(TRANSFORMS[name](), 2)
    assert_same_path(run(tx, make_params(), 6)[0], plain_run(name), make_params())


@each_form_but_sam
def test_apply_if_finite(name):
    tx, params = optax.apply_if_finite(TRANSFORMS[name](), 5), make_params()
    state = tx.init(params)
    advance = jax.jit(lambda p, s, k: step(tx, p, s, optax.tree.scale(k, gradient(p))))
    for factor in (1.0, jnp.nan, 1.0, jnp.inf, 1.0):
        params, state = advance(params, state, factor)
    assert_same_path(params, plain_run(name), make_params())


@every_transform
def test_inject_hyperparams(name):
    factory = TRANSFORMS[name]
    structural = {
        "prodigy-sliced": "slice_p",
        "in_layout": "view",
        "per_layer": "axes_of",
        "torch_optim.reduce_lr_on_plateau": ("optimizer", "patience", "cooldown"),
    }.get(name, ())
    tx = optax.inject_hyperparams(factory.func, structural)(*factory.args, **factory.keywords)
    assert_same_path(run(tx, make_params())[0], plain_run(name), make_params())


def _moments(state):
    return state._replace(gram=None, basis=None)


@every_transform
def test_map_params_finds_the_state_that_belongs_to_parameters(name):
    tx, params = TRANSFORMS[name](), make_params()
    state = jax.eval_shape(tx.init, params)
    keys = {k: k for k in params}
    if name == "per_layer":  # Its state has a tuple of layers for each stacked leaf.
        keys["thin"] = ("thin",) * len(params["thin"])
    if name == "soap":  # Two of its trees have a matrix for each axis of a leaf.
        state, tx = _moments(state), tx._replace(init=lambda p, init=tx.init: _moments(init(p)))
    owners = optax.tree.map_params(
        tx, lambda _, key: key, state, keys, transform_non_params=lambda _: ""
    )
    for leaf, owner in zip(jax.tree.leaves(state), jax.tree.leaves(owners), strict=True):
        assert leaf.size <= params[owner].size if owner else leaf.shape == ()


@each_form
def test_scan(name):
    tx, params = TRANSFORMS[name](), make_params()
    loop = partial(jax.lax.scan, lambda carry, _: (step(tx, *carry), None), length=3)
    (end, _), _ = jax.jit(loop)((params, tx.init(params)))
    assert_same_path(end, plain_run(name), params)


@every_rule
def test_vmap_keeps_runs_apart(name):
    tx, params = TRANSFORMS[name](), make_params()
    both = jax.tree.map(lambda p: jnp.stack([p, 7 * p]), params)
    state, advance = jax.jit(jax.vmap(tx.init))(both), jax.jit(jax.vmap(partial(step, tx)))
    for _ in range(3):
        both, state = advance(both, state)
    assert_same_path(jax.tree.map(lambda p: p[0], both), plain_run(name), params)


@every_rule
def test_donation_without_a_retrace(name):
    tx, params, traces = TRANSFORMS[name](), make_params(), []

    @partial(jax.jit, donate_argnums=(0, 1))
    def advance(params, state):
        traces.append(None)
        return step(tx, params, state)

    state = tx.init(params)
    for _ in range(3):
        old, (params, state) = params, advance(params, state)
    assert old["wide"].is_deleted()
    assert len(traces) == 1
    assert_same_path(params, plain_run(name), make_params())


@every_transform
def test_eval_shape(name):
    tx, params = TRANSFORMS[name](), make_params()
    state = jax.eval_shape(tx.init, params)
    assert types(state) == types(tx.init(params))
    assert types(jax.eval_shape(partial(step, tx), params, state)) == types((params, state))


Pair = namedtuple("Pair", "first second")


@jax.tree_util.register_pytree_node_class
class Module:
    """A callable tree, as in Equinox."""

    def __init__(self, weight):
        self.weight = weight

    def __call__(self, x):
        raise AssertionError("a tree was taken for a function")

    def tree_flatten(self):
        return (self.weight,), None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(*children)


@each_form
def test_any_tree_as_parameters(name):
    flat = make_params()
    params = Pair((flat["thin"], None, {}), [Module(flat["wide"])])
    end = run(TRANSFORMS[name](), params)[0]
    assert jax.tree.structure(end) == jax.tree.structure(params)
    assert_same_path(end, plain_run(name), params)


@pytest.mark.parametrize("params", [{}, jax.ShapeDtypeStruct((2, 2), jnp.float32)])
@every_transform
def test_an_empty_tree_and_a_bare_array(name, params):
    tx = TRANSFORMS[name]()
    state = jax.eval_shape(tx.init, params)
    assert types(jax.eval_shape(partial(step, tx), params, state)) == types((params, state))


@pytest.mark.parametrize(
    "mask",
    [
        Module(Pair(True, [False, False])),
        Module(Pair(True, False)),
        lambda params: jax.tree.map(lambda p: p.ndim == 2, params),
    ],
    ids=["tree", "prefix", "function"],
)
def test_any_tree_as_a_mask(mask):
    params = Module(Pair(jnp.ones((1, 1)), [jnp.ones(1), jnp.ones(())]))
    tx = optax_ext.lion(1.0, weight_decay=0.5, weight_decay_mask=mask)
    end, _ = step(tx, params, tx.init(params), optax.tree.zeros_like(params))
    assert_identical(end, Module(Pair(jnp.full((1, 1), 0.5, float), [jnp.ones(1), jnp.ones(())])))


@pytest.mark.parametrize("name", ["lion", "sophia", "sophia_g", "adafactor_bv", "xadam"])
def test_an_optimizer_is_its_direction_with_decay_and_a_rate(name):
    chained = optax.chain(
        TRANSFORMS[f"scale_by_{name}"](), optax.add_decayed_weights(0.1), optax.scale(-0.05)
    )
    whole = run(TRANSFORMS[name](weight_decay=0.1), make_params())[0]
    assert_same_path(run(chained, make_params())[0], whole, make_params())
    direction, params = TRANSFORMS[f"scale_by_{name}"](), make_params()
    without_params = jax.eval_shape(direction.update, params, direction.init(params))[0]
    assert types(without_params) == types(params)


@pytest.mark.parametrize("wrap", [optax_ext.sam, optax_ext.master_weights])
@pytest.mark.parametrize("inner", [lambda tx: tx, lambda tx: optax.MultiSteps(tx, 1)])
def test_wrappers_forward_extra_arguments(wrap, inner):
    tx, params = wrap(inner(optax_ext.xadam(0.1))), make_params(jnp.float32)
    update = jax.jit(partial(tx.update, grad_fn=gradient))
    full, half = (update(params, tx.init(params), params, lr_scale=k)[0] for k in (1.0, 0.5))
    assert_identical(half, optax.tree.scale(0.5, full))
