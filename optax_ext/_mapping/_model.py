"""Matching a whole model: its parameters and its buffers."""

from collections import defaultdict
from collections.abc import Callable

import numpy as np

from _optax_ext_common import some
from optax_ext._core import PyTree, Stack, by_path, checked_stack
from optax_ext._runs import only_weights, unchanged

from ._contradictions import contradictions
from ._description import TensorSpec, Tied
from ._matching import Match, Matcher
from ._names import Ignore, Ignored, Layouts, Rename, checked_layouts, layout_keys
from ._result import Matched
from ._stacks import Stacks, with_layers
from ._traced import follow
from ._tracing import Trace
from ._unmatched import Order, misfits, proposal, unmatched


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
    trace: Trace | None = None,
    use_order: Callable[[], Order | None] = lambda: None,
    is_check: bool = False,
) -> Matched:
    """Match by name, or as the `trace` of a converter says. Add what is wrong to `problems`.

    None as a tree stands for a dict by PyTorch's names. `use_order` helps to propose a `rename`.
    `is_check` is for a caller that runs both models, and so sees a wrong layout or lost statistics.
    """
    stated, is_ignored, result = checked_layouts(layouts), Ignored(ignore), Matched()
    tensors = with_layers(tensors, {} if stack is None else checked_stack(stack), problems)
    used = {key for x in tensors for key in layout_keys(stated, x)}
    for key in stated:
        if isinstance(key, str) and key not in used:
            problems.append(f"layouts has {key!r}, which names no tensor or module of the model")
    if trace and (rename or stack):
        problems.append("a converter places each weight, so give no rename or stack")
    if params is None and (rename or layouts or stack):
        given = "stack leads" if stack else "rename and layouts lead"
        problems.append(f"{given} to the leaves of like, but like is None")
    result.ignored = {x.name for x in tensors if is_ignored(x.name, x.stem)}
    tied = defaultdict[tuple[bool, str], Tied](list)
    for x in tensors:
        if x.name not in result.ignored:  # A tied tensor stays while it has one name left.
            tied[x.is_buffer, x.first_name].append(x)
    weights, others = ([x for x in tied.values() if x[0].is_buffer == b] for b in (False, True))

    def by_name(own: list[Tied], tree: PyTree, needed: Callable[[TensorSpec], bool]) -> list[Match]:
        if tree is None:
            kept = ((tied[0], tuple(x.name for x in tied)) for tied in own if needed(tied[0]))
            return [Match(n, x.shape, unchanged(x.ndim), {x.name: x.shape}) for x, n in kept]

        def run(rename: Rename, is_check: bool, stacks: Stacks, problems: list[str]) -> Matcher:
            matcher = Matcher(only_weights(tree), rename, stated, is_check, stacks, problems, own)
            matcher.match(needed)
            if own is weights:  # A table of positions, say, that the JAX model keeps among them.
                spare = [x for x in others if not (x[0].is_statistic and by_path(buffers))]
                matcher.match_spare(spare)
                matcher.kept = [path for path in matcher.free_leaves() if is_ignored(path)]
            return matcher

        matcher = run(rename, is_check, result.stacks, problems)
        matcher.check_layers()
        result.kept |= dict.fromkeys(matcher.kept)
        problems.extend([*misfits(matcher), *unmatched(matcher)])
        if own is weights and matcher.unmatched and matcher.free_leaves() and not callable(rename):
            problems.extend(proposal(matcher, lambda x: run(x, True, Stacks(), []), use_order()))
        return matcher.matches

    if trace:
        follow(trace, [*weights, *others], params, buffers, is_ignored, result, problems)
        if not is_check:
            problems.extend(contradictions(trace, weights, params, stated))
    else:
        earlier = len(problems)
        result.params = by_name(weights, params, lambda _: True)
        if buffers is None and params is None:
            result.buffers = by_name(others, None, lambda x: x.is_statistic)
        elif by_path(buffers):
            result.buffers = by_name(others, buffers, _is_batch_statistic)
        result.names_fail = len(problems) > earlier

    leaves = by_path(params)
    for path in result.kept:
        result.kept[path] = leaf = leaves[path]
        if not hasattr(leaf, "__array__"):
            result.kept[path] = np.zeros(leaf.shape, leaf.dtype)  # A bias starts so, in Flax.
            if not path.endswith("bias") and path not in result.unfilled:
                problems.append(f"the leaf {path} keeps its own values, but it is abstract")
    for key in is_ignored.unused:
        problems.append(f"ignore has {key!r}, which names no tensor, module or unmatched leaf")
    moved = {x.name for x in (*result.params, *result.buffers)}
    left = [x.name for x, *_ in others if x.is_statistic and x.name not in moved]
    if left and not is_check and (buffers is None or by_path(buffers)):
        problems.append(
            f"{some(left)} would not be moved. Pass the tree of JAX's running statistics as "
            "buffers, or buffers={} to leave them all behind, or name them in ignore"
        )
    return result


def _is_batch_statistic(x: TensorSpec) -> bool:
    """In Flax no other norm keeps statistics, so only these must be in a given tree."""
    return x.is_statistic and x.kind == "BatchNorm"
