import os

import jax

# The tests are small and run two at a time, so handing work to other threads only costs.
os.environ.setdefault("OMP_NUM_THREADS", "1")
jax.config.update("jax_cpu_enable_async_dispatch", False)

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)  # For the tests on a mesh.
