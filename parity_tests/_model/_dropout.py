"""Whether dropout, which was switched off, would act alike: at the same rates and places."""

import math
from collections.abc import Callable

from parity_tests._report import Finding, Kind

from ._locate import Search
from ._runs import Dropout


def _close(a: float | None, b: float | None) -> bool:
    return a is not None and b is not None and math.isclose(a, b, rel_tol=1e-4)


def _same_place(ours: Dropout, theirs: Dropout) -> bool:
    if ours.effect:
        return _close(ours.effect, theirs.effect)
    return _close(ours.size, theirs.size) and not (ours.needs_gradient and theirs.effect)


def _pair_off(
    in_torch: list[Dropout], in_jax: list[Dropout], is_pair: Callable[[Dropout, Dropout], bool]
) -> list[tuple[Dropout, Dropout]]:
    """Take the pairs out of the two lists, and return them."""
    pairs = []
    for ours in list(in_torch):
        if theirs := next((x for x in in_jax if is_pair(ours, x)), None):
            in_torch.remove(ours)
            in_jax.remove(theirs)
            pairs.append((ours, theirs))
    return pairs


def _unpaired(in_torch: list[Dropout], in_jax: list[Dropout]) -> tuple[list[Dropout], ...]:
    """Return what is left of the uses of one rate, without those that both sides have."""
    _pair_off(in_torch, in_jax, _same_place)
    # Those that do not bear on the loss do not count.
    in_torch = [x for x in in_torch if x.effect or not x.needs_gradient]
    in_jax = [x for x in in_jax if x.effect != 0]
    # One side may drop from a whole sequence what the other drops from each step.
    seen = [[x for x in each if x.effect] for each in (in_torch, in_jax)]
    if _close(*(math.hypot(*(x.effect or 0 for x in each)) for each in seen)):
        in_torch, in_jax = ([x for x in each if not x.effect] for each in (in_torch, in_jax))
    # Inside attention or a recurrent layer, only the rate can be seen.
    _pair_off(in_torch, in_jax, lambda a, b: a.size is None and b.size is None)
    _pair_off(in_torch, in_jax, lambda a, b: a.size is None or b.size is None)
    return in_torch, in_jax


def _text(ours: Dropout | None, theirs: Dropout | None) -> str:
    if ours and theirs and _close(ours.rate, theirs.rate):
        return f"both drop at a rate of {ours.rate:g}, but other values, or in another pattern."
    if ours and theirs:
        return f"PyTorch's rate is {ours.rate:g}, and JAX's is {theirs.rate:g}."
    if ours:
        return (
            f"PyTorch drops at a rate of {ours.rate:g} here, and JAX does not. If you turned JAX's "
            "dropout off for this check, turn PyTorch's off too."
        )
    assert theirs
    return f"JAX drops at a rate of {theirs.rate:g} here, and PyTorch does not."


def check_dropout(search: Search) -> list[Finding]:
    """Return a finding for each way in which the dropout differs."""
    trial = search.trials[0]
    in_torch: list[Dropout] = []
    in_jax: list[Dropout] = []
    run = next((x.run for x in search.passed if x.trial is trial), trial.torch_run)
    both = run.dropouts, trial.jax_run.dropouts
    for rate in {f"{x.rate:.6g}": x.rate for each in both for x in each}.values():
        left, right = ([x for x in each if _close(x.rate, rate)] for each in both)
        if search.is_complete or not (left and right):  # Places need activations that match.
            left, right = _unpaired(left, right)
            in_torch += left
            # Flax's Dropout can also do stochastic depth, which is not checked.
            in_jax += [] if rate in trial.models.torch.drop_path else right
    pairs: list[tuple[Dropout | None, Dropout | None]] = [
        *_pair_off(in_torch, in_jax, _same_place),
        *_pair_off(in_torch, in_jax, lambda a, b: _close(a.rate, b.rate)),
        *_pair_off(in_torch, in_jax, lambda a, b: a.size is None or b.size is None),
    ]
    pairs += [(x, None) for x in in_torch] + [(None, x) for x in in_jax]
    found: dict[tuple[str, str | None, str | None], list[str]] = {}
    for ours, theirs in pairs:
        key = _text(ours, theirs), ours.line if ours else None, theirs.line if theirs else None
        found.setdefault(key, []).append(ours.module if ours else "")
    return [
        Finding(
            Kind.DROPOUT, text, stage="forward", module=modules[0], operation="dropout",
            modules=list(dict.fromkeys(modules)), torch_source=torch_line, jax_source=jax_line,
        )
        for (text, torch_line, jax_line), modules in found.items()
    ]  # fmt: skip
