"""The pairs of optax_ext and torch_ref. The twins of other libraries have tests of their own."""

import pytest

from parity_tests.pairs import load_pairs

PAIRS = {name: pair for name, pair in load_pairs().items() if "." not in name}


def each(field):
    """Run a test on every (pair, case) in the pairs' `cases` or `bad_inputs`."""
    rows = [
        pytest.param(pair, case, id=f"{name}: {case.description}")
        for name, pair in PAIRS.items()
        for case in getattr(pair, field)
    ]
    return pytest.mark.parametrize(("pair", "case"), rows)


def case_of(name, words):
    """The one case of a pair whose description holds `words`."""
    (case,) = (case for case in PAIRS[name].cases if words in case.description)
    return case


def bound(pair, case):
    """The float64 error that a case declares. `compare` alone allows more if both sides round."""
    return {"min_tolerance": 1e-9, **pair.settings, **case.settings}["min_tolerance"]


def assert_ok(report):
    __tracebackhide__ = True
    assert report.ok, str(report)
