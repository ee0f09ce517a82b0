"""Time steps and compiles beside stock Optax, and torch_ref beside the classes that it replaces."""

import os

# JAX would take three quarters of a GPU's memory as it starts, and leave PyTorch too little.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
