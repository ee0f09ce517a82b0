"""Every optimizer lowers for TPU and for CUDA, on a machine that has neither."""

import inspect

import jax
import jax.numpy as jnp
import optax
import pytest

import optax_ext
from optax_ext import torch_optim

PLATFORMS = ("tpu", "cuda")
RATE = optax.linear_schedule(1e-3, 1e-4, 100)

OPTIMIZERS = {
    f"{module.__name__}.{name}": factory(RATE)
    for module in (optax_ext, torch_optim)
    for name in module.__all__
    if callable(factory := getattr(module, name))
    and "weight_decay_mask" in inspect.signature(factory).parameters
} | {
    "prodigy with slices": optax_ext.prodigy(RATE, slice_p=11),
    "sam": optax_ext.sam(optax_ext.lion(RATE)),
    "master_weights": optax_ext.master_weights(optax_ext.lion(RATE)),
}


def export(tx, dtype, platforms=PLATFORMS):
    def step(params, state, grads):
        updates, state = tx.update(grads, state, params, grad_fn=jnp.sin)
        return optax.apply_updates(params, updates), state

    params = jax.ShapeDtypeStruct((16, 24), dtype)
    jitted = jax.jit(step, donate_argnums=(0, 1), keep_unused=True)
    state = jax.eval_shape(tx.init, params)
    return jax.export.export(jitted, platforms=platforms)(params, state, params)


def test_the_optimizers_are_found():
    assert {"optax_ext.lion", "optax_ext.torch_optim.muon"} < OPTIMIZERS.keys()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_step_lowers_to_portable_operations(name, dtype):
    exported = export(OPTIMIZERS[name], dtype)
    text, results = exported.mlir_module(), exported.out_avals
    assert exported.platforms == PLATFORMS
    assert [(x.shape, x.dtype) for x in results] == [
        (x.shape, x.dtype) for x in exported.in_avals[:-1]
    ]
    assert text.count("tf.aliasing_output") + text.count("jax.buffer_donor") == len(results)
    assert "custom_call" not in text
    assert "f64" not in text


def test_a_host_callback_would_be_refused():
    def on_host(updates, _):
        return jax.pure_callback(abs, updates, updates)

    tx = optax.with_extra_args_support(optax.stateless(on_host))
    with pytest.raises(NotImplementedError, match="host_callbacks"):
        export(tx, "float32", ["cpu"])
