"""The cause of a difference in the forward pass: the variant that is proven to close it."""

import itertools
import math
from collections.abc import Iterable

from parity_tests._report import Kind

from .._locate import (
    NO_ERROR,
    Fault,
    Matching,
    Region,
    ancestors,
    fault_at,
    is_layer_result,
    place_of,
    region_of,
    repeated_at,
    routed_block,
    window_of,
)
from .._runs import ModelTrial, Operation, Value
from ._budget import affordable
from ._causes import Variant, forward_variants
from ._converter import other_orders
from ._measured import factors_and_offsets, other_buffers, other_constants
from ._proof import closes_gap, error_of, size_of_change, witness


def _proven(
    old: Matching,
    first: Value,
    region: Region,
    variants: Iterable[Variant],
    trials: tuple[list[ModelTrial], list[ModelTrial]],
) -> tuple[Variant, Matching] | None:
    """Return the first variant that is proven, and the matching of its run.

    If it leaves an error, the rest of its kind are tried too: a nearby constant may fit better.
    """
    best, least, window = None, math.inf, window_of(region)
    for variant in affordable(old, region.suspects, variants, window):
        if best and (least <= NO_ERROR or variant.kind != best[0].kind):
            break
        if best and variant.tried == best[0].tried:  # The same guess, made at a later operation.
            continue
        # A loop over the experts does each of their operations many times.
        edits = repeated_at(region.block, variant.edits) | dict(variant.edits)
        start = min(window.start, variant.place.position) if variant.place else window.start
        new = old.rerun([edits], range(start, window.stop))
        # A port may run every expert on every token, so little is proven by a match inside them.
        is_inside = region.block and variant.layers
        past, layers = (region.block, 0) if is_inside else (list(edits), variant.layers)
        if not new or not (value := witness(old, new, first, past, layers)):
            continue
        # A factor might be a count of this batch's tokens, so it must hold for another batch too.
        retrials = trials if variant.kind is Kind.SCALE and trials[1] else trials[:1]
        error = error_of(old.comparison.trial, new.run, value)
        if error < least / 10 and closes_gap(old, new, value, first, retrials):
            best, least = (variant._replace(edits=edits), new), error
    return best


def _jax_line(old: Matching, new: Matching, place: Operation) -> str | None:
    """Return the line of the first JAX activation that a variant has found a match for."""
    had = {match.jax_position for match in old.matches.values()}
    for value, match in new.matches.items():
        is_alike = value.uses_params or not place.outputs[0].uses_params
        if is_alike and value.position >= place.position and match.jax_position not in had:
            return old.jax_line(match.jax_position)
    return old.jax_line(old.last_match_before(place) + 1)


def _is_router_loss(matching: Matching, place: Operation) -> bool:
    """Whether an operation bears only on the loss, and is computed from a router's logits."""
    operations, result = matching.operations, place.outputs[0]
    is_after_layers = not any(each.applies_weights for each in operations[place.position :])
    if result in matching.feeds_layers or (result.shape and not is_after_layers):
        return False
    topks = (x for x in operations if x.name == "topk" and routed_block(operations, x.position))
    routers = ancestors((value for each in topks for value in each.inputs), is_layer_result)
    return any(x in routers for x in ancestors(place.inputs, is_layer_result) if is_layer_result(x))


def explain_forward(
    matching: Matching, first: Value, draws: list[ModelTrial], batches: list[ModelTrial]
) -> Fault | None:
    """Return the fault at a suspect, if some variant is proven to be its cause.

    `draws` are the trials of the same batch with other weights, and `batches` those of the others.
    """
    region = region_of(matching, first)
    variants = itertools.chain(
        other_buffers(matching, region),
        other_orders(matching, region),
        forward_variants(region),
        factors_and_offsets(matching, region),
        other_constants(matching, region, draws[0]),
    )
    if not (found := _proven(matching, first, region, variants, (draws, batches))):
        return None
    variant, new = found
    place = variant.place or place_of(region, variant.edits)
    text = variant.sentence("result")
    if _is_router_loss(matching, place):
        text += " This is in the router's auxiliary loss."
    line = variant.jax_line or _jax_line(matching, new, place)
    size = size_of_change(matching.run, new.run, place.position)
    fault = fault_at(place, "forward", variant.kind, text, size, line, variant.edits)
    return fault._replace(is_default=variant.kind is Kind.ACTIVATION and not variant.layers)
