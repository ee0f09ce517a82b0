"""Measurements of the optimizers. Run each with `python -m benchmarks.NAME`."""

import os

# JAX would take three quarters of a GPU's memory as it starts, and leave PyTorch too little.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
