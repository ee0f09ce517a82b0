"""What a fingerprint ignores, and what a sketch keeps."""

import numpy as np
import pytest

from parity_tests._model._runs._fingerprints import (
    FingerprintIndex,
    fingerprint,
    relative_error,
    sketch,
)

RNG = np.random.default_rng(0)


def test_a_match_may_be_reordered_repeated_padded_or_masked():
    x = RNG.normal(size=1000)
    normalised = [(y - y.mean()) / y.std() for y in RNG.normal(size=(200, 1000))]
    index = FingerprintIndex([fingerprint(y) for y in (*normalised, (x - x.mean()) / x.std(), x)])
    for same in (x[::-1], np.tile(x, 3), np.pad(x, 9), np.append(x, [-np.inf, -1e9])):
        assert index.nearest(fingerprint(same), 1e-12) == (201, pytest.approx(0, abs=1e-14))
    x[np.argsort(x)[500]] += 1e-4  # One entry, which is none of those sampled.
    assert index.nearest(fingerprint(x), 1e-12)[1] > 1e-9
    assert fingerprint(np.zeros(3)) is None


def test_a_sketch_keeps_distances():
    x, y = RNG.normal(size=(2, 100_000))
    assert relative_error(sketch(x), sketch(x + 1e-6 * y)) == pytest.approx(1e-6, rel=0.1)
    for index in (0, 50_000, -1):
        assert relative_error(sketch(x), sketch(x + (np.arange(len(x)) == index % len(x)))) > 1e-3
