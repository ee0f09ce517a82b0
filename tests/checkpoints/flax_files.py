"""A file of "params" and "state" after some steps, and "later", the parameters some steps on."""

import jax
from flax import serialization

from tests.optax_ext.problem import assert_identical


def serialized(params, state, later):
    return serialization.to_bytes({"params": params, "state": state, "later": later})


def restore_whole(path, params, state):
    """Open a file as today's trees. Nothing in it may be left over, reshaped or cast."""
    data, like = path.read_bytes(), {"params": params, "state": state, "later": params}
    saved = serialization.from_bytes(like, data)
    assert_identical(serialization.to_state_dict(saved), serialization.msgpack_restore(data))
    assert jax.tree.all(
        jax.tree.map(lambda a, b: (a.shape, a.dtype) == (b.shape, b.dtype), saved, like)
    )
    return saved
