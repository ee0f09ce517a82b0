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

from optax_ext._core import by_path
from optax_ext._runs import is_weight

Loss = Callable[[Any, Any], Any]
_DROPOUT_RATES = (
    ("flax.linen", "Dropout", "rate"),
    ("flax.linen", "MultiHeadDotProductAttention", "dropout_rate"),
    ("flax.nnx", "Dropout", "rate"),
    ("flax.nnx", "MultiHeadAttention", "dropout_rate"),
    ("equinox.nn", "Dropout", "p"),
)


def _with_state(result: Any) -> tuple[Any, Any]:
    """Return a pair `(x, state)` as it is, and anything else with None as its state."""
    return result if isinstance(result, tuple) and len(result) == 2 else (result, None)


class TreeModel:
    """The parameters of plain functions, or Linen's variables.

    Attributes:
        params: The tree that an optimizer would be given.
        statistics: The tree of BatchNorm's running statistics.
        dropout: The rates that were switched off, which are known once the loss has run.
        notes: For the report, on how this kind of model differs from PyTorch's.
    """

    def __init__(self, model: Any) -> None:
        self.dropout: set[float] = set()
        self.notes: list[str] = []
        self.statistics: Any = {}
        self._collections = None
        if isinstance(model, Mapping) and "params" in model and len(model) > 1:
            self._collections, self.statistics = model, model.get("batch_stats", {})
            model = model["params"]
        self._whole = model
        self.params = jax.tree.map(lambda leaf: leaf if is_weight(leaf) else None, model)

    def _with_params(self, params: Any) -> Any:
        weights = iter(jax.tree.leaves(params))
        return jax.tree.map(lambda x: next(weights) if is_weight(x) else x, self._whole)

    def _intercept(self, method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        self._switch_off_dropout(context.module)
        return method(*args, **kwargs)

    def _switch_off_dropout(self, module: Any) -> None:
        for library, kind, name in _DROPOUT_RATES:
            is_kind = isinstance(module, getattr(sys.modules.get(library), kind, ()))
            if is_kind and (rate := getattr(module, name)):
                self.dropout.add(float(rate))
                object.__setattr__(module, name, 0.0)

    def call(self, loss: Loss, params: Any, statistics: Any, batch: Any) -> tuple[Any, Any]:
        """Return the loss and the new statistics, which are None if they cannot be seen."""
        model, linen = self._with_params(params), sys.modules.get("flax.linen")
        if self._collections is not None:
            given = {"batch_stats": statistics} if self.statistics else {}
            model = {**self._collections, "params": model, **given}
        with linen.intercept_methods(self._intercept) if linen else contextlib.nullcontext():
            value, state = _with_state(loss(model, batch))
        new = state.get("batch_stats", state) if isinstance(state, Mapping) else None
        return value, new if by_path(new).keys() == by_path(statistics).keys() else None


class NnxModel(TreeModel):
    """An NNX module."""

    def __init__(self, model: Any) -> None:
        from flax import nnx

        super().__init__({})
        parts: Any = nnx.split(model, nnx.Param, nnx.BatchStat, ...)
        self._graph, self.params, self.statistics, self._rest = parts

    def call(self, loss: Loss, params: Any, statistics: Any, batch: Any) -> tuple[Any, Any]:
        from flax import nnx

        model = nnx.merge(self._graph, params, statistics, self._rest, copy=True)
        for _, module in nnx.iter_modules(model):
            self._switch_off_dropout(module)
        return _with_state(loss(model, batch))[0], nnx.state(model, nnx.BatchStat)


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

    def call(self, loss: Loss, params: Any, statistics: Any, batch: Any) -> tuple[Any, Any]:
        model = self._with_params(params)
        for node in jax.tree.leaves(model, lambda x: isinstance(x, self._nn.Dropout)):
            self._switch_off_dropout(node)
        if self._state is None:
            return _with_state(loss(model, batch))[0], None
        state = jax.tree.map(lambda x: x.astype(float) if is_weight(x) else x, self._state)
        for path, norm in self._norms.items():
            state = state.set(_statistics_index(norm), tuple(statistics[path].values()))
            # Equinox corrects the bias of its first averages and PyTorch does not, so skip those.
            index = norm.ema_first_time_index if norm.mode == "ema" else norm.batch_counter
            late = jnp.full_like(state.get(index), False if norm.mode == "ema" else 10**7)
            state = state.set(index, late)
        value, state = _with_state(loss((model, state), batch))
        return value, self._read(state) if isinstance(state, self._nn.State) else None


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
