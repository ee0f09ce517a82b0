"""Every optimizer lowers for TPU and for CUDA, on a machine that has neither."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ext
from benchmarks.optimizer_table import TABLE

PLATFORMS = ("tpu", "cuda")
RATE = optax.linear_schedule(1e-3, 1e-4, 100)

OPTIMIZERS = {name: row.factory(RATE, **row.optax_options) for name, row in TABLE.items()} | {
    "prodigy with slices": optax_ext.prodigy(RATE, slice_p=11),
    "sam": optax_ext.sam(optax_ext.lion(RATE)),
    "master_weights": optax_ext.master_weights(optax_ext.lion(RATE)),
    "stochastic_rounding": optax_ext.stochastic_rounding(
        optax_ext.lion(RATE, state_dtype="bfloat16"), np.array([0, 1], np.uint32)
    ),
}


def export(tx, dtype):
    def step(params, state, grads):
        updates, state = tx.update(grads, state, params, grad_fn=jnp.sin)
        return optax.apply_updates(params, updates), state

    params = jax.ShapeDtypeStruct((16, 24), dtype)
    jitted = jax.jit(step, donate_argnums=(0, 1), keep_unused=True)
    state = jax.eval_shape(tx.init, params)
    return jax.export.export(jitted, platforms=PLATFORMS)(params, state, params)


def faults(tx, dtype):
    """What would keep a donated step from running well on an accelerator."""
    exported = export(tx, dtype)
    text, results = exported.mlir_module(), exported.out_avals
    assert exported.platforms == PLATFORMS
    before, after = ([(x.shape, x.dtype) for x in xs] for xs in (exported.in_avals[:-1], results))
    donated = text.count("tf.aliasing_output") + text.count("jax.buffer_donor")
    checks = {
        "types drift": after != before,
        "undonated": donated != len(results),
        "custom call": "custom_call" in text,
        "float64": "f64" in text,
    }
    return [name for name, failed in checks.items() if failed]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_step_lowers_to_portable_operations(name, dtype):
    # SOAP calls each platform's own eigh and QR.
    assert faults(OPTIMIZERS[name], dtype) == (["custom call"] if name == "soap" else [])


def after_lion(function):
    return optax.chain(OPTIMIZERS["lion"], optax.stateless(lambda updates, _: function(updates)))


@pytest.mark.filterwarnings("ignore:Some donated buffers")
def test_each_fault_would_be_seen():
    def drifting(grads, count, params, **_):
        return grads, count.astype(jnp.bfloat16)

    tx = optax.GradientTransformationExtraArgs(lambda _: jnp.zeros(()), drifting)
    assert faults(tx, "float32") == ["types drift"]
    assert faults(after_lion(lambda u: jnp.linalg.qr(u.T)[0].T), "float32") == ["custom call"]
    with jax.enable_x64(True):
        assert faults(after_lion(lambda u: jnp.sin(u.astype(float))), "float32") == ["float64"]
