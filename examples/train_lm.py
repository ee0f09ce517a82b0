"""Train a transformer language model in Flax NNX, on the bytes of any text.

The optimizer comes from a config file. Batches, weights and optimizer state are sharded over all
the devices. A run that is killed continues with --resume, to the same bits as if it had not been.
"""

import argparse
import functools
import hashlib
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from _cli import Parser, fail, needs_extra, reading_input

with needs_extra():
    import jax
    import jax.numpy as jnp
    import numpy as np
    import optax
    import orbax.checkpoint as ocp
    import yaml  # noqa: F401  (for read_config)
    from _checkpoints import open_run
    from _transformer import HEAD_SIZE, Transformer, python_prose
    from flax import nnx
    from jax.sharding import Mesh, NamedSharding, PartitionSpec
    from rich.progress import MofNCompleteColumn, Progress

    import optax_ext
    from _optax_ext_common.config import OWN_KEYS, read_recipe
    from parity_tests import read_config

# Options that --resume does not compare, or compares by what they hold.
NOT_RECORDED = {"config", "section", "text", "steps", "out", "resume", "save_every", "log_every"}


def parse_args() -> argparse.Namespace:
    parser = Parser(__doc__)
    add, sample = parser.add_argument, Path(__file__).with_name("lm.yaml")
    add("--config", type=Path, default=sample, help="YAML, JSON or TOML (lm.yaml, beside this)")
    add("--section", help="the table of the config that holds the optimizer's keys")
    add("--text", type=Path, help="a file to learn (the prose of Python's help())")
    add("--steps", type=int, metavar="N", help="replaces the config's total_steps")
    parser.number("--batch", 16, "sequences in a micro-batch, over all devices")
    parser.number("--accumulate", 1, "micro-batches in an optimizer step")
    parser.number("--hessian-every", 10, "optimizer steps between Sophia's estimates")
    parser.number("--context", 64, "bytes in a sequence")
    parser.number("--width", 64, f"a multiple of {HEAD_SIZE}")
    parser.number("--layers", 2, "transformer blocks")
    parser.number("--seed", 0, "for the weights and the batches", least=0)
    add("--bfloat16", action="store_true", help="for the model, with float32 master weights")
    add("--out", type=Path, default="out/lm", help="the run's folder (%(default)s)")
    add("--resume", action="store_true", help="continue the run in --out")
    parser.number("--save-every", 100, "steps between checkpoints")
    parser.number("--log-every", 100, "steps between lines of diagnostics")
    args = parser.parse_args()
    if args.width % HEAD_SIZE:
        fail(f"--width must be a multiple of {HEAD_SIZE}, got {args.width}")
    if args.batch % jax.device_count():
        fail(f"--batch must be a multiple of the {jax.device_count()} devices, got {args.batch}")
    return args


def load_config(args: argparse.Namespace) -> dict[str, Any]:
    """The settings of the file, in whatever spelling, under get_optimizer's own keys."""
    given = read_config(args.config)
    if args.section:
        if not isinstance(given.get(args.section), dict):
            fail(f"{args.config} has no section {args.section}")
        given = given[args.section]
    recipe = read_recipe(given, total_steps=args.steps)
    if not (steps := recipe.get("total_steps")):
        fail(f"total_steps, or --steps, must be a whole number from 1, got {steps!r}")
    optax_ext.get_optimizer(recipe)  # Raises for anything else that is wrong.

    # A run's folder records the values as the file writes them, if our own keys say it all.
    config = {str(key).strip().lower(): value for key, value in given.items()}
    config = {key: config[key] for key in OWN_KEYS if config.get(key) is not None}
    config |= {"optimizer": recipe["optimizer"], "total_steps": steps}
    if read_recipe(config) != recipe:
        config = recipe
    options = recipe.get("optimizer_kwargs", {})
    if config["optimizer"] == "sophia_g" and "batch_size" not in options:
        tokens = {"batch_size": args.batch * args.context}  # How many an estimate averages.
        config["optimizer_kwargs"] = tokens | config.get("optimizer_kwargs", {})
    return config


def split_text(text: bytes, context: int) -> tuple[np.ndarray, np.ndarray]:
    """Every window of context + 1 bytes in the first nine tenths, and in the held-out rest."""
    if len(text) < 10 * (context + 1):
        fail(f"--text needs {10 * (context + 1)} bytes at --context {context}, got {len(text)}")
    parts = np.split(np.frombuffer(text, np.uint8), [len(text) - len(text) // 10])
    training, held_out = (np.lib.stride_tricks.sliding_window_view(x, context + 1) for x in parts)
    return training, held_out


def build(args: argparse.Namespace, tx: Any) -> tuple[Transformer, nnx.Optimizer]:
    model = Transformer(256, args.context, args.width, args.layers, nnx.Rngs(args.seed))
    if args.bfloat16:
        nnx.update(model, optax.tree.cast(nnx.state(model), jnp.bfloat16))
        tx = optax_ext.master_weights(tx)
    return model, nnx.Optimizer(model, tx, wrt=nnx.Param)


def shard(mesh: Mesh, leaf: Any) -> NamedSharding:
    """Split a leaf along the first axis that the devices divide, or else copy it to each."""
    for axis, size in enumerate(leaf.shape):
        if size % mesh.size == 0:
            return NamedSharding(mesh, PartitionSpec(*[None] * axis, "data"))
    return NamedSharding(mesh, PartitionSpec())


def train_step(
    model: Transformer,
    optimizer: nnx.Optimizer,
    batches: jax.Array,
    key: jax.Array,
    hessian_every: int | None,
) -> dict[str, jax.Array]:
    """One optimizer step on a stack of micro-batches. Returns the numbers to log."""
    graph, params = nnx.split(model)

    def value_and_grad(params: Any) -> tuple[jax.Array, Any]:
        """The mean over the micro-batches, one at a time, summed in float32."""

        def add(total: Any, batch: jax.Array) -> tuple[Any, jax.Array]:
            loss, grads = jax.value_and_grad(lambda p: nnx.merge(graph, p).loss(batch))(params)
            return optax.tree.add(total, grads), loss

        total, losses = jax.lax.scan(add, optax.tree.zeros_like(params, jnp.float32), batches)
        return losses.mean(), optax.tree.scale(1 / len(batches), total)

    def estimate() -> Any:
        return optax_ext.gauss_newton_bartlett(
            lambda p: nnx.merge(graph, p)(batches[0, :, :-1]), params, key
        )

    if hessian_every:
        optimizer.opt_state = optax_ext.update_hessian(
            optimizer.opt_state, estimate, every=hessian_every
        )
    loss, grads = value_and_grad(params)
    # Only SAM calls grad_fn, and so both of its passes cover every micro-batch.
    optimizer.update(model, grads, grad_fn=lambda p: value_and_grad(p)[1])
    return {"loss": loss} | optax_ext.diagnostics(optimizer.opt_state)


def train(
    args: argparse.Namespace, config: dict[str, Any], windows: np.ndarray, checkpoints: Any
) -> Transformer:
    tx, steps = optax_ext.get_optimizer(config), config["total_steps"]
    hessian_every = args.hessian_every if config["optimizer"].startswith("sophia") else None
    graph, shapes = nnx.split(nnx.eval_shape(lambda: build(args, tx)))
    mesh = Mesh(np.array(jax.devices()), "data")
    shardings = jax.tree.map(functools.partial(shard, mesh), shapes)

    @functools.partial(jax.jit, donate_argnums=0, out_shardings=(shardings, None))
    def advance(state: Any, batches: jax.Array, step: jax.Array) -> Any:
        model, optimizer = nnx.merge(graph, state)
        key = jax.random.fold_in(jax.random.key(args.seed), step)
        numbers = train_step(model, optimizer, batches, key, hessian_every)
        return nnx.state((model, optimizer)), numbers

    if start := checkpoints.latest_step() or 0:
        like = jax.tree.map(lambda x, s: x.update(sharding=s), shapes, shardings)
        try:
            state = checkpoints.restore(start, args=ocp.args.StandardRestore(like))
        except Exception as error:  # Orbax and its storage raise many kinds.
            fail(f"cannot read {checkpoints.directory / str(start)}: {str(error)[:200]}")
        print(f"Resumed at step {start}")
    else:
        state = jax.jit(lambda: nnx.state(build(args, tx)), out_shardings=shardings)()

    with Progress(*Progress.get_default_columns(), MofNCompleteColumn()) as progress:
        bar = progress.add_task(config["optimizer"], total=steps, completed=start)
        for step in range(start + 1, steps + 1):
            # Batches and keys depend on the step alone, so a checkpoint needs no random state.
            rng = np.random.default_rng([args.seed, step])
            batches = rng.choice(len(windows), (args.accumulate, args.batch))
            by_sequence = NamedSharding(mesh, PartitionSpec(None, "data"))
            state, numbers = advance(state, jax.device_put(windows[batches], by_sequence), step)
            if not np.isfinite(numbers["loss"]):
                fail(f"the loss is {numbers['loss']} at step {step}: lower the learning rate", 1)
            if step % args.log_every == 0 or step == steps:
                shown = (f"{name} {float(value):.4g}" for name, value in numbers.items())
                print(f"step {step}", *shown, sep="  ", flush=True)
            if step % args.save_every == 0 or step == steps:
                checkpoints.save(step, args=ocp.args.StandardSave(state))
            progress.advance(bar)
    return nnx.merge(graph, state)[0]


def main() -> None:
    args = parse_args()
    with ExitStack() as stack:
        with reading_input():
            config = load_config(args)
            text = args.text.read_bytes() if args.text else python_prose()
            training, held_out = split_text(text, args.context)
            settings = {k: v for k, v in vars(args).items() if k not in NOT_RECORDED} | config
            settings["the text's SHA-256"] = hashlib.sha256(text).hexdigest()[:16]
            checkpoints = stack.enter_context(open_run(args.out, settings, resume=args.resume))
        print(f"Training on {len(text):,} bytes, with {jax.device_count()} device(s)")
        model = train(args, config, training, checkpoints)
    batches = held_out[np.linspace(0, len(held_out) - 1, 16 * args.batch, dtype=int)]
    evaluate = jax.jit(lambda model, batches: jax.lax.map(model.loss, batches).mean())
    loss = evaluate(model, batches.reshape(16, args.batch, -1))
    print(f"Held-out loss: {loss:.4f} nats a byte. The checkpoints are in {args.out}")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        fail("interrupted: add --resume to continue from the last checkpoint", 130)
