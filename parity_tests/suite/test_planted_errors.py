"""The pairs can fail: one wrong expression in torch_ref is caught by a case."""

import pytest

from parity_tests.suite.mutation import mutate
from parity_tests.suite.ours import PAIRS, case_of

DECAY_AFTER_THE_STEP = (
    "_tensors.descend_",
    "add_(u, theta, weight_decay)",
    "add_(u, theta - lr * u, weight_decay)",
)
# (pair, words of the case that must catch it, what is wrong): (function, right, wrong)
ERRORS = {
    ("lion", "masked", "decay after the step"): DECAY_AFTER_THE_STEP,
    ("lion", "masked", "the wrong beta"): (
        "_lion._lion",
        "average_(m, g, beta2)",
        "average_(m, g, beta1)",
    ),
    ("sophia", "unclipped", "floor outside the root"): (
        "_sophia._sophia",
        "wide(h).abs().clamp_(min=1e-8).sqrt_()",
        "wide(h).abs().sqrt_().clamp_(min=1e-8)",
    ),
    ("sophia", "unclipped", "bias correction off by one"): ("_sophia._sophia", "n", "n + 1"),
    ("sophia_g", "vanishing", "eps moved"): (
        "_sophia._sophia_g",
        "1e-15",
        "group['rho'] * group['bs'] * 1e-15",
    ),
    ("sophia_g", "small", "decay after the step"): DECAY_AFTER_THE_STEP,
    ("prodigy", "coupled", "eps not scaled by d"): (
        "_prodigy._descend",
        "d * group['eps']",
        "group['eps']",
    ),
    ("prodigy", "bias", "the old d in the step"): (
        "_prodigy._adam",
        "_descend(param, grad, m, v, group, next_d, a)",
        "_descend(param, grad, m, v, group, d, a)",
    ),
    ("prodigy", "sliced", "sliced by column"): ("_prodigy._sliced", "x.flatten", "x.t().flatten"),
    ("adafactor_bv", "early", "the wrong axis"): (
        "_adafactor_bv._row_factor",
        "group['legacy'] and i > j",
        "i > j",
    ),
    ("adafactor_bv", "early", "beta off by one"): ("_adafactor_bv._adafactor", "n", "n + 1"),
    ("adafactor_bv", "early", "eps moved"): (
        "_adafactor_bv._normalized",
        "shift_(g * g, _eps(grad, group))",
        "(g.abs() + _eps(grad, group)).square()",
    ),
    ("xadam", "RAdam", "eps inside the root"): (
        "_xadam._xadam",
        "average_square_(v, g, group['b2']).sqrt().add_(group['e'])",
        "(average_square_(v, g, group['b2']) + group['e']).sqrt()",
    ),
    ("xadam", "warmup_cosine", "schedule off by one"): ("_xadam._schedule_factor", "t", "t + 1"),
    ("xadam", "cyclic", "cycles start late"): (
        "_schedules.xadam_factor",
        "remaining * warmup",
        "total * warmup",
    ),
    ("adamw_scale", "AMSGrad", "eps inside the root"): (
        "_adamw_scale._adamw",
        "shift_(v.sqrt(), root * group['eps'])",
        "(v + root**2 * group['eps']).sqrt()",
    ),
    ("adamw_scale", "AMSGrad", "factor not capped"): (
        "_adamw_scale._factor",
        "combined(norms_of(params, group)).clamp(min=1)",
        "combined(norms_of(params, group)).clamp(min=0.5)",
    ),
    ("sam", "adaptive", "w for w squared"): (
        "_sam._ascend",
        "(wide(grad) * theta).mul_(theta)",
        "wide(grad) * theta.abs()",
    ),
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
    ("lion", "foreach", "no decay in lists"): (
        "_foreach.descend_",
        "add_(us, thetas, weight_decay)",
        "us",
    ),
    ("lion", "foreach", "the wrong beta in lists"): (
        "_lion._lion_foreach",
        "each.average_(ms, gs, beta2)",
        "each.average_(ms, gs, beta1)",
    ),
    ("sophia", "foreach", "bias correction off by one in lists"): (
        "_sophia._sophia_foreach",
        "debias(beta1, n)",
        "debias(beta1, n + 1)",
    ),
    ("sophia_g", "foreach", "no batch size in lists"): (
        "_sophia._sophia_g_foreach",
        "group['bs']",
        "1",
    ),
    ("sophia_g", "foreach", "an estimate not squared in lists"): (
        "_sophia._estimate_foreach",
        "each.average_square_",
        "each.average_",
    ),
    ("prodigy", "foreach", "eps not scaled by d in lists"): (
        "_prodigy._descend_foreach",
        "d * group['eps']",
        "group['eps']",
    ),
    ("prodigy", "foreach", "v not scaled by d in lists"): (
        "_prodigy._moments_foreach",
        "each.average_square_(vs, gs, beta2, d)",
        "each.average_square_(vs, gs, beta2)",
    ),
    ("prodigy", "foreach", "the wrong norm in lists"): (
        "_prodigy._sums_foreach",
        "joined(ss).abs_().sum()",
        "joined(ss).norm()",
    ),
    ("adafactor_bv", "foreach", "beta off by one in lists"): (
        "_adafactor_bv._adafactor_foreach",
        "ns[0]",
        "ns[0] + 1",
    ),
    ("xadam", "foreach", "no clipping in lists"): (
        "_xadam._xadam_foreach",
        "divisor != 1",
        "False",
    ),
    ("adamw_scale", "foreach", "eps not corrected in lists"): (
        "_adamw_scale._adamw_foreach",
        "root * group['eps']",
        "group['eps']",
    ),
    ("adamw_scale", "foreach", "the wrong norm in lists"): ("_norms.norm_foreach", "2", "1"),
    ("sam", "foreach", "w for w squared in lists"): (
        "_sam._ascend_foreach",
        "torch._foreach_mul_(gs, thetas)",
        "None",
    ),
}


@pytest.fixture(autouse=True)
def no_default_foreach(monkeypatch):
    """On a GPU too, only a case that asks for foreach kernels gets them."""
    monkeypatch.setattr("torch_ref._paths.FOREACH_DEVICES", ())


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
    mutate(monkeypatch, "torch_ref._lion._lion", "1 - beta1", "1 - 1 * beta1")
    assert run("lion", "masked").ok


def test_an_error_that_cannot_be_planted_says_so(monkeypatch):
    with pytest.raises(LookupError, match="_lion does not compute beta3"):
        mutate(monkeypatch, "torch_ref._lion._lion", "beta3", "beta1")


def test_every_pair_has_a_planted_error_on_each_path():
    assert {name for name, words, _ in ERRORS if words != "foreach"} == PAIRS.keys()
    assert {name for name, words, _ in ERRORS if words == "foreach"} == PAIRS.keys() - {"config"}
