"""What older versions of JAX name differently."""

import jax


def varying_axes(x: jax.Array) -> frozenset[str]:
    """The axes of a `shard_map` along which a value differs from shard to shard."""
    kind = jax.typeof(x)
    return kind.manual_axis_type.varying if hasattr(kind, "manual_axis_type") else kind.vma
