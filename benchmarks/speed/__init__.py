"""Time steps and compiles beside stock Optax, and torch_ref beside the classes that it replaces."""

import os

# JAX would take three quarters of a GPU's memory as it starts, and leave PyTorch too little.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# PyTorch's profiler would print two lines each time that it runs.
os.environ.setdefault("KINETO_LOG_LEVEL", "6")
