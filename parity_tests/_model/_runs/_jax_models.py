"""An NNX module, an Equinox module or a tree, taken apart into weights, statistics and the rest.

Each kind can be put together again around other weights, with its dropout off. Nothing that the
user gave is changed.
"""

import contextlib
import sys
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_ext._core import by_path, from_paths
from optax_ext._runs import is_weight

from ._dropout import call_without_dropout, switch_off

Loss = Callable[[Any, Any], Any]
Result = tuple[Any, Any, dict[str, Any]]


def _with_state(result: Any) -> tuple[Any, Any]:
    """Return a pair `(x, state)` as it is, and anything else with None as its state."""
    return result if isinstance(result, tuple) and len(result) == 2 else (result, None)


class TreeModel:
    """The parameters of plain functions, or Linen's variables.

    Attributes:
        params: The tree that an optimizer would be given.
        statistics: The tree of BatchNorm's running statistics.
        transposed_kernels: The ends of their paths, which are known once the loss has run.
        notes: For the report, on how this kind of model differs from PyTorch's.
    """

    def __init__(self, model: Any) -> None:
        self.transposed_kernels: set[str] = set()
        self.notes: list[str] = []
        self.statistics: Any = {}
        self._state: Any = None  # The other arrays that a call may change.
        if isinstance(model, Mapping) and "params" in model and len(model) > 1:
            self._state = {key: model[key] for key in model if key not in ("params", "batch_stats")}
            model, self.statistics = model["params"], model.get("batch_stats", {})
        self._whole = model
        self.params = jax.tree.map(lambda leaf: leaf if is_weight(leaf) else None, model)

    def _with_params(self, params: Any) -> Any:
        weights = iter(jax.tree.leaves(params))
        return jax.tree.map(lambda x: next(weights) if is_weight(x) else x, self._whole)

    def other_leaves(self) -> dict[str, Any]:
        """Return the leaves that are neither weights nor statistics, by path."""
        others = {path: x for path, x in by_path(self._whole).items() if not is_weight(x)}
        return others | by_path(self._state)

    def fill(self, arrays: Mapping[str, Any]) -> None:
        """Replace some of the `other_leaves`."""

        def filled(tree: Any) -> Any:
            old = by_path(tree)
            new = {path: jnp.asarray(x) for path, x in arrays.items() if path in old}
            return from_paths(old | new, tree) if new else tree

        with jax.enable_x64(True):
            self._whole, self._state = filled(self._whole), filled(self._state)

    def _look_at(self, module: Any, path: tuple[Any, ...]) -> None:
        if getattr(module, "transpose_kernel", False):
            self.transposed_kernels.add(".".join(map(str, ("", *path, "kernel"))))

    def _intercept(self, method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        if context.method_name != "__call__" or context.module.scope is None:
            return method(*args, **kwargs)
        self._look_at(context.module, context.module.path)
        return call_without_dropout(context.module, method, args, kwargs)

    def _with_changes(self, changes: dict[str, Any]) -> Any:
        return from_paths(by_path(self._state) | changes, self._state) if changes else self._state

    def _changes(self, state: Any) -> dict[str, Any]:
        """Return the arrays of numbers that a call has computed for its state, by path."""
        old, new = by_path(self._state), by_path(state).items()
        traced = {path: x for path, x in new if path in old and isinstance(x, jax.core.Tracer)}
        return {path: x for path, x in traced.items() if isinstance(x.dtype, np.dtype)}  # No keys.

    def call(self, loss: Loss, params: Any, statistics: Any, batch: Any, last: Any = ()) -> Result:
        """Return the loss, the new statistics or None if they cannot be seen, and the changes.

        Those are to the rest of the model's state, and `last` are those of the last call.
        """
        model, linen = self._with_params(params), sys.modules.get("flax.linen")
        if self._state is not None:
            given = {"batch_stats": statistics} if self.statistics else {}
            model = {**self._with_changes(last), "params": model, **given}
        with linen.intercept_methods(self._intercept) if linen else contextlib.nullcontext():
            value, state = _with_state(loss(model, batch))
        new = state.get("batch_stats", state) if isinstance(state, Mapping) else None
        is_seen = by_path(new).keys() == by_path(statistics).keys()
        return value, new if is_seen else None, self._changes(state)


class NnxModel(TreeModel):
    """An NNX module."""

    def __init__(self, model: Any) -> None:
        from flax import nnx

        super().__init__({})
        parts: Any = nnx.split(model, nnx.Param, nnx.BatchStat, nnx.RngState, ...)
        self._graph, self.params, self.statistics, self._rngs, self._state = parts

    def call(self, loss: Loss, params: Any, statistics: Any, batch: Any, last: Any = ()) -> Result:
        from flax import nnx

        state = self._with_changes(last)
        model = nnx.merge(self._graph, params, statistics, self._rngs, state, copy=True)
        for path, module in list(nnx.iter_modules(model)):
            self._look_at(module, path)
            switch_off(module)
        value = _with_state(loss(model, batch))[0]
        return value, nnx.state(model, nnx.BatchStat), self._changes(nnx.state(model))


class EquinoxModel(TreeModel):
    """An Equinox module, with its `State` if it has one."""

    def __init__(self, model: Any, state: Any = None) -> None:
        super().__init__(model)
        self._nn = nn = sys.modules["equinox"].nn
        self._state = state
        nodes = jax.tree.leaves_with_path(model, lambda x: isinstance(x, nn.BatchNorm))
        self._norms = {
            jax.tree_util.keystr(path, simple=True, separator="."): node
            for path, node in nodes
            if isinstance(node, nn.BatchNorm)
        }
        if self._norms and state is None:
            raise ValueError(
                "the Equinox model has a BatchNorm, so give jax_model=(model, state), as "
                "eqx.nn.make_with_state returns them"
            )
        self.statistics = self._read(state)
        if any(norm.mode == "ema" for norm in self._norms.values()):
            self.notes.append(
                'In its "ema" mode, Equinox\'s BatchNorm trains on the running statistics. '
                'PyTorch trains on those of the batch, as mode="batch" does.'
            )

    def _read(self, state: Any) -> dict[str, Any]:
        return {
            path: dict(zip(("mean", "var"), state.get(_statistics_index(norm)), strict=True))
            for path, norm in self._norms.items()
        }

    def call(self, loss: Loss, params: Any, statistics: Any, batch: Any, last: Any = ()) -> Result:
        model = self._with_params(params)
        for node in jax.tree.leaves(model, lambda x: isinstance(x, self._nn.Dropout)):
            switch_off(node)
        if self._state is None:
            return _with_state(loss(model, batch))[0], None, {}
        state = self._with_changes(last)
        state = jax.tree.map(lambda x: x.astype(float) if is_weight(x) else x, state)
        for path, norm in self._norms.items():
            state = state.set(_statistics_index(norm), tuple(statistics[path].values()))
            # Equinox corrects the bias of its first averages and PyTorch does not, so skip those.
            index = norm.ema_first_time_index if norm.mode == "ema" else norm.batch_counter
            late = jnp.full_like(state.get(index), False if norm.mode == "ema" else 10**7)
            state = state.set(index, late)
        value, state = _with_state(loss((model, state), batch))
        if not isinstance(state, self._nn.State):
            return value, None, {}
        return value, self._read(state), self._changes(state)


def _statistics_index(norm: Any) -> Any:
    return norm.ema_state_index if norm.mode == "ema" else norm.batch_state_index


def taken_apart(model: Any) -> TreeModel:
    """Recognise the kind of `model`, without importing a library that the user has not."""
    nnx, linen, equinox = map(sys.modules.get, ("flax.nnx", "flax.linen", "equinox"))
    if nnx and isinstance(model, nnx.Module):
        return NnxModel(model)
    if linen and isinstance(model, linen.Module):
        raise TypeError(
            "a Linen module holds no weights: give its variables as jax_model, and call "
            "module.apply(variables, ...) in jax_loss"
        )
    if equinox and isinstance(model, equinox.Module):
        return EquinoxModel(model)
    if equinox and isinstance(_with_state(model)[1], equinox.nn.State):
        return EquinoxModel(*model)
    if not any(map(is_weight, jax.tree.leaves(model))):
        raise TypeError(
            "jax_model must be an NNX module, an Equinox module or a tree of parameters, got "
            f"{type(model).__name__}"
        )
    return TreeModel(model)
