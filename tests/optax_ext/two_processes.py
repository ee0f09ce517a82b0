"""One of two processes that share the parameters: `python -m ... ADDRESS FOLDER RANK`."""

import sys
from pathlib import Path

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.extend.backend import register_backend_factory
from jax.sharding import AxisType, NamedSharding, PartitionSpec


def loopback_cpu_client():
    """JAX's own CPU client, except that gloo listens on loopback and not on the host's address."""
    from jax._src import distributed, xla_bridge
    from jaxlib import _jax

    gloo = _jax.make_gloo_tcp_collectives(distributed.global_state.client, hostname="127.0.0.1")
    return xla_bridge.make_cpu_client(gloo)


def main(address, folder, rank):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_x64", True)
    jax.distributed.initialize(
        address,
        2,
        int(rank),
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
    register_backend_factory("cpu", loopback_cpu_client)
    from tests.optax_ext.problem import TRANSFORMS, make_params, run

    sharding = NamedSharding(jax.make_mesh((2,), ("x",), (AxisType.Auto,)), PartitionSpec("x"))
    params = {
        name: jax.make_array_from_callback(p.shape, sharding, np.asarray(p).__getitem__)
        for name, p in make_params().items()
    }
    assert not params["wide"].is_fully_addressable
    for name, factory in TRANSFORMS.items():
        end = multihost_utils.process_allgather(run(factory(), params)[0], tiled=True)
        if rank == "0":
            np.savez(Path(folder) / f"{name}.npz", **end)


if __name__ == "__main__":
    main(*sys.argv[1:])
