"""Trying other values of an eps."""

from .._locate import Fault, Matching, Region, activations_in, adds_no_error, fault_at
from .._runs import ModelTrial, Operation, TorchRun
from ._causes import eps_variants
from ._proof import holds_on_any, size_of_change


def _holds_again(new: Matching, operation: Operation, draws: list[ModelTrial]) -> bool:
    """Whether the operation adds no error of its own with other weights either."""
    result = operation.outputs[0]

    def holds(trial: ModelTrial, run: TorchRun) -> bool:
        found = getattr(run.activations.get(result.key), "fingerprint", None)
        return adds_no_error(trial, run, operation, found)

    window = new.window_around([*activations_in(operation), result])
    return holds_on_any(draws, new.edits, window, holds)


def wrong_eps(
    matching: Matching, operation: Operation, goal: float, draws: list[ModelTrial]
) -> Fault | None:
    """Return the fault, if another eps brings an operation's error down to the `goal`."""
    result, position, fits = operation.outputs[0], operation.position, []
    for variant in eps_variants(Region([operation], [], matching.jax_scalars(operation))):
        new = matching.rerun([variant.edits], range(position, position + 1))
        if new and new.error(result) <= goal:
            fits.append((variant, new))
    if not fits:
        return None
    variant, new = min(fits, key=lambda fit: fit[1].error(result))
    if not _holds_again(new, operation, draws):
        return None
    line = matching.jax_line(new.nearest[new.activations[result.key]].jax_position)
    text, size = variant.sentence("result"), size_of_change(matching.run, new.run, position)
    fault = fault_at(operation, "forward", variant.kind, text, size, line, variant.edits)
    return fault._replace(is_default=True)
