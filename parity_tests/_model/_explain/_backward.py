"""The cause of a difference in the gradients, when the activations match."""

from .._locate import (
    Fault,
    Matching,
    Region,
    allowed_error,
    gradient_fault,
    repeated_at,
    routed_block,
)
from .._runs import WHOLE_RUN, Edit, ModelTrial, Operation, TorchRun, norm, relative_error
from ._budget import runs_allowed
from ._causes import Variant, backward_variants
from ._proof import holds_on_any


def _fixed_gradients(old: Matching, new: Matching | None) -> set[object]:
    """Return the gradients that a run fixes, if it fixes the first and breaks no parameter's."""
    if not new or old.gradient_suspects[0].key in {value.key for value in new.gradient_suspects}:
        return set()
    broken = (old.matched_gradients - new.matched_gradients) & set(old.run.gradients)
    return set() if broken else new.matched_gradients - old.matched_gradients


def _closes_gap(old: Matching, new: Matching, name: str, draws: list[ModelTrial]) -> bool:
    """Whether the edits of `new` close the gap in a parameter's gradient, on two draws."""

    def error(trial: ModelTrial, run: TorchRun) -> float:
        return relative_error(run.gradients[name], trial.jax_run.gradients[name])

    trial = old.comparison.trial
    allowed = allowed_error(old, error(trial, old.run), error(trial, new.run))
    return error(trial, new.run) <= allowed and holds_on_any(
        draws,
        new.edits,
        WHOLE_RUN[len(new.operations) :],
        lambda *x: error(*x) <= allowed,
        backward=True,
    )


def _proven(old: Matching, variant: Variant, draws: list[ModelTrial]) -> dict[Operation, Edit]:
    """Return a variant's edits if they fix a parameter's gradient: in all layers, if that helps."""
    block = routed_block(old.operations, next(iter(variant.edits)).position)
    edits = repeated_at(block, variant.edits) | dict(variant.edits)  # For each expert.
    if not (fixed := _fixed_gradients(old, new := old.rerun([edits], WHOLE_RUN, backward=True))):
        return {}
    unedited = (each for each in old.operations if each.key not in old.edits)
    if (repeated := repeated_at(unedited, edits) | edits) != edits:
        whole = old.rerun([repeated], WHOLE_RUN, backward=True)
        if len(more := _fixed_gradients(old, whole)) > len(fixed):
            edits, fixed, new = repeated, more, whole
    in_torch, in_jax = old.run.gradients, old.jax_run.gradients
    names = [name for name in in_torch if name in fixed]
    name = max(names, key=lambda x: norm(in_torch[x] - in_jax[x]), default=None)
    return edits if new and name and _closes_gap(old, new, name, draws) else {}


def explain_backward(matching: Matching, region: Region, draws: list[ModelTrial]) -> Fault | None:
    """Return the first fault of the backward pass, if some variant is proven to be its cause."""
    for variant in backward_variants(region)[: runs_allowed(matching, WHOLE_RUN) // 2]:
        if edits := _proven(matching, variant, draws):
            place = min(edits, key=lambda each: each.position)
            return gradient_fault(
                matching, place, variant.kind, variant.sentence("gradient"), edits
            )
    return None
