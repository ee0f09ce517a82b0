"""Time steps and compiles beside stock Optax, and torch_ref beside the classes that it replaces."""

import os

# PyTorch's profiler would print two lines each time that it runs.
os.environ.setdefault("KINETO_LOG_LEVEL", "6")
