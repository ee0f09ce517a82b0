"""The two training tasks behind `benchmarks.claims`. Each compiles once for a whole sweep."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from sklearn.datasets import load_digits

import optax_ext

# By name, because the examples are scripts: mypy knows this file as plain `_transformer`.
transformer = importlib.import_module("examples._transformer")

CONTEXT, BATCH, WIDTH, LAYERS = 16, 16, 32, 1
Factory = Callable[..., Any]  # Makes an optimizer from its schedule.
Trial = Callable[[float, int], dict[str, float]]  # (rate, seed) → "score" and diagnostics.


@functools.cache
def _text() -> tuple[np.ndarray, np.ndarray, int]:
    """Training tokens, held-out windows (from every tenth 1,000 bytes), the vocabulary's size."""
    symbols, tokens = np.unique(
        np.frombuffer(transformer.python_prose(), np.uint8), return_inverse=True
    )
    held = np.arange(len(tokens)) // 1000 % 10 == 9
    windows = np.lib.stride_tricks.sliding_window_view(tokens[held], CONTEXT + 1)[:: CONTEXT + 1]
    return tokens[~held], windows, len(symbols)


@functools.cache
def language_model(seed: int, width: int = WIDTH) -> tuple[nnx.GraphDef, Any]:
    model = transformer.Transformer(_text()[2], CONTEXT, width, LAYERS, nnx.Rngs(seed))
    graph, params = nnx.split(model)
    return graph, nnx.State(nnx.to_pure_dict(params))


def _schedule(rate: jax.Array, steps: int) -> optax.Schedule:
    shape = optax_ext.get_schedule(
        dict(learning_rate=1, lr_scheduler="cosine", warmup_steps=steps // 10, total_steps=steps)
    )
    return lambda count: rate * shape(count)


@jax.jit
def _held_out_loss(model: Any, windows: jax.Array) -> jax.Array:
    return optax.tree.cast(model, jnp.float32).loss(windows)


def prose(
    factory: Factory,
    steps: int,
    *,
    width: int = WIDTH,
    dtype: str = "float32",
    stochastic: bool = False,
    hessian: bool = False,
    schedule_free: bool = False,
) -> Trial:
    """Train a one-block transformer on Python's reference. The score is its held-out loss."""
    tokens, held_out, _ = _text()
    graph, _ = language_model(0, width)

    @jax.jit
    def train(rate: jax.Array, params: Any, batches: jax.Array, key: jax.Array) -> Any:
        if schedule_free:
            tx = factory(rate, warmup_steps=steps // 10)
        else:
            tx = factory(_schedule(rate, steps))
        if stochastic:
            tx = optax_ext.stochastic_rounding(tx, key)

        def step(carry: Any, inputs: Any) -> Any:
            (params, state), (batch, key) = carry, inputs

            def estimate() -> Any:
                return optax_ext.gauss_newton_bartlett(
                    lambda p: nnx.merge(graph, p)(batch[:, :-1]), params, key
                )

            if hessian:
                state = optax_ext.update_hessian(state, estimate, every=10)
            grads = jax.grad(lambda p: nnx.merge(graph, p).loss(batch))(params)
            updates, state = tx.update(grads, state, params)
            return (optax.apply_updates(params, updates), state), None

        params = optax.tree.cast(params, dtype)
        inputs = batches, jax.random.split(key, steps)
        (params, state), _ = jax.lax.scan(step, (params, tx.init(params)), inputs)
        if schedule_free:
            params = optax_ext.schedule_free_eval_params(state, params)
        return optax.tree.cast(params, jnp.float32), optax_ext.diagnostics(state)

    def trial(rate: float, seed: int) -> dict[str, float]:
        starts = np.random.default_rng(seed).integers(len(tokens) - CONTEXT, size=(steps, BATCH, 1))
        batches = tokens[starts + np.arange(CONTEXT + 1)]
        _, params = language_model(seed, width)
        params, numbers = train(rate, params, batches, jax.random.key(seed))
        numbers["score"] = _held_out_loss(nnx.merge(graph, params), held_out)
        return {name: float(value) for name, value in numbers.items()}

    return trial


def noisy_digits(factory: Factory, steps: int) -> Trial:
    """Train an MLP on digits with 20% wrong labels. The score is its % error on clean ones."""
    images, labels = load_digits(return_X_y=True)
    images, size = (images / 8 - 1).astype(np.float32), 1200

    def logits(params: Any, x: jax.Array) -> jax.Array:
        return jax.nn.relu(x @ params["hidden"] + params["bias"]) @ params["out"]

    def loss(params: Any, x: jax.Array, y: jax.Array) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(logits(params, x), y).mean()

    @jax.jit
    def train(rate: jax.Array, params: Any, x: jax.Array, y: jax.Array, batches: jax.Array) -> Any:
        tx = optax.with_extra_args_support(factory(_schedule(rate, steps)))

        def step(carry: Any, rows: jax.Array) -> Any:
            params, state = carry
            grad_fn = functools.partial(jax.grad(loss), x=x[rows], y=y[rows])
            updates, state = tx.update(grad_fn(params), state, params, grad_fn=grad_fn)
            return (optax.apply_updates(params, updates), state), None

        (params, _), _ = jax.lax.scan(step, (params, tx.init(params)), batches)
        return logits(params, x).argmax(1) == y

    def trial(rate: float, seed: int) -> dict[str, float]:
        rng = np.random.default_rng(seed)
        order, wrong = rng.permutation(len(images)), size // 5
        x, y = images[order], labels[order]
        y[:wrong] = (y[:wrong] + rng.integers(1, 10, wrong)) % 10
        params = {
            "hidden": rng.normal(0, 64**-0.5, (64, 128)),
            "bias": np.zeros(128),
            "out": rng.normal(0, 128**-0.5, (128, 10)),
        }
        agrees = np.asarray(train(rate, params, x, y, rng.integers(size, size=(steps, 32))))
        return {
            "score": float(100 * (1 - agrees[size:].mean())),
            "wrong_labels_learnt": float(agrees[:wrong].mean()),
        }

    return trial
