"""`state_dtype="8bit"`. The contract tests cover it too, and the checker's suite has torchao."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optax_ext
from optax_ext import torch_optim
from optax_ext._core._codes import decode, encode
from optax_ext._core._quantization import Storage, dequantize, quantize
from parity_tests.suite.older_versions import sharded
from tests.optax_ext.problem import (
    OPTIMIZERS,
    RATE,
    assert_identical,
    assert_same_path,
    every_optimizer,
    gradient,
    large_params,
    run,
    step,
    types,
)

BITS = Storage.of("8bit")
both_signs = pytest.mark.parametrize("signed", [True, False])


def eight_bit(name, **options):
    return OPTIMIZERS[name](RATE, state_dtype="8bit", **options)


def table(signed):
    """The paper's values, written out one by one."""
    values = [0.0, 1.0]
    for decade in range(7):
        edges = np.linspace(0.1, 1, 2 ** (decade + (not signed)) + 1) * 10.0 ** (decade - 6)
        middles = (edges[1:] + edges[:-1]) / 2
        values += [*middles, *(-middles if signed else [])]
    return np.sort(values)


@both_signs
def test_the_codes_stand_for_the_table_and_each_value_gets_the_nearest(signed):
    codes, values = np.arange(256, dtype=np.uint8), table(signed)
    np.testing.assert_allclose(jax.jit(decode, static_argnums=1)(codes, signed), values, rtol=1e-6)
    near = [values[:-1] + share * np.diff(values) for share in (0, 0.499, 0.501, 1)]
    found = jax.jit(encode, static_argnums=1)(np.float32(near), signed)
    np.testing.assert_array_equal(found, [codes[:-1], codes[:-1], codes[1:], codes[1:]])


@pytest.mark.parametrize(
    ("shape", "scales"),
    [
        ((4096,), (16,)),
        ((4099,), (17,)),
        ((16, 512), (16, 2)),
        ((64, 72), (18,)),
        ((67, 65), (18,)),
        ((3, 24, 64), (3, 6)),
        ((3, 3, 5, 101), (18,)),
    ],
    ids=str,
)
def test_blocks_are_256_entries_in_row_major_order(shape, scales):
    x = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    slot = jax.jit(lambda x: quantize(x, BITS.signed(x)))(x)
    blocks = np.split(x.ravel(), range(256, x.size, 256))
    assert slot.scales.shape == scales
    np.testing.assert_array_equal(np.ravel(slot.scales), [abs(b).max() for b in blocks])
    wanted = np.concatenate(
        [
            table(True)[abs(b[:, None] / abs(b).max() - table(True)).argmin(1)] * abs(b).max()
            for b in blocks
        ]
    )
    np.testing.assert_allclose(np.ravel(jax.jit(dequantize)(slot)), wanted, rtol=1e-6)


def test_a_small_leaf_is_not_rounded():
    params = {"small": jnp.linspace(0, 1, 4095), "empty": jnp.zeros((0, 3)), "scalar": jnp.ones(())}
    found, wanted = (run(torch_optim.adamw(state_dtype=d), params)[0] for d in ("8bit", None))
    assert_identical(found, wanted)


@pytest.mark.parametrize(
    ("name", "options", "most"),
    [
        ("lion", {}, 1.1),
        *((name, {}, 2.2) for name in OPTIMIZERS if re.match(r"(?!schedule).*(adam|sophia)", name)),
        ("prodigy", {"slice_p": 11}, 3.1),
        ("schedule_free_adamw", {}, 5.1),
        ("adafactor_bv", {"momentum_dtype": "8bit"}, 1.1),
    ],
    ids=str,
)
def test_bytes_of_state_per_parameter(name, options, most):
    shapes = [(50257, 768), (768, 3072), (3072, 768), (1001, 1001), (768,), (3072,)]
    params = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    state = jax.eval_shape(eight_bit(name, **options).init, params)
    held = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state))
    assert held / sum(p.size for p in params) <= most


@every_optimizer
def test_it_stays_near_the_float32_run_and_finite_and_nan_gets_through(name):
    params = {"w": large_params()["ragged"]}
    tx = eight_bit(name)
    advance, state = jax.jit(partial(step, tx)), jax.jit(tx.init)(params)
    end, last = params, state
    for _ in range(3):
        end, last = advance(end, last, gradient(end))
    assert_same_path(end, run(OPTIMIZERS[name](RATE), params)[0], params, 0.1)
    assert types(last) == types(state)

    zero = jnp.zeros_like(params["w"])
    for g in (zero, zero.at[9, 9].set(1e18), gradient(params["w"]), zero):
        params, state = advance(params, state, {"w": g})
        assert all(np.isfinite(x).all() for x in jax.tree.leaves((params, state)))
    assert np.isnan(advance(params, state, {"w": zero.at[9, 9].set(jnp.nan)})[0]["w"][9, 9])


def test_a_square_that_overflows_spoils_no_neighbour():
    tx, params = eight_bit("torch_optim.adamw"), jnp.ones(4096)
    advance, state = jax.jit(partial(step, tx)), tx.init(params)
    for g in (params.at[0].set(1e30), params, params):
        params, state = advance(params, state, g)
    assert np.isfinite(params).all()


@pytest.mark.parametrize(
    ("make", "is_safe"),
    [
        (partial(optax_ext.xadam, max_grad_norm=0), True),
        (partial(torch_optim.adamw, like_torchao=True), False),
        (torch_optim.adamw, True),
    ],
)
def test_only_torchaos_rounding_takes_a_second_moment_beside_an_outlier_to_zero(make, is_safe):
    """The first moment is not zero, so the next step then divides it by eps alone."""
    tx, params = make(1.0, state_dtype="8bit"), jnp.zeros(4096)
    _, state = tx.update(jnp.full(4096, 1e-4).at[0].set(1.0), tx.init(params), params)
    assert (0 < abs(tx.update(params, state, params)[0][1]) < 10) == is_safe


@pytest.mark.slow
def test_without_torchaos_rounding_a_model_with_rare_tokens_trains():
    rng = np.random.default_rng(0)
    odds = np.arange(1, 1001) ** -1.1
    batches = rng.choice(1000, (400, 64), p=odds / odds.sum())
    start = {"table": rng.normal(size=(1000, 64)), "head": rng.normal(size=(64, 1000)) / 8}
    start = jax.tree.map(jnp.float32, start)

    def loss(p, x):
        logits = p["table"][x] @ p["head"]
        return optax.softmax_cross_entropy_with_integer_labels(logits, (7 * x + 3) % 50).mean()

    def final_loss(**options):
        tx = torch_optim.adamw(3e-3, **options)

        def one(carry, x):
            value, grads = jax.value_and_grad(loss)(carry[0], x)
            return step(tx, *carry, grads), value

        return float(jax.lax.scan(one, (start, tx.init(start)), batches)[1][-40:].mean())

    wanted = final_loss()
    assert final_loss(state_dtype="8bit") == pytest.approx(wanted, rel=0.1)
    assert final_loss(state_dtype="8bit", like_torchao=True) > 2 * wanted


def test_prodigy_finds_its_step_size_from_tiny_moments_and_keeps_its_start():
    params = large_params()["ragged"]

    def descend(tx):
        def one(carry, _):
            return step(tx, *carry, carry[0] * 1e-3), None

        return jax.lax.scan(one, (params, tx.init(params)), length=60)[0][1]

    found, wanted = (descend(optax_ext.prodigy(state_dtype=d)) for d in ("8bit", None))
    assert wanted.d > 1e-2
    assert float(found.d) == pytest.approx(float(wanted.d), rel=0.2)
    assert_identical(found.p0, params)
    half = params.astype(jnp.bfloat16)
    assert_identical(optax_ext.prodigy(state_dtype="8bit").init(half).p0, half)


def test_the_slots_that_cannot_bear_8_bits_are_kept_wide():
    def quantised(tx):
        state = jax.eval_shape(tx.init, jnp.ones((64, 64)))._asdict()
        return {k for k, x in state.items() if any(y.dtype == "uint8" for y in jax.tree.leaves(x))}

    assert quantised(eight_bit("prodigy")) == {"mu", "nu"}
    assert quantised(eight_bit("torch_optim.rmsprop", centered=True, momentum=0.9)) == {"mu"}
    assert quantised(eight_bit("torch_optim.adagrad")) == set()
    assert quantised(eight_bit("huggingface.adafactor", b1=0.9)) == {"mu"}
    assert quantised(eight_bit("adafactor_bv", min_dim_size_to_factor=65)) == {"v"}


def test_a_sum_in_8_bits_would_stop_growing_beside_one_spike():
    """This is why Adagrad's is kept wide."""
    start = jnp.zeros(4096).at[0].set(1e4)
    add = lambda _, slot: quantize(dequantize(slot) + (start == 0), slot)  # noqa: E731
    slot = jax.lax.fori_loop(0, 1000, add, quantize(start, BITS.unsigned(start)))
    assert dequantize(slot)[1] < 100


@pytest.mark.parametrize("pack", [False, True])
def test_sophias_hessian_changes_only_when_an_estimate_is_accepted(pack):
    params = {"a": large_params()["ragged"], "b": -large_params()["ragged"]}
    tx = optax_ext.sophia_g(b2=0.5, state_dtype="8bit", pack=pack)
    refresh = jax.jit(partial(optax_ext.update_hessian, every=2))
    state = refresh(tx.init(params), params)
    plain = optax_ext.repack(state, optax_ext.sophia_g(state_dtype="8bit").init(params))
    zeros = optax.tree.zeros_like(params)
    assert_same_path(dequantize(plain.hessian), optax.tree.scale(0.5, params), zeros, 0.02)
    _, later = run(tx, params, 2, state)
    assert_identical(refresh(later, optax.tree.scale(jnp.nan, params)).hessian, state.hessian)
    assert 0 < jax.jit(optax_ext.diagnostics)(later)["sophia_unclipped"] < 1


@pytest.mark.parametrize("name", ["lion", "huggingface.adafactor"])
def test_a_pack_has_the_blocks_of_its_leaves(name):
    params = [large_params()["ragged"], -2 * large_params()["ragged"], jnp.ones(3), jnp.ones(3)]
    plain, packed = (run(eight_bit(name, b1=0.9, pack=pack), params, 1)[1] for pack in (0, 1))
    found = optax_ext.repack(packed, plain)
    assert_same_path(
        dequantize(found.mu), dequantize(plain.mu), optax.tree.zeros_like(params), 1e-3
    )
    assert_identical(optax_ext.repack(found, packed), packed)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.slow
def test_a_mesh_gives_the_same_codes_and_gathers_no_leaf(kind):
    layouts = {
        (16, 1024): P(None, "x"),
        (32, 768): P(None, "x"),
        (32, 576): P("x"),
        (28, 576): P(None, "x"),
        (64, 257): P("x"),
        (16388,): P("x"),
    }
    rng, tx = np.random.default_rng(0), optax_ext.lion(state_dtype="8bit")
    params = [rng.normal(size=shape).astype(np.float32) for shape in layouts]
    advance = jax.jit(lambda p, state: step(tx, p, state, p))
    wanted = advance(params, jax.jit(tx.init)(params))[1]
    mesh = jax.make_mesh((4,), ("x",), (kind,), devices=jax.devices()[:4])
    params = jax.device_put(params, [NamedSharding(mesh, spec) for spec in layouts.values()])
    state = tx.init(params)
    compiled = advance.lower(params, state).compile()
    found = compiled(params, state)[1]
    assert_identical(found, wanted)
    for new, old in zip(jax.tree.leaves(found.mu), jax.tree.leaves(state.mu), strict=True):
        assert new.sharding.is_equivalent_to(old.sharding, new.ndim)
    results = re.findall(r"= (.*) (?:all-\S+|collective-permute)\(", compiled.as_text())
    shapes = re.findall(r"\[([\d,]+)\]", " ".join(results))
    assert 0 < max(np.prod([int(n) for n in shape.split(",")]) for shape in shapes) <= 28 * 36


def test_shard_map_takes_sharded_scales_and_refuses_whole_ones():
    tx, params = optax_ext.lion(state_dtype="8bit"), large_params()["rows"]
    mesh = jax.make_mesh((4,), ("x",), (AxisType.Auto,), devices=jax.devices()[:4])

    def mapped(scales):
        specs = P("x"), optax_ext.LionState(P(), optax_ext.Quantized(P("x"), scales))
        function = jax.shard_map(partial(step, tx), mesh=mesh, in_specs=specs, out_specs=specs)
        return jax.jit(function)(params, tx.init(params))

    assert_identical(mapped(P("x"))[1], run(tx, params, 1)[1])
    with pytest.raises(ValueError, match=r"need scales of shape \(4, 1\), got \(16, 1\)"):
        mapped(P())


def test_nnx_keeps_the_sharding_of_the_codes():
    with jax.set_mesh(jax.make_mesh((2, 2), ("x", "y"), (AxisType.Auto,) * 2)):
        model = nnx.Dict(w=nnx.Param(large_params()["across"], **sharded("x", "y")))
        optimizer = nnx.Optimizer(model, eight_bit("torch_optim.adamw"), wrt=nnx.Param)
        nnx.jit(lambda m, o: o.update(m, gradient(nnx.state(m))))(model, optimizer)
    codes = optimizer.opt_state.nu.codes["w"][...]
    assert (codes.dtype, codes.max(), codes.sharding.spec) == (jnp.uint8, 255, P("x", "y"))


def test_with_bfloat16_weights_it_resumes_from_orbax_bit_for_bit(tmp_path):
    tx = optax_ext.stochastic_rounding(eight_bit("torch_optim.adamw"), jax.random.key(0))
    advance, start = jax.jit(partial(step, tx)), {"w": large_params("bfloat16")["across"]}
    saved = advance(start, tx.init(start))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "step", list(saved))
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "step", [start, tx.init(start)])
    assert_identical(advance(*restored), advance(*saved))
