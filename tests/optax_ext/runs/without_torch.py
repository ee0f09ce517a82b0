"""Loading and saving a run in a process where importing PyTorch fails."""

import dataclasses
import json
import sys


def train(folder):
    def go_on(run):
        @jax.jit
        def advance(params, state, step):  # As `small.go_on`, whose module needs PyTorch.
            grads = jax.tree.map(lambda p: p * p * p + (step % 3 - 0.7) * p + 0.1, params)
            updates, state = run.tx.update(grads, state, params)
            return optax.apply_updates(params, updates), state

        params, state = run.params, run.opt_state
        for step in range(3, 8):
            params, state = advance(params, state, step)
        large = [
            x for x in jax.tree.leaves((run.params, run.opt_state)) if x.size == 32 or x.ndim == 3
        ]
        return {
            "params": np.concatenate(
                [np.ravel(np.asarray(x)) for x in jax.tree.leaves(params)]
            ).tolist(),
            "pieces": sorted({x.size // x.addressable_shards[0].data.size for x in large}),
        }

    run = optax_ext.load_run(folder)
    facts = {"one device": go_on(run)}
    for kind in (jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit):
        mesh = jax.make_mesh((4,), ("x",), (kind,))

        def sharded(x, mesh=mesh):
            sharding = jax.NamedSharding(mesh, jax.P(None, "x") if x.ndim == 3 else jax.P())
            return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

        with jax.set_mesh(mesh):
            facts[kind.name] = go_on(optax_ext.load_run(folder, jax.tree.map(sharded, run.params)))
    print(json.dumps(facts))


def save(folder):
    """Add 1 to all of the run and save it, again and again. Say so after each save."""
    run = optax_ext.load_run(folder)
    while True:
        params, state = jax.tree.map(lambda x: x + 1, (run.params, run.opt_state))
        (run := dataclasses.replace(run, params=params, opt_state=state)).save(folder)
        print("saved", flush=True)


if __name__ == "__main__":
    sys.modules["torch"] = None
    import jax
    import numpy as np
    import optax

    import optax_ext

    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_num_cpu_devices", 4)
    {"train": train, "save": save}[sys.argv[1]](*sys.argv[2:])
