"""The mapping of a whole model: its parameters and its buffers."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import nn

from _optax_ext_common import some
from optax_ext._core import PyTree, Stack, by_path, checked_stack
from optax_ext._runs._arrangement import unchanged
from optax_ext._runs._trees import only_weights

from .._arrays import memory_faults, tensor_fault
from .._problems import Problems
from ._links import Link
from ._matching import Matcher
from ._names import Ignore, Layouts, Rename, checked_layouts, ignored_names, layout_keys
from ._places import Tied, places, stacked_layers
from ._stacks import Stacks


class ModelMapping(NamedTuple):
    model: nn.Module
    params: list[Link]
    buffers: list[Link]
    stacks: Stacks
    ignored: set[str]  # The names that the user has left out.

    def statistics_left(self, buffers: PyTree) -> Iterator[str]:
        """The buffers that training changes, and no leaf stands for. `buffers={}` allows them."""
        known = {link.name for link in (*self.params, *self.buffers)} | self.ignored
        found = (tied[0] for tied in places(self.model, "named_buffers", {}))
        names = [x.name for x in found if x.is_statistic and x.name not in known]
        if names and (buffers is None or by_path(buffers)):
            yield (
                f"{some(names)} would not be moved. Pass the tree of JAX's running statistics as "
                "buffers, or buffers={} to leave them all behind, or name them in ignore"
            )

    def summed(self) -> list[Link]:
        """The links that stand for both biases of a recurrent cell."""
        return [link for link in self.params if link.second is not None]

    def left_out(self) -> list[str]:
        """The parameters that no leaf stands for."""
        linked = {id(x) for link in self.params for x in (link.tensor, link.second)}
        return [name for name, x in self.model.named_parameters() if id(x) not in linked]

    def losses(self) -> Iterator[str]:
        """What the leaves could not hold of PyTorch's present weights."""
        linked = {id(link.tensor) for link in self.params}
        for link in self.summed():
            rest: Any = link.second
            if id(rest) not in linked and not tensor_fault(rest) and rest[link.added :].any():
                yield (
                    f"the GRU of {link.name} has a bias inside its reset gate, the last third of "
                    "bias_hh, and no leaf holds that. nnx.GRUCell lacks it; the cells of Linen and "
                    "Equinox have it, as would one of your own with a leaf hn.bias"
                )


def map_model(
    model: nn.Module,
    params: PyTree,
    buffers: PyTree,
    rename: Rename,
    layouts: Layouts,
    problems: Problems,
    *,
    stack: Stack | None = None,
    ignore: Ignore = None,
    may_guess: bool = False,
) -> ModelMapping:
    """Link the parameters and the buffers to two trees. None stands for a dict by name.

    `may_guess` is for a caller that goes on to run both models, and so would see a wrong layout.
    """
    if not isinstance(model, nn.Module):
        is_trainer = hasattr(model, "create_optimizer_and_scheduler")
        remedy = "; for a Hugging Face Trainer use from_trainer" * is_trainer
        raise TypeError(f"model must be a torch.nn.Module, got a {type(model).__name__}{remedy}")
    stated, stacks = checked_layouts(layouts), Stacks()
    layers = stacked_layers(model, {} if stack is None else checked_stack(stack), problems)
    weights, others = (places(model, f"named_{x}", layers) for x in ("parameters", "buffers"))
    every = [place for tied in (*weights, *others) for place in tied]
    used = {key for p in every for key in layout_keys(stated, p.module, (p.name, p.stem), p.tensor)}
    for key in stated:
        if isinstance(key, str) and key not in used:
            problems.append(f"layouts has {key!r}, which names no tensor or module of the model")
    if params is None and (rename or layouts or stack):
        given = "stack leads" if stack else "rename and layouts lead"
        problems.append(f"{given} to the leaves of like, but like is None")
    ignored = ignored_names(ignore, {place.name: place.stem for place in every}, problems)
    weights, others = (_without(ignored, tensors) for tensors in (weights, others))

    def link(tensors: list[Tied], tree: PyTree, needed: Callable[[Tied], bool]) -> list[Link]:
        if tree is None:
            return [_by_name(tied) for tied in tensors if needed(tied)]
        matcher = Matcher(only_weights(tree), rename, stated, problems, may_guess)
        links = matcher.match(tensors, needed, frozen_optional=tensors is weights)
        if tensors is weights:  # A table of positions, say, that the JAX model keeps among them.
            spare = [tied for tied in others if not (tied[0].is_statistic and by_path(buffers))]
            links += matcher.match_spare(spare)
        matcher.check_leaves()
        stacks.update(matcher.stacks)
        return links

    links = link(weights, params, lambda tied: True)
    buffer_links = []
    if buffers is None and params is None:
        buffer_links = link(others, None, lambda tied: tied[0].is_statistic)
    elif by_path(buffers):
        buffer_links = link(others, buffers, lambda tied: tied[0].needs_leaf)
    for each in (*links, *buffer_links):
        if fault := tensor_fault(each.tensor):
            problems.append(f"{each.name} {fault}")
    problems.extend(memory_faults({x.name: x.tensor for x in (*links, *buffer_links)}))
    return ModelMapping(model, links, buffer_links, stacks, ignored)


def _without(names: set[str], tensors: list[Tied]) -> list[Tied]:
    """A tied tensor stays for as long as it has one name left."""
    return [kept for tied in tensors if (kept := [x for x in tied if x.name not in names])]


def _by_name(tied: Tied) -> Link:
    name, tensor, *_ = tied[0]
    names, shape = tuple(place.name for place in tied), tuple(tensor.shape)
    return Link(names, shape, unchanged(tensor.ndim), {name: shape}, tensor=tensor)
