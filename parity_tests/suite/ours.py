"""The pairs, and what the tests of them share. `PAIRS` has those of optax_ext and torch_ref."""

from parity_tests.pairs import load_pairs

ALL_PAIRS = load_pairs()
PAIRS = {name: pair for name, pair in ALL_PAIRS.items() if "." not in name}


def case_of(name, words):
    """The one case of a pair whose description holds `words`."""
    (case,) = (case for case in PAIRS[name].cases if words in case.description)
    return case


def assert_agrees(pair, case, **settings):
    """In float64, to the case's own bound, with none of the allowances that `compare` makes."""
    __tracebackhide__ = True
    report = pair.compare(case, diagnose=False, **settings)
    assert_ok(report)
    assert report.max_error <= {**pair.settings, **case.settings}.get("min_tolerance", 1e-9)


def assert_ok(report):
    __tracebackhide__ = True
    assert report.ok, str(report)
