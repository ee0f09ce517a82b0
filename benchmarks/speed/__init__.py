"""Time every optimizer's step beside stock Optax, PyTorch and the memory bandwidth."""

import os

# JAX would take three quarters of a GPU's memory as it starts, and leave PyTorch too little.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
