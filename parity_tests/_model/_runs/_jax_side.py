"""The JAX model with PyTorch's weights in it, and its loss and gradients as one program."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from _optax_ext_common import some
from optax_ext._core import by_path, from_paths
from optax_ext._mapping import Layout, Match, is_converter, match_model
from optax_ext._runs import Quantity

from ._batches import is_numeric, map_batch
from ._constants import differing, fillings
from ._jax_models import Loss, taken_apart
from ._jaxpr import JaxProgram, Watcher
from ._memory import free_memory
from ._reference import Source
from ._use_order import use_order


def _trees(model: Any) -> tuple[Any, Any]:
    parts = taken_apart(model)
    return parts.params, parts.statistics


class JaxSide:
    """The user's JAX model, linked to a PyTorch model by the mapping.

    Attributes:
        mapping: Each of its links ties a PyTorch tensor to the leaves that stand for it.
        specs: PyTorch's tensors, by name.
        trained: The links to those that require a gradient.
        constants: The leaves that are named like a PyTorch buffer, such as a table of positions.
            They keep their values, since copying PyTorch's would hide a fault.
        filled: The paths of such leaves that were abstract, and so did get PyTorch's values.
        other_buffers: The values of such leaves that are not PyTorch's, by the buffer's name.
        state: What the runs so far have changed, besides the statistics. The next starts from it.
        programs: One for each shape of batch.
    """

    def __init__(self, model: Any, loss: Loss, source: Source, batch: Any, **naming: Any) -> None:
        if is_converter(model):
            model, naming["trace"] = source.run_converter(model, _trees)
        self.model, self.loss, self.values = taken_apart(model), loss, source.linked
        self.specs = {x.name: x for x in source.tensors}
        naming["use_order"] = lambda: use_order(source, self.model, loss, batch)
        leaves = by_path(self.model.params)
        constants = {path: leaf for path, leaf in leaves.items() if path in source.constants}
        held = self.model.other_leaves() | constants
        filled = fillings(held, source)
        self.model.fill({path: x for path, x in filled.items() if path not in constants})
        self.constants = {path: filled.get(path, leaf) for path, leaf in constants.items()}
        self.filled, self.other_buffers = list(filled), differing(held | filled, source)
        weights = self.model.params
        if self.constants:
            weights = from_paths(leaves | dict.fromkeys(self.constants), weights)
        self._match(weights, held, naming)
        self.state: dict[str, Any] = {}
        self.programs: dict[str, JaxProgram] = {}
        if "trace" not in naming and any(link.layout.flip for link in self.mapping.params):
            self._program(*self.weights(), batch)  # Linen's layers exist only while it runs.
            self.mapping.params = list(map(self._as_its_layer_says, self.mapping.params))
        self.trained = [x for x in self.mapping.params if self.specs[x.name].requires_grad]
        if not self.trained:
            raise ValueError("no parameter that requires a gradient is left to compare")

    def _match(self, weights: Any, held: Mapping[str, Any], naming: Mapping[str, Any]) -> None:
        problems: list[str] = []
        # A check holds all weights in one dtype, so those in a leaf need not share theirs.
        specs = [dataclasses.replace(x, dtype="float") for x in self.specs.values()]
        self.mapping = match_model(
            specs, weights, self.model.statistics, problems, is_check=True, **naming
        )
        if problems:
            if names := [x.name for x in specs if not x.is_buffer and x.name in held]:
                text = f"JAX has {some(names)}, but not as a parameter, such as an nnx.Param"
                problems.append(text)
            lines = "".join(f"\n  - {problem}" for problem in dict.fromkeys(problems))
            raise ValueError(f"PyTorch's weights cannot be copied into the JAX model:{lines}")

    def _as_its_layer_says(self, link: Match) -> Match:
        """Mend the link to a square ConvTranspose, whose shape hides `transpose_kernel=True`."""
        path = self.mapping.stacks.whole(next(iter(link.leaves)))
        if not link.layout.flip or not f".{path}".endswith(tuple(self.model.transposed_kernels)):
            return link
        return dataclasses.replace(link, layout=Layout((*link.layout.flip, 1, 0)))

    def left_out(self) -> list[str]:
        """Return PyTorch's parameters that no leaf stands for."""
        names = (name for link in self.mapping.params for name in (link.name, link.second_name))
        linked = {self.specs[name].first_name for name in names if name}
        params = dict.fromkeys(x.first_name for x in self.specs.values() if not x.is_buffer)
        return [name for name in params if name not in linked]

    def tree(
        self, leaves: Mapping[str, Any], like: Any, xp: ModuleType = np, of: Quantity = "weights"
    ) -> Any:
        """Return a tree like `like`, from arrays by the paths that the mapping's links use."""
        leaves = self.mapping.stacks.stacked(leaves, xp)
        own = (self.constants | self.mapping.kept) if like is self.model.params else by_path(like)
        own = {path: xp.asarray(x, float) for path, x in own.items() if path not in leaves}
        if like is self.model.params:
            leaves = self.mapping.conversion.to_leaves(leaves, own, of, xp)
        return from_paths(own | leaves, like)

    def leaves(self, tree: Any, xp: ModuleType = np, of: Quantity = "weights") -> dict[str, Any]:
        """The inverse of `tree`."""
        leaves = by_path(tree)
        if leaves.keys() >= self.mapping.kept.keys():  # It is not the tree of statistics.
            leaves = self.mapping.conversion.to_tensors(leaves, of, xp)
        return self.mapping.stacks.layers(leaves)

    def weights(self) -> tuple[Any, Any]:
        """Return PyTorch's parameters and statistics as JAX's trees. They may share its memory."""

        def copied(links: Sequence[Match], like: Any) -> Any:
            leaves, stacks = dict[str, Any](), self.mapping.stacks
            for link in links:
                for path, leaf in zip(link.leaves, link.split(self.values(link)), strict=True):
                    if (whole := stacks.whole(path)) == path:
                        leaves[path] = leaf
                        continue
                    # Each layer goes straight into its stack, so that no weight is held twice.
                    if whole not in leaves:
                        axis, count = stacks[whole]
                        leaves[whole] = np.empty((*leaf.shape[:axis], count, *leaf.shape[axis:]))
                    layers = np.moveaxis(leaves[whole], stacks[whole].axis, 0)
                    layers[stacks.paths(whole).index(path)] = leaf
            return self.tree(leaves, like)

        free_memory(sum(link.size for link in self.mapping.params))
        return (
            copied(self.mapping.params, self.model.params),
            copied(self.mapping.buffers, self.model.statistics),
        )

    def loss_function(self, batch: Any) -> tuple[Callable[..., Any], list[Any], str]:
        """Return the loss as a function of arrays, the batch's arrays, and a key for its trace."""
        arrays: list[Any] = []
        outline = map_batch(lambda x: arrays.append(x) if is_numeric(x) else x, batch)

        def loss(params: Any, statistics: Any, state: Any, arrays: list[Any]) -> tuple[Any, Any]:
            given = iter(arrays)
            traced = map_batch(lambda x: next(given) if is_numeric(x) else x, batch)
            value, *new = self.model.call(self.loss, params, statistics, traced, state)
            if not isinstance(value, jax.Array) or value.size != 1:
                found = f"shape {value.shape}" if hasattr(value, "shape") else type(value).__name__
                raise ValueError(f"jax_loss must return a scalar array, got {found}")
            return jnp.reshape(value, ()), new

        return loss, arrays, repr((outline, [(x.shape, x.dtype) for x in arrays]))

    def _program(self, params: Any, statistics: Any, batch: Any) -> tuple[JaxProgram, list[Any]]:
        """Return the loss and its gradient, traced for this batch's shapes, and the arguments."""
        loss, arrays, signature = self.loss_function(batch)
        signature += repr(list(self.state))
        arguments = [params, statistics, self.state, arrays]
        if signature not in self.programs:
            own = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), self.model.params)
            function = jax.value_and_grad(loss, has_aux=True)
            program = JaxProgram(function, *arguments, narrow=[own, *arguments[1:]])
            self._refuse_randomness(program, *arguments)
            self.programs[signature] = program
        return self.programs[signature], arguments

    def _refuse_randomness(self, program: JaxProgram, *arguments: Any) -> None:
        if site := program.random_site():
            one, other = (program(*arguments, flip_random_bits=x)[0][0] for x in (False, True))
            if abs(one - other) > 0:
                raise ValueError(
                    f"jax_loss depends on random numbers, drawn at {site.line}, which PyTorch "
                    "cannot draw alike. Switch that off on both sides, or put the noise in the "
                    "batch. Dropout can stay on if it is a Dropout layer of Flax or Equinox"
                )

    def fixed_arrays(self) -> list[np.ndarray]:
        """Return the arrays that the model holds but gets no values for from PyTorch."""
        closed_over = (x for program in self.programs.values() for x in program.constants())
        return [*map(np.asarray, self.constants.values()), *closed_over]

    def run(
        self, params: Any, statistics: Any, batch: Any, watcher: Watcher | None = None
    ) -> tuple[float, Any, Any]:
        """Return the loss, the gradients, and the new statistics or None."""
        program, arguments = self._program(params, statistics, batch)
        (loss, (new, self.state)), gradients = program(*arguments, watcher=watcher)
        return float(loss), gradients, new


def joined(link: Match, leaves: Mapping[str, Any], xp: ModuleType = np) -> Any:
    """Return the leaves of a link, arranged as its tensor is."""
    return link.join([leaves[path] for path in link.leaves], xp)
