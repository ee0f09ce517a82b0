"""Matching a whole model: its parameters and its buffers."""

from collections import defaultdict
from collections.abc import Callable

from _optax_ext_common import some
from optax_ext._core import PyTree, Stack, by_path, checked_stack
from optax_ext._runs import only_weights, unchanged

from ._description import TensorSpec, Tied
from ._matching import Match, Matcher
from ._names import Ignore, Layouts, Rename, checked_layouts, ignored_names, layout_keys
from ._stacks import Stacks, with_layers


def match_model(
    tensors: list[TensorSpec],
    params: PyTree,
    buffers: PyTree,
    problems: list[str],
    *,
    rename: Rename = None,
    layouts: Layouts = None,
    stack: Stack | None = None,
    ignore: Ignore = None,
    is_check: bool = False,
) -> tuple[list[Match], list[Match], Stacks, set[str]]:
    """The matches in `params`, those in `buffers`, the stacked leaves and the ignored names.

    None as a tree stands for a dict by PyTorch's names. What does not match is added to `problems`.
    `is_check` is for a caller that runs both models, and so sees a wrong layout or lost statistics.
    """
    stated, stacks = checked_layouts(layouts), Stacks()
    tensors = with_layers(tensors, {} if stack is None else checked_stack(stack), problems)
    used = {key for x in tensors for key in layout_keys(stated, x)}
    for key in stated:
        if isinstance(key, str) and key not in used:
            problems.append(f"layouts has {key!r}, which names no tensor or module of the model")
    if params is None and (rename or layouts or stack):
        given = "stack leads" if stack else "rename and layouts lead"
        problems.append(f"{given} to the leaves of like, but like is None")
    ignored = ignored_names(ignore, tensors, problems)
    tied = defaultdict[tuple[bool, str], Tied](list)
    for x in tensors:
        if x.name not in ignored:  # A tied tensor stays for as long as it has one name left.
            tied[x.is_buffer, x.first_name].append(x)
    weights, others = ([x for x in tied.values() if x[0].is_buffer == b] for b in (False, True))

    def match(own: list[Tied], tree: PyTree, needed: Callable[[TensorSpec], bool]) -> list[Match]:
        if tree is None:
            kept = ((tied[0], tuple(x.name for x in tied)) for tied in own if needed(tied[0]))
            return [Match(n, x.shape, unchanged(x.ndim), {x.name: x.shape}) for x, n in kept]
        matcher = Matcher(only_weights(tree), rename, stated, is_check, stacks, problems, own)
        matches = matcher.match(own, needed)
        if own is weights:  # A table of positions, say, that the JAX model keeps among them.
            spare = [x for x in others if not (x[0].is_statistic and by_path(buffers))]
            matches += matcher.match(spare, lambda _: False)
        matcher.check_leaves()
        return matches

    in_params, in_buffers = match(weights, params, lambda _: True), []
    if buffers is None and params is None:
        in_buffers = match(others, None, lambda x: x.is_statistic)
    elif by_path(buffers):  # In Flax, no other norm keeps statistics.
        in_buffers = match(others, buffers, lambda x: x.is_statistic and x.kind == "BatchNorm")
    moved = {x.name for x in (*in_params, *in_buffers)}
    left = [x.name for x, *_ in others if x.is_statistic and x.name not in moved]
    if left and not is_check and (buffers is None or by_path(buffers)):
        problems.append(
            f"{some(left)} would not be moved. Pass the tree of JAX's running statistics as "
            "buffers, or buffers={} to leave them all behind, or name them in ignore"
        )
    return in_params, in_buffers, stacks, ignored
