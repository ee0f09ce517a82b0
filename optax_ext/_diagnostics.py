"""The numbers worth logging, read from an optimizer's state."""

from collections import Counter
from typing import Any

import jax
import jax.numpy as jnp

from optax_ext._adamw_scale import AdamWScaleState
from optax_ext._core import AxisName, PyTree, dequantize, read, total, unbox, weak, wide_leaves
from optax_ext._prodigy import ProdigyState
from optax_ext._sophia import SophiaState


def diagnostics(opt_state: PyTree, *, axis_name: AxisName = None) -> dict[str, jax.Array]:
    """Scalars to log, from every optimizer in a state, however nested. Works under jit.

    - `prodigy_d`: The estimate d.
    - `prodigy_effective_rate`: The last step's d·γ, with the bias correction if that is on.
    - `sophia_unclipped`: The share of coordinates inside the clip, at the present m and h.
    - `sophia_skipped_estimates`: How many Hessian estimates were not finite.
    - `adamw_scale_factor`: What multiplied the last step's learning rate.

    Where several optimizers give the same key, each adds its `optax.partition` label or its
    place in a chain, as in `adamw_scale_factor/decay`.

    Args:
        opt_state: Any tree that holds optimizer states.
        axis_name: Under `shard_map`, the axes over which the parameters are sharded.

    >>> import optax_ext
    >>> float(diagnostics(optax_ext.prodigy(d0=0.5).init(jnp.ones(2)))["prodigy_d"])
    0.5
    """
    kinds = (ProdigyState, SophiaState, AdamWScaleState)
    nodes = jax.tree.leaves_with_path(unbox(opt_state), is_leaf=lambda x: isinstance(x, kinds))
    found = [
        (name, path, value)
        for path, node in nodes
        for name, value in _numbers(node, axis_name).items()
    ]
    names = Counter(name for name, _, _ in found)
    labels = Counter((name, _label(path)) for name, path, _ in found)

    def key(name: str, path: jax.tree_util.KeyPath) -> str:
        if names[name] == 1:
            return name
        unique = labels[name, _label(path)] == 1
        return f"{name}/{_label(path) if unique else _join(path)}"

    # Copies, which outlive a state that is donated to the next step.
    return {key(name, path): jnp.array(value) for name, path, value in found}


def _join(path: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def _label(path: jax.tree_util.KeyPath) -> str:
    """A path without the field names of wrappers, such as `inner_state`."""
    return _join(tuple(k for k in path if not isinstance(k, jax.tree_util.GetAttrKey)))


def _numbers(state: Any, axis_name: AxisName) -> dict[str, jax.Array]:
    if isinstance(state, ProdigyState):
        return {"prodigy_d": state.d, "prodigy_effective_rate": state.effective_rate}
    if isinstance(state, AdamWScaleState):
        return {"adamw_scale_factor": state.factor}
    if isinstance(state, SophiaState):
        mu = wide_leaves(dequantize(state.mu))
        inside = [
            (jnp.abs(state.ratio(m, h, weak(state.threshold))) < 1).astype(m.dtype)
            for m, h in zip(mu, read(dequantize(state.hessian), mu), strict=True)
        ]
        size = total((jnp.sum(jnp.ones_like(x)) for x in inside), axis_name)
        share = total(map(jnp.sum, inside), axis_name) / jnp.maximum(size, 1)
        return {
            "sophia_unclipped": share.astype(state.threshold.dtype),
            "sophia_skipped_estimates": state.skipped,
        }
    return {}
