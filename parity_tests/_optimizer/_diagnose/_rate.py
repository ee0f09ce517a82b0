"""Causes that leave the direction of an update alone and change its length."""

import itertools
from collections.abc import Iterator

import numpy as np

from parity_tests._report import Finding, Kind, counted

from .._tolerances import SCALAR_ROUNDING
from ._probes import HUGE, TINY, Probes


class _Factors:
    """The factor on huge gradients, at each step of the whole run at which PyTorch moves."""

    def __init__(self, probes: Probes) -> None:
        record = probes.record("random", HUGE, "zero", full=True)
        self.rates, self.steps = record.rates, np.flatnonzero(np.isfinite(record.factors))
        self.values, norms = record.factors[self.steps], record.norms.torch[self.steps]
        self.of_longest_update = float(self.values[np.argmax(norms)])
        # The factor of a short update, as at the end of a cosine, is less accurate.
        self.slack = probes.tolerance * np.abs(self.values * norms).max() / norms

    def fit(self, expected: np.ndarray | float) -> np.ndarray:
        """Return where the factors are as expected. Where that is NaN, any factor fits."""
        return ~(np.abs(self.values - expected) > self.slack)


def _number(factor: float) -> str:
    return f"{factor:.4g}" if abs(factor - 1) > 1e-3 else f"{factor:.8g}"


def _constant(factor: float) -> list[Finding]:
    """Describe a factor that is the same at every step."""
    found = []
    if factor < 0:
        found += Kind.SIGN.found(
            "the two sides step in opposite directions. Optax adds its updates to the weights, so "
            "the rate has to be negated once; check `maximize` too."
        )
    if abs(abs(factor) - 1) > 1e-6 and (factor > 0 or abs(factor + 1) > 1e-3):
        found += Kind.RATE.found(
            f"every Optax step is PyTorch's times a constant factor of {_number(abs(factor))}."
        )
    return found


def _shift(probes: Probes, factors: _Factors) -> list[Finding]:
    """Test whether Optax takes PyTorch's rate from a neighbouring step."""

    def curves() -> Iterator[np.ndarray]:
        yield factors.rates
        # A schedule inside the optimizer shows in its decay, or on a constant gradient.
        yield probes.record("zero", 1.0, "fixed").norms.torch
        yield probes.record("constant", HUGE, "zero").norms.torch

    for curve, shift in ((c, s) for c in curves() for s in (1, -1, 2, -2, 3, -3)):
        padded = np.concatenate([curve, np.full(probes.full_count + 3, np.nan)])
        expected = padded[factors.steps + shift] / padded[factors.steps]
        explains = np.isfinite(expected) & ~factors.fit(1.0)
        if explains.any() and np.isfinite(expected).sum() > 3 and factors.fit(expected).all():
            return Kind.SCHEDULE_OFFSET.found(
                f"at step t, Optax uses the rate that PyTorch uses at step t {'-+'[shift > 0]} "
                f"{abs(shift)}. Both count from 0, and scheduler.step() comes after "
                "optimizer.step().",
                offset=shift,
            )
    return []


def _bias_correction(probes: Probes, factors: _Factors) -> list[Finding]:
    """Fit the factors as a product of powers of 1 - βᵗ, for the β that PyTorch was given."""
    given = {value for value in probes.runners.torch.options if 0.1 < value < 1}
    t = factors.steps + 1
    terms = [("", np.ones(len(t)), False)]  # Its text, its values, and whether t is off by one.
    for beta in sorted(given | {0.9, 0.99, 0.999}):
        plain, plain_text = 1 - beta**t, f"(1 - {beta:g}^t)"
        late, late_text = plain / (1 - beta ** (t + 1)), f"({plain_text} / (1 - {beta:g}^(t+1)))"
        for text, values in ((plain_text, plain), (late_text, late)):
            powers = {" * sqrt": 0.5, " / sqrt": -0.5, " * ": 1, " / ": -1}
            terms += [
                (sign + text, values**power, values is late) for sign, power in powers.items()
            ]
    for (text1, values1, late1), (text2, values2, late2) in itertools.combinations(terms, 2):
        shape = values1 * values2
        # A further constant is only fitted where the state is precise enough to tell.
        constant = factors.values[0] / shape[0] if probes.tolerance < 1e-4 else 1.0
        if factors.fit(constant * shape).all():
            formula = "".join(sorted([text1, text2]))
            cause = (
                "The two sides count its steps differently, by one."
                if late1 or late2
                else "One side applies this correction and the other does not."
            )
            hint = f"where PyTorch's step t is u, Optax's is u{formula}. {cause}"
            return Kind.BIAS_CORRECTION.found(hint) + _constant(constant)
    return []


def _is_jittery(values: np.ndarray) -> bool:
    """Whether the values go up and down, as rounding does and a schedule does not."""
    turns = np.diff(np.sign(np.diff(values))) != 0
    return bool(turns.sum() > max(2, len(turns) / 5))


def accumulation(probes: Probes) -> list[Finding]:
    """Test whether a side moves only at every k-th step."""
    torch, optax = (updates.any(1) for updates in probes("random"))
    if (torch == optax).all():
        return []
    record = probes.record("random", 1.0, "zero", full=True)
    moves = [np.flatnonzero(norms) + 1 for norms in record.norms]
    periods = [int(np.gcd.reduce(steps)) for steps in moves]
    if min(map(len, moves)) < 2 or periods[0] == periods[1]:
        return []
    return Kind.ACCUMULATION.found(
        f"PyTorch moves the weights once in {counted(periods[0], 'step')}, and Optax "
        f"once in {periods[1]}. Compare how gradients are accumulated, as by optax.MultiSteps."
    )


def common_factor(probes: Probes) -> list[Finding]:
    """Explain updates on huge gradients that point the same way, and differ in length."""
    factors = _Factors(probes)
    if found := _shift(probes, factors):
        return found
    constant = factors.of_longest_update
    if factors.fit(constant).all():
        if probes.agree(*probes("random", TINY)):
            return Kind.THRESHOLD.found(
                "the sides agree on tiny gradients, but on huge ones Optax's step is "
                f"PyTorch's times {_number(constant)}. Look at what bounds a step: a clip, or an "
                "eps that sets its size."
            )
        return _constant(constant)
    if found := _bias_correction(probes, factors):
        return found
    # A factor that depends on the step count alone is the same on a constant gradient.
    on_constant = np.full(probes.full_count, np.nan)
    on_constant[: probes.count] = probes.record("constant", HUGE, "zero").factors
    differing = np.flatnonzero(~factors.fit(1.0))
    if not factors.fit(on_constant[factors.steps]).all() or not differing.size:
        return []
    shown = sorted({differing[0], differing[len(differing) // 2], len(factors.steps) - 1})
    listing = ", ".join(
        f"{_number(factors.values[i])} at step {factors.steps[i] + 1}" for i in shown
    )
    if np.abs(factors.values - 1).max() < SCALAR_ROUNDING and _is_jittery(factors.values):
        return Kind.ROUNDING.found(
            f"Optax steps the same way as PyTorch, times {listing}. That is the rounding of a "
            "scalar in float32, such as the bias correction with capturable=True."
        )
    if np.abs(factors.values - 1).max() < 1e-4:
        cause = "That is small enough to be a scalar computed in float32."
    else:
        cause = "Compare the schedules, and any other term that follows the step count."
    return Kind.STEP_SIZE.found(f"Optax steps the same way as PyTorch, times {listing}. {cause}")


def per_leaf(probes: Probes) -> list[Finding]:
    """Test whether some leaves differ by a constant factor, as from parameter groups."""
    factors = probes.leaf_factors(*probes("random", HUGE))
    frozen = ~np.isfinite(factors)
    multiples = probes.layout.broadcast(np.where(frozen, 0, factors))
    for torch, optax in (probes("random", HUGE), probes("random", TINY)):
        if not probes.agree(multiples * torch, np.where(probes.layout.broadcast(frozen), 0, optax)):
            return []
    frozen &= probes.layout.sums(np.abs(optax).sum(0)) > 0
    if frozen.any():
        return Kind.RATE.found(
            f"only Optax moves {probes.names(frozen)}. Compare the groups.",
            leaves=probes.layout.confined_to(frozen),
        )
    differs = np.abs(factors - 1) > probes.tolerance
    if not differs.any():
        return []
    low, high = _number(factors[differs].min()), _number(factors[differs].max())
    return Kind.RATE.found(
        f"in {probes.names(differs)}, every Optax step is PyTorch's times a "
        f"constant factor of {low if low == high else f'{low} to {high}'}. Compare the groups, "
        "and any scaling by shape, such as Muon's adjust_lr_fn.",
        leaves=probes.layout.confined_to(differs),
    )
