"""Compiling small programs quickly."""

import functools
from typing import Any

_QUICK = {
    "xla_backend_optimization_level": 0,
    "xla_cpu_use_fusion_emitters": False,
    "xla_cpu_parallel_codegen_split_count": 1,  # Each part costs more to set up than to compile.
}


def _is_known(name: str, value: Any) -> bool:
    import jax  # Late, so that the command can catch an interrupt while JAX loads.

    try:
        jax.jit(lambda: None, compiler_options={name: value}).lower().compile()
    except jax.errors.JaxRuntimeError:
        return False
    return True


@functools.cache
def quick_options() -> dict[str, Any]:
    """Return XLA options that compile several times as fast, of those that this version knows."""
    return {name: value for name, value in _QUICK.items() if _is_known(name, value)}
