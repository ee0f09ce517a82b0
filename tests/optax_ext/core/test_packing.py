"""`pack=True` changes the layout of a state, and no step."""

import inspect
import pickle
from collections import OrderedDict
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization
from flax.training.train_state import TrainState
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optax_ext
from optax_ext import repack, torch_optim
from parity_tests.suite.older_versions import multi_steps, sharded
from tests.optax_ext.problem import (
    OPTIMIZERS,
    RATE,
    TRANSFORMS,
    alike_params,
    assert_identical,
    assert_same_path,
    gradient,
    make_mesh,
    reordered_bound,
    run,
    step,
    types,
)

pytestmark = pytest.mark.usefixtures("x64")
PACKABLE = [name for name, x in TRANSFORMS.items() if "pack" in inspect.signature(x).parameters]
# A rule that treats all entries alike and one that is mapped over the rows take different paths.
FORMS = ["prodigy-sliced", "adafactor_bv"]
each_form = pytest.mark.parametrize("name", FORMS)
each = pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.slow] * (x not in FORMS)) for x in PACKABLE]
)
MASK = {key: key in "abd" for key in "abcdef"}
lion = partial(optax_ext.lion, RATE, pack=True)


def groups(tree):
    return sorted(sorted(pack.paths) for pack in tree.packs.values())


def assert_same_run(make, params, tolerance=1e-9):
    """`make` takes `pack`. The two runs' states are returned."""
    (wanted, plain), (found, packed) = (run(make(pack=x), params) for x in (False, True))
    assert len(jax.tree.leaves(packed)) < len(jax.tree.leaves(plain))
    assert_same_path(found, wanted, params, tolerance)
    return plain, packed


def test_every_optimizer_and_direction_can_be_packed():
    wanted = {*OPTIMIZERS, *(name for name in TRANSFORMS if "scale_by_" in name)}
    assert wanted - {*PACKABLE} == {"muon", "soap"}  # They stack their leaves in any case.
    with pytest.raises(TypeError, match="pack must be True or False, got 'no'"):
        optax_ext.lion(pack="no")


@each
def test_the_steps_and_the_state_are_those_of_the_plain_run(name):
    decay = {} if "scale_by_" in name else dict(weight_decay=lambda n: 0.1 + n / 9, mask=MASK)
    make, bound = partial(TRANSFORMS[name], **decay), reordered_bound(name)
    plain, packed = assert_same_run(make, alike_params(), bound)
    converted = repack(packed, like=plain)
    jax.tree.map(partial(np.testing.assert_allclose, rtol=bound, atol=bound), *[
        optax.tree.cast(state, float) for state in (converted, plain)
    ])  # fmt: skip
    assert_identical(
        repack(converted, jax.eval_shape(make(pack=True).init, alike_params())), packed
    )


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@each
def test_a_step_keeps_its_types_and_lowers_for_accelerators(name, dtype):
    tx, params = TRANSFORMS[name](pack=True), alike_params(dtype)
    with jax.enable_x64(False), jax.numpy_dtype_promotion("strict"):
        state = jax.eval_shape(tx.init, params)
        advance = jax.jit(partial(step, tx))
        assert types(advance.eval_shape(params, state)) == types((params, state))
        exported = jax.export.export(advance, platforms=["cpu", "cuda", "tpu"])(params, state)
    assert "custom_call" not in exported.mlir_module()


@each_form
def test_leaves_of_mixed_precision_keep_their_own(name):
    dtypes = dict(a="bfloat16", b="float16", c="bfloat16", d="float64", e="float16", f="float32")
    params = {key: x.astype(dtypes[key]) for key, x in alike_params().items()}
    grads = jax.jit(gradient)(params)  # Fused into a step, they might not be rounded.
    both = (TRANSFORMS[name](weight_decay=0.5, mask=MASK, pack=pack) for pack in (True, False))
    found, wanted = (jax.jit(partial(step, tx))(params, tx.init(params), grads)[0] for tx in both)
    assert types(found) == types(params)
    assert_same_path(found, wanted, params, 1e-5)


def test_only_small_leaves_of_one_shape_and_dtype_are_packed():
    kinds = {
        "small": ((2**18 - 1,), "float32"),
        "half": ((2**18 - 1,), "bfloat16"),
        "large": ((2**18,), "float32"),
        "empty": ((0,), "float32"),
    }
    params = {name: [jax.ShapeDtypeStruct(*kind)] * 2 for name, kind in kinds.items()}
    mu = jax.eval_shape(lion().init, params).mu
    assert groups(mu) == [["half.0", "half.1"], ["small.0", "small.1"]]
    assert mu.rest["small"] == [None, None]
    assert mu.rest["large"][0].shape == (2**18,)


def test_with_nothing_to_pack_the_state_is_plain():
    params = {"a.b": jnp.ones(2), "a": {"b": jnp.ones(2)}, "c": jnp.ones(2)}  # Two share a path.
    assert_identical(lion().init(params), lion(pack=False).init(params))


def test_rows_are_in_the_order_of_their_paths_whatever_the_tree():
    leaves = [jnp.full(2, float(k)) for k in range(11)]
    trees = leaves, {str(k): x for k, x in enumerate(leaves)}
    first, second = (optax_ext.prodigy(pack=True).init(tree).p0.packs for tree in trees)
    assert_identical(first, second)
    assert next(iter(first.values())).rows[:, 0].tolist() == [0, 1, 10, *range(2, 10)]


def test_the_state_decides_and_not_the_option_or_the_mask():
    params, options = alike_params(), dict(weight_decay=0.5, mask=MASK)
    wanted, _ = run(lion(pack=False, **options), params)
    for made, used in [(True, False), (False, True)]:
        found, _ = run(lion(pack=used, **options), params, state=lion(pack=made).init(params))
        assert_same_path(found, wanted, params)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda p: p | {"c": p["c"].astype("float32")}, r"packs a with c, but in params .*float32"),
        (lambda p: p | {"c": p["c"].T}, r"packs a with c, but in params .*8,4"),
        (lambda p: p | {"g": p["a"]}, "made for other parameters: only one has g"),
        (lambda p: {k: p[k] for k in "abcde"}, "made for other parameters: only one has f"),
    ],
)
def test_other_parameters_are_refused(change, message):
    other = change(alike_params())
    with pytest.raises(ValueError, match=message):
        lion().update(other, lion().init(alike_params()), other)


def test_parameters_in_another_order_are_refused():
    params = {"a": jnp.ones(2), "b": jnp.ones(2), "c": jnp.ones(1), "d": jnp.ones(3)}
    other = OrderedDict(reversed(params.items()))
    with pytest.raises(ValueError, match="in another order"):
        lion().update(other, lion().init(params), other)


def test_checkpoints_open_only_with_their_own_packing(tmp_path):
    def params(halves):  # Both packings have two packs, of the same shapes and dtypes of state.
        return {k: jnp.full(3, ord(k), "bfloat16" if k in halves else "float32") for k in "abcd"}

    _, saved = run(lion(), params("ac"), 1)
    own, other = lion().init(params("ac")), lion().init(params("ad"))
    assert_identical(serialization.from_bytes(own, data := serialization.to_bytes(saved)), saved)
    assert_identical(pickle.loads(pickle.dumps(saved)), saved)
    with pytest.raises(ValueError, match="pack_"):
        serialization.from_bytes(other, data)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "step", saved)
        checkpointer.wait_until_finished()
        assert_identical(checkpointer.restore(tmp_path / "step", own), saved)
        with pytest.raises(ValueError, match="pack_"):
            checkpointer.restore(tmp_path / "step", other)
    plain = lion(pack=False).init(params("ac"))
    assert_identical(repack(repack(saved, other), plain), repack(saved, plain))


@pytest.mark.parametrize(
    ("like", "message"),
    [
        (lambda p: optax_ext.xadam(1.0, pack=True).init(p), r"like has nu\.d, which opt_state"),
        (lambda p: lion().init({k: p[k] for k in "abcde"}), r"opt_state has mu\.f, which like"),
        (lambda p: serialization.to_state_dict(lion().init(p)), "and not dicts made from them"),
        (lambda p: lion(state_dtype="float32").init(p), r"float64 \(3, 5\) in opt_state"),
    ],
)
def test_repack_refuses_another_state(like, message):
    with pytest.raises(ValueError, match=message):
        repack(lion().init(alike_params()), like(alike_params()))


def test_a_batch_of_states_is_converted_only_under_vmap():
    params = {"a": jnp.arange(6.0).reshape(2, 3), "b": jnp.ones((2, 3))}  # As many as the rows.
    packed, plain = (jax.vmap(optax_ext.prodigy(pack=x).init)(params) for x in (True, False))
    for state, like in (packed, plain), (plain, packed):
        with pytest.raises(ValueError, match=r"batch of packed states, .* shape \(2,\)"):
            repack(state, like)
        assert_identical(jax.vmap(repack)(state, like), like)


WRAPPERS = {
    "inject_hyperparams": lambda pack: optax.inject_hyperparams(optax_ext.lion)(
        RATE, weight_decay=0.5, mask=MASK, pack=pack
    ),
    "partition": lambda pack: optax.partition(
        {True: torch_optim.adafactor(pack=pack), False: lion(pack=pack)},
        {key: key in "abc" for key in MASK},
    ),
    "MultiSteps": lambda pack: multi_steps(lion(pack=pack), 2),
    "in_layout": lambda pack: optax_ext.in_layout(
        optax_ext.prodigy(d0=0.1, slice_p=3, pack=pack), partial(jax.tree.map, jnp.transpose)
    ),
    "per_layer": lambda pack: optax_ext.per_layer(torch_optim.adafactor(pack=pack), {"a": 0}),
    "master_weights": lambda pack: optax_ext.master_weights(lion(pack=pack)),
    "sam": lambda pack: optax_ext.sam(lion(pack=pack)),
}


@pytest.mark.parametrize("name", WRAPPERS)
@pytest.mark.slow
def test_inside_a_wrapper(name):
    params = alike_params("bfloat16" if name == "master_weights" else None)
    plain, packed = assert_same_run(WRAPPERS[name], params)
    assert types(repack(packed, plain)) == types(plain)
    assert_identical(repack(repack(packed, plain), packed), packed)


def test_the_hessian_and_the_diagnostics_of_a_part_of_the_tree():
    @partial(jax.jit, static_argnums=1)
    def program(params, pack):
        tx = optax_ext.sophia_g(RATE, batch_size=500, pack=pack)
        tx = optax.masked(tx, {key: key != "c" for key in params})
        estimate = jax.tree.map(jnp.square, params)
        state = optax_ext.update_hessian(tx.init(params), lambda: estimate, every=2)
        state = optax_ext.update_hessian(state, estimate | {"f": estimate["f"] * jnp.inf})
        params, state = step(tx, params, state)
        return params, optax_ext.diagnostics(state)

    (found, numbers), (wanted, plain) = (program(alike_params(), x) for x in (True, False))
    assert_same_path(found, wanted, alike_params())
    assert numbers == plain
    assert numbers["sophia_skipped_estimates"] == 1
    assert 0 < numbers["sophia_unclipped"] < 1


@pytest.mark.slow
@each_form
def test_derivatives_and_batches(name):
    def loss(rate, pack):
        tx = TRANSFORMS[name].func(rate, **options, weight_decay=rate, mask=MASK, pack=pack)
        params = alike_params()
        start = params, tx.init(params)
        params, _ = jax.lax.fori_loop(0, 2, lambda _, carry: step(tx, *carry), start)
        return optax.tree.norm(params)

    options = TRANSFORMS[name].keywords
    slopes = (
        jax.jit(jax.vmap(jax.grad(partial(loss, pack=pack))))(jnp.array([0.05, 0.1]))
        for pack in (True, False)
    )
    np.testing.assert_allclose(*slopes, rtol=1e-9)


class Weights(nnx.Module):
    def __init__(self):
        for name, value in alike_params().items():
            sharding = sharded("x", None) if name == "c" else {}
            setattr(self, name, nnx.Param(jnp.copy(value), **sharding))


@each_form
@pytest.mark.slow
def test_nnx_optimizer_leaves_a_sharded_variable_alone(name):
    @nnx.jit
    def advance(model, optimizer):
        optimizer.update(model, gradient(nnx.state(model)))

    with jax.set_mesh(make_mesh()):
        optimizer = nnx.Optimizer(model := Weights(), TRANSFORMS[name](pack=True), wrt=nnx.Param)
        for _ in range(3):
            advance(model, optimizer)
        assert optimizer.opt_state.mu.rest["c"][...].sharding.spec[0] == "x"
        saved = nnx.to_pure_dict(nnx.state(optimizer))
        optimizer = nnx.Optimizer(model, optimizer.tx, wrt=nnx.Param)
        like = nnx.to_pure_dict(nnx.state(optimizer))
        nnx.update(optimizer, serialization.from_bytes(like, serialization.to_bytes(saved)))
        plain = nnx.Optimizer(model, TRANSFORMS[name](), wrt=nnx.Param)
        plain.opt_state = repack(optimizer.opt_state, plain.opt_state)
        advance(model, plain)
    assert groups(optimizer.opt_state.mu) == [["a", "f"], ["b", "e"]]
    assert_same_path(
        nnx.state(model), run(TRANSFORMS[name](), alike_params(), 4)[0], alike_params()
    )


def test_train_state_leaves_a_partitioned_leaf_alone():
    names = {"c": ("x", None)}
    params = {k: nn.Partitioned(x, names.get(k, (None, None))) for k, x in alike_params().items()}
    state = TrainState.create(apply_fn=None, params=params, tx=lion())
    advance = jax.jit(lambda state: state.apply_gradients(grads=gradient(state.params)))
    state = advance(advance(advance(state)))
    assert groups(state.opt_state.mu) == [["a", "f"], ["b", "e"]]
    assert nn.get_partition_spec(state).opt_state.mu.rest["c"] == P("x", None)
    assert_same_path(state.params, run(lion(pack=False), alike_params())[0], alike_params())


SPECS = {key: P("x") if key in "bce" else P() for key in MASK}


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@each_form
def test_on_a_mesh_the_packing_is_the_same_under_jit_and_outside_it(name, kind):
    tx, mesh = TRANSFORMS[name](pack=True), make_mesh(kind)
    params = jax.device_put(alike_params(), {k: NamedSharding(mesh, x) for k, x in SPECS.items()})
    with jax.set_mesh(mesh):
        end, state = run(tx, params)
        assert types(tx.init(params)) == types(state)
    assert_same_path(end, run(TRANSFORMS[name](), alike_params())[0], params)
    if kind == AxisType.Explicit:
        assert groups(state.mu) == [["a", "f"]]
    else:
        (pack,) = (x for x in state.mu.packs.values() if "b" in x.paths)
        assert pack.rows.sharding.spec[:2] == (None, "x")


def test_repack_keeps_the_sharding_of_a_packed_leaf():
    sharding = NamedSharding(make_mesh(), P("x"))
    params = jax.device_put([jnp.ones((4, 2)), jnp.ones((4, 2))], sharding)
    plain = repack(packed := lion().init(params), lion(pack=False).init(params))
    assert [x.sharding for x in plain.mu] == [sharding, sharding]
    assert jax.tree.leaves(repack(plain, packed).mu)[0].sharding.spec == P(None, "x")


def test_shard_map_packs_the_replicated_leaves_and_refuses_a_pack_of_both_kinds():
    tx = optax_ext.xadam(RATE, axis_name="x", pack=True)
    mapped = partial(jax.shard_map, mesh=make_mesh(), in_specs=(SPECS,), out_specs=SPECS)
    end = jax.jit(mapped(lambda p: step(tx, p, tx.init(p))[0]))(params := alike_params())
    assert_same_path(end, run(optax_ext.xadam(RATE), params, 1)[0], params)

    shards = {k: x[: len(x) // 4] if SPECS[k] else x for k, x in params.items()}
    state = tx.init(shards | {"a": shards["c"]})
    params["a"] = shards["c"]  # One shard of c has its shape, but counts four times in the norm.
    with pytest.raises(ValueError, match="packs a with c"):
        jax.jit(mapped(lambda p: step(tx, p, state)[0]))(params)


def test_shard_map_follows_a_state_that_was_packed_outside_it():
    tx, params = optax_ext.xadam(RATE, axis_name="x", pack=True), alike_params()
    state, specs = tx.init(params), SPECS | {"c": P()}
    state_specs = jax.tree.map(lambda x: P(None, "x") if x.shape == (2, 16, 17) else P(), state)
    both = specs, state_specs
    mapped = jax.shard_map(partial(step, tx), mesh=make_mesh(), in_specs=both, out_specs=both)
    end, _ = jax.jit(mapped)(params, state)
    assert_same_path(end, run(optax_ext.xadam(RATE), params, 1)[0], params)


@pytest.mark.real_compiler
def test_the_arithmetic_is_compiled_once_and_the_state_is_donated():
    def compiled(count):
        tx, params = torch_optim.adamw(pack=True), [jnp.ones(5)] * count
        advance = jax.jit(partial(step, tx), donate_argnums=(0, 1))
        return advance.lower(params, tx.init(params), params).compile().as_text()

    few, many = compiled(2), compiled(12)
    assert 0 < many.count(" sqrt(") == few.count(" sqrt(")
    assert many.partition("\n")[0].count("-alias") == 12 + 3
