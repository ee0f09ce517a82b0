"""No hint is wrong on pairs that other people wrote, and each stated cause is the whole cause."""

import pytest

from tests.parity_tests.optimizer.namesakes import NAMESAKES

UNKNOWN = {
    "timm AdaBelief",
    "pytorch_optimizer Yogi",
    "pytorch_optimizer Fromage",
    "pytorch_optimizer SM3",
    "pytorch_optimizer MADGRAD",
    "schedulefree AdamW",
    "schedulefree SGD",
}
QUICK = {"schedulefree AdamW", "pytorch_optimizer SignSGD"}


@pytest.mark.parametrize(
    "name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in NAMESAKES]
)
def test_the_hint_is_right_or_unknown(name):
    row = NAMESAKES[name]
    report = row.compare(steps=60)
    assert row.grade(report) == ("Unknown" if name in UNKNOWN else "right"), report


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMESAKES)
def test_mending_the_cause_makes_a_match(name):
    row = NAMESAKES[name]
    assert row.compare_mended(steps=30, horizon=0)
    if row.mended_options:  # They alone must not make the match.
        assert not row.compare(steps=30, diagnose=False, **row.mended_options)
