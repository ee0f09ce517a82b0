"""The pairs can fail: one wrong expression in torch_ref is caught by a case."""

import pytest

from parity_tests.suite.mutation import mutate
from parity_tests.suite.ours import PAIRS, case_of

DECAY_AFTER_THE_STEP = ("_tensors.descend_", "wide(param)", "wide(param) - lr * direction")
# (pair, words of the case that must catch it, what is wrong): (function, right, wrong)
ERRORS = {
    ("lion", "masked", "decay after the step"): DECAY_AFTER_THE_STEP,
    ("lion", "masked", "the wrong beta"): ("_lion._lion", "beta2", "beta1"),
    ("sophia", "unclipped", "floor outside the root"): (
        "_sophia._sophia_direction",
        "h.abs().clamp(min=1e-8).sqrt()",
        "h.abs().sqrt().clamp(min=1e-8)",
    ),
    ("sophia", "unclipped", "bias correction off by one"): (
        "_sophia._sophia_direction",
        "n",
        "n + 1",
    ),
    ("sophia_g", "vanishing", "eps moved"): (
        "_sophia._sophia_g_direction",
        "1e-15",
        "rho * bs * 1e-15",
    ),
    ("sophia_g", "small", "decay after the step"): DECAY_AFTER_THE_STEP,
    ("prodigy", "coupled", "eps not scaled by d"): (
        "_prodigy._descend",
        "d * group['eps']",
        "group['eps']",
    ),
    ("prodigy", "bias", "the old d in the step"): ("_prodigy.Prodigy.step", "estimate['d']", "d"),
    ("prodigy", "sliced", "sliced by column"): ("_prodigy._sliced", "x.flatten", "x.t().flatten"),
    ("adafactor_bv", "early", "the wrong axis"): (
        "_adafactor_bv._normalized",
        "group['legacy'] and i > j",
        "i > j",
    ),
    ("adafactor_bv", "early", "beta off by one"): ("_adafactor_bv._normalized", "n", "n + 1"),
    ("adafactor_bv", "early", "eps moved"): (
        "_adafactor_bv._normalized",
        "g.square() + eps",
        "(g.abs() + eps).square()",
    ),
    ("xadam", "RAdam", "eps inside the root"): (
        "_xadam._xadam",
        "average_(v, g.square(), group['b2']).sqrt() + group['e']",
        "(average_(v, g.square(), group['b2']) + group['e']).sqrt()",
    ),
    ("xadam", "warmup_cosine", "schedule off by one"): ("_xadam._schedule_factor", "t", "t + 1"),
    ("xadam", "cyclic", "cycles start late"): (
        "_schedules.xadam_factor",
        "remaining * warmup",
        "total * warmup",
    ),
    ("adamw_scale", "AMSGrad", "eps inside the root"): (
        "_adamw_scale._adamw",
        "(v / debias(beta2, n)).sqrt() + group['eps']",
        "(v / debias(beta2, n) + group['eps']).sqrt()",
    ),
    ("adamw_scale", "AMSGrad", "factor not capped"): (
        "_adamw_scale._factor",
        "total_norm(params).clamp(min=1)",
        "total_norm(params).clamp(min=0.5)",
    ),
    ("sam", "adaptive", "w for w squared"): ("_sam._ascend", "wg * p.abs()", "wg"),
    ("sam", "adaptive", "weights not restored"): ("_sam.SAM.restore", "origin", "param"),
    ("config", "adamw, cosine", "warm-up off by one"): (
        "_schedules.WarmupLR._rate",
        "(1 - 1e-8) * t",
        "(1 - 1e-8) * (t + 1)",
    ),
    ("config", "adamw, cosine", "a norm layer decays"): (
        "_config._factories.get_optimizer",
        "path.lower()",
        "path",
    ),
}


def run(name, words):
    return PAIRS[name].compare(case_of(name, words), steps=30, diagnose=False)


@pytest.mark.parametrize("error", ERRORS, ids=lambda error: f"{error[0]}: {error[2]}")
def test_a_planted_error_is_caught(error, monkeypatch):
    function, right, wrong = ERRORS[error]
    mutate(monkeypatch, f"torch_ref.{function}", right, wrong)
    report = run(*error[:2])
    assert not report.ok
    assert report.max_error > 1e-8  # A NaN would fail here: it is the drift that must show.


def test_a_harmless_edit_is_not_caught(monkeypatch):
    mutate(monkeypatch, "torch_ref._lion._lion", "beta1", "1 * beta1")
    assert run("lion", "masked").ok


def test_an_error_that_cannot_be_planted_says_so(monkeypatch):
    with pytest.raises(LookupError, match="_lion does not compute beta3"):
        mutate(monkeypatch, "torch_ref._lion._lion", "beta3", "beta1")


def test_every_pair_has_a_planted_error():
    assert {error[0] for error in ERRORS} == PAIRS.keys()
