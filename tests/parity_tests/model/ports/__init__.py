"""Small PyTorch models with ports to JAX. Each port is right unless it is given faults by name.

A function such as `cnn.nnx_port(*faults, seed=0)` returns the arguments of `compare_models`.
"""
