"""Train a Linen convolutional network with BatchNorm, dropout and SAM on scikit-learn's digits.

`sam_value_and_grad` takes the place of `jax.value_and_grad`, and nothing else in the loop changes.
"""

from typing import Any

from _cli import Parser, needs_extra

with needs_extra():
    import flax.linen as nn
    import jax
    import numpy as np
    import optax
    from _digits import load_split
    from flax.training import train_state

    import optax_ext

BATCH = 32


class Network(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, *, training: bool) -> jax.Array:
        x = x.reshape(-1, 8, 8, 1)
        for features, stride in [(16, 1), (32, 2)]:
            x = nn.Conv(features, (3, 3), stride, use_bias=False)(x)
            x = nn.relu(nn.BatchNorm(use_running_average=not training, momentum=0.9)(x))
        x = nn.Dropout(0.2, deterministic=not training)(x.reshape(len(x), -1))
        return nn.Dense(10)(x)


class TrainState(train_state.TrainState):
    batch_stats: Any


@jax.jit(static_argnames=["rho", "adaptive"], donate_argnames="state")
def train_step(
    state: TrainState, x: jax.Array, y: jax.Array, key: jax.Array, rho: float, adaptive: bool
) -> tuple[TrainState, jax.Array]:
    def loss_fn(params: Any) -> tuple[jax.Array, Any]:
        logits, changed = state.apply_fn(
            {"params": params, "batch_stats": state.batch_stats},
            x,
            training=True,
            rngs={"dropout": jax.random.fold_in(key, state.step)},
            mutable="batch_stats",
        )
        loss = optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()
        return loss, changed["batch_stats"]

    # Both passes draw the same dropout mask, and the statistics are the first pass's.
    both_passes = optax_ext.sam_value_and_grad(loss_fn, rho=rho, adaptive=adaptive, has_aux=True)
    (loss, batch_stats), grads = both_passes(state.params)
    return state.apply_gradients(grads=grads, batch_stats=batch_stats), loss


def main() -> None:
    parser = Parser(__doc__)
    parser.number("--steps", 400, "optimizer steps")
    parser.number("--rho", 0.05, "SAM's radius; 0 gives plain SGD", least=0)
    parser.add_argument("--adaptive", action="store_true", help="ASAM, which wants --rho near 0.5")
    parser.number("--seed", 0, "for the split, the weights, the batches and dropout", least=0)
    args = parser.parse_args()

    x, x_test, y, y_test = load_split(args.seed)
    network = Network()
    init_key, dropout_key = jax.random.split(jax.random.key(args.seed))
    variables = jax.jit(lambda: network.init(init_key, x[:1], training=False))()
    tx = optax.chain(  # This sees SAM's gradient, so it clips the one that is applied.
        optax.clip_by_global_norm(1.0),
        optax.add_decayed_weights(5e-4, optax_ext.decay_mask),
        optax.sgd(optax.cosine_decay_schedule(0.1, args.steps), momentum=0.9),
    )
    state = TrainState.create(apply_fn=network.apply, tx=tx, **variables)

    batches = np.random.default_rng(args.seed).integers(len(x), size=(args.steps, BATCH))
    for step, rows in enumerate(batches, 1):
        state, loss = train_step(state, x[rows], y[rows], dropout_key, args.rho, args.adaptive)
        if step % 50 == 0 or step == args.steps:
            print(f"step {step}  loss {loss:.4f}", flush=True)

    variables = {"params": state.params, "batch_stats": state.batch_stats}
    logits = jax.jit(lambda: network.apply(variables, x_test, training=False))()
    print(f"Held-out accuracy: {np.mean(np.argmax(logits, 1) == y_test):.1%}")


if __name__ == "__main__":
    main()
