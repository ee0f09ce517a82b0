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
from optax_ext._runs._trees import is_weight

Loss = Callable[[Any, Any], Any]


def _with_state(result: Any) -> tuple[Any, Any]:
    """Return a pair `(x, state)` as it is, and anything else with None as its state."""
    return result if isinstance(result, tuple) and len(result) == 2 else (result, None)


def _weights_of(model: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf if is_weight(leaf) else None, model)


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
        self.params = _weights_of(model)

    def _with_params(self, params: Any) -> Any:
        weights = iter(jax.tree.leaves(params))
        return jax.tree.map(lambda x: next(weights) if is_weight(x) else x, self._whole)

    def _without_dropout(self, method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        self._switch_off(context.module, sys.modules["flax.linen"], object.__setattr__)
        return method(*args, **kwargs)

    def _switch_off(self, module: Any, flax: Any, assign: Callable[..., None]) -> None:
        attention = getattr(flax, "MultiHeadDotProductAttention", flax.MultiHeadAttention)
        for kind, name in ((flax.Dropout, "rate"), (attention, "dropout_rate")):
            if isinstance(module, kind) and (rate := getattr(module, name)):
                self.dropout.add(float(rate))
                assign(module, name, 0.0)

    def call(self, loss: Loss, params: Any, statistics: Any, batch: Any) -> tuple[Any, Any]:
        """Return the loss and the new statistics, which are None if they cannot be seen."""
        model, linen = self._with_params(params), sys.modules.get("flax.linen")
        if self._collections is not None:
            given = {"batch_stats": statistics} if self.statistics else {}
            model = {**self._collections, "params": model, **given}
        with linen.intercept_methods(self._without_dropout) if linen else contextlib.nullcontext():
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
            self._switch_off(module, nnx, setattr)
        return _with_state(loss(model, batch))[0], nnx.state(model, nnx.BatchStat)


class EquinoxModel(TreeModel):
    """An Equinox module, with its `State` if it has one."""

    def __init__(self, model: Any, state: Any = None) -> None:
        self._nn = nn = sys.modules["equinox"].nn
        rates = set()

        def without_dropout(node: Any) -> Any:
            if not isinstance(node, nn.Dropout):
                return node
            rates.add(float(node.p))
            return nn.Dropout(0.0, inference=True)

        super().__init__(
            jax.tree.map(without_dropout, model, is_leaf=lambda x: isinstance(x, nn.Dropout))
        )
        # An optimizer's masks must fit this tree, so it comes from the model with its dropout.
        self.params = _weights_of(model)
        self.dropout, self._state = rates - {0.0}, state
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
