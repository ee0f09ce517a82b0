"""The JAX model with PyTorch's weights, in its own dtypes and on its own devices."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import P
from jax.extend import core

from optax_ext._core import by_path, from_paths
from optax_ext._runs import Conversion, sharding_of, tensor_path

from .._runs import JaxSide, Site, joined
from ._activations import JaxActivation, run_forward
from ._programs import SINGLE, makers, rounding_of, with_wide_sums
from ._record import LOSS
from ._summaries import projection


def _put(values: Any, like: jax.ShapeDtypeStruct) -> jax.Array:
    array = np.array(values, like.dtype, order="C")
    return jax.device_put(array, like.sharding).block_until_ready()


def _like(leaf: Any) -> jax.ShapeDtypeStruct:
    dtype = jax.dtypes.canonicalize_dtype(leaf.dtype)
    return jax.ShapeDtypeStruct(leaf.shape, dtype, sharding=sharding_of(leaf))


def _placed(side: JaxSide, tree: Any, matches: Sequence[Any]) -> Any:
    """Return a tree with PyTorch's values. The host holds one leaf at a time."""
    mapping, by_leaf = side.mapping, {path: x for x in matches for path in x.leaves}

    def matched(path: str) -> np.ndarray:
        match = by_leaf[path]
        return dict(zip(match.leaves, match.split(side.values(match)), strict=True))[path]

    def values(path: str, leaf: Any) -> Any:
        if path in by_leaf:
            return matched(path)
        if path in mapping.stacks:
            layers = [matched(x).astype(leaf.dtype) for x in mapping.stacks.paths(path)]
            return np.stack(layers, mapping.stacks[path].axis)
        if pieces := [x for x in mapping.pieces if x.path == path]:
            tensors = {key: matched(key) for key in (tensor_path(x.name) for x in pieces)}
            return Conversion(pieces, [path]).to_leaves(tensors, mapping.kept, "weights")[path]
        return (side.constants | mapping.kept).get(path, leaf)

    leaves = by_path(tree).items()
    return from_paths({path: _put(values(path, x), _like(x)) for path, x in leaves}, tree)


def _projections(side: JaxSide, gradients: Sequence[Any]) -> dict[str, Any]:
    """Return the projection of each gradient, as PyTorch lays it out and by its name there."""
    tree = jax.tree.unflatten(jax.tree.structure(side.model.params), gradients)
    leaves = side.leaves(tree, jnp, "gradients")
    tensors = {x.name: joined(x, leaves, jnp) for x in side.trained}
    for x in side.trained:  # JAX holds the sum of a cell's two biases, and the rest of the second.
        if (second := x.second_name) in tensors:
            tensors[second] = jnp.concatenate([tensors[x.name][: x.added], tensors[second]])
    with jax.default_matmul_precision("highest"):
        return {side.specs[name].first_name: projection(x, jnp) for name, x in tensors.items()}


class Port:
    """The loss and its gradient step, traced for the shapes of a batch.

    Args:
        side: It gives the model, the loss and the weights.
        loss: That of `side.loss_function`.
        batch: The shapes, dtypes and shardings of the arrays that go with it.

    Attributes:
        step: The jaxpr that gives the loss, and the gradient of each leaf.
        rounding: The one of `ROUNDINGS` that stands for its arithmetic.
    """

    def __init__(self, side: JaxSide, loss: Callable[..., Any], batch: list[Any]) -> None:
        self.side, self._batch = side, batch
        self._trees = jax.tree.map(_like, (side.model.params, side.model.statistics))
        self._loss = lambda params, statistics, arrays: loss(params, statistics, {}, arrays)[0]
        self._compiled: dict[tuple[str, ...], Callable[..., Any]] = {}
        self._matmuls: Any = contextlib.nullcontext
        self.step = self._traced(jax.value_and_grad(self._loss))
        self.rounding = rounding_of(self.step)
        if self.rounding == SINGLE and jax.default_backend() != "cpu":
            # An accelerator would multiply in TF32 or bfloat16, whose errors hide small faults.
            self._matmuls = functools.partial(jax.default_matmul_precision, "highest")
            self.step = self._traced(jax.value_and_grad(self._loss))

    def _traced(self, function: Callable[..., Any]) -> Any:
        with self._matmuls():
            return jax.make_jaxpr(function)(*self._trees, self._batch)

    def _arguments(self, arrays: list[np.ndarray]) -> list[Any]:
        side, mapping = self.side, self.side.mapping
        params = _placed(side, side.model.params, mapping.params)
        statistics = _placed(side, side.model.statistics, mapping.buffers)
        return jax.tree.leaves((params, statistics, list(map(_put, arrays, self._batch))))

    def _jitted(self, wide_sums: tuple[str, ...] = ()) -> Any:
        """Return the jitted step, with these primitives in float32."""
        if wide_sums not in self._compiled:
            program = with_wide_sums(self.step, wide_sums) if wide_sums else self.step
            shardings = [None, *(x.sharding for x in jax.tree.leaves(self._trees[0]))]
            function = core.jaxpr_as_fun(program)
            # The user's model may hold weights too, so the gradients take the place of ours.
            self._compiled[wide_sums] = jax.jit(
                function, out_shardings=shardings, donate_argnums=range(len(shardings) - 1)
            )
        return self._compiled[wide_sums]

    @functools.cached_property
    def _project(self) -> Any:
        function = functools.partial(_projections, self.side)
        if any(x.sharding.mesh.explicit_axes for x in self.step.out_avals):
            function = jax.sharding.auto_axes(function, out_sharding=P())
        return jax.jit(function)

    def run(
        self, arrays: list[Any], wide_sums: tuple[str, ...] = ()
    ) -> tuple[float, dict[str, np.ndarray]]:
        """Return the loss and the gradients' projections, at the weights that PyTorch now has."""
        loss, *gradients = self._jitted(wide_sums)(*self._arguments(arrays))
        return float(loss), jax.device_get(self._project(gradients))

    def activations(self, arrays: list[Any], trim: int) -> tuple[list[JaxActivation], np.ndarray]:
        """Likewise for the activations and their summaries."""
        return run_forward(self._traced(self._loss), self._arguments(arrays), trim)

    def makers(self, name: str) -> list[Site]:
        """Return the last operations that compute the loss, or the gradient of a parameter."""
        if name == LOSS:
            return list(makers(self.step.jaxpr, 0))
        side, paths = self.side, list(by_path(self.side.model.params))
        own = [x for x in side.trained if side.specs[x.name].first_name == name]
        leaves = [side.mapping.stacks.whole(path) for x in own for path in x.leaves]
        leaves += [x.path for x in side.mapping.pieces if x.name == name]
        results = (1 + paths.index(path) for path in leaves if path in paths)
        return [site for i in results for site in makers(self.step.jaxpr, i)]
