"""The pairs can fail: one wrong expression in torch_ref is caught by a case."""

import pytest

from parity_tests.suite.mutation import mutate
from parity_tests.suite.ours import ALL_PAIRS, PAIRS, case_of

DECAY_AFTER_THE_STEP = (
    "_fast.descend_",
    "add_(u, target, weight_decay)",
    "add_(u, target - u * lr, weight_decay)",
)
# (pair, words of the case that must catch it, what is wrong): (function, right, wrong)
ERRORS = {
    ("lion", "masked", "decay after the step"): DECAY_AFTER_THE_STEP,
    ("lion", "masked", "the wrong beta"): (
        "_lion.lion_step",
        "average_(m, g, beta2)",
        "average_(m, g, beta1)",
    ),
    ("muon", "in float32", "the rate scaled for the transpose"): (
        "_muon.muon_step",
        "_ADJUSTMENTS[group['adjust_lr_fn']](m, n)",
        "_ADJUSTMENTS[group['adjust_lr_fn']](n, m)",
    ),
    ("muon", "defaults, rounded", "a coefficient rounded to bfloat16"): (
        "_muon._orthogonalized",
        "rows[min(k, len(rows) - 1)]",
        "(3.4375, *rows[0][1:])",
    ),
    ("muon", "nanochat", "NorMuon along the wrong side"): (
        "_muon._shorter_side",
        "m >= n",
        "m < n",
    ),
    ("sophia", "unclipped", "floor outside the root"): (
        "_sophia.sophia_step",
        "h.abs().clamp_min_(1e-8).sqrt()",
        "h.abs().sqrt().clamp_min_(1e-8)",
    ),
    ("sophia", "unclipped", "bias correction off by one"): ("_sophia.sophia_step", "n", "n + 1"),
    ("sophia_g", "vanishing", "eps moved"): (
        "_sophia.sophia_g_step",
        "1e-15",
        "rho * bs * 1e-15",
    ),
    ("sophia_g", "small", "decay after the step"): DECAY_AFTER_THE_STEP,
    ("prodigy", "coupled", "eps not scaled by d"): (
        "_prodigy.prodigy_step",
        "new_d * group['eps']",
        "group['eps']",
    ),
    ("prodigy", "bias", "the old d in the step"): (
        "_prodigy.prodigy_step",
        "new_d * group['eps']",
        "d * group['eps']",
    ),
    ("prodigy", "sliced", "sliced by column"): ("_prodigy._sliced", "x.flatten", "x.t().flatten"),
    ("adafactor_bv", "early", "the wrong axis"): (
        "_adafactor_bv.adafactor_step",
        "legacy and i > j",
        "i > j",
    ),
    ("adafactor_bv", "early", "beta off by one"): (
        "_adafactor_bv.adafactor_step",
        "n - offset",
        "n + 1 - offset",
    ),
    ("adafactor_bv", "early", "eps moved"): (
        "_adafactor_bv.adafactor_step",
        "wide(g).square().add_(eps)",
        "(g.abs() + eps).square()",
    ),
    ("xadam", "RAdam", "eps inside the root"): (
        "_xadam.xadam_step",
        "v.sqrt() + eps",
        "(v + eps).sqrt()",
    ),
    ("xadam", "warmup_cosine", "schedule off by one"): (
        "_xadam.XAdam.get_group_lr_sch",
        "steps",
        "steps + 1",
    ),
    ("xadam", "cyclic", "cycles start late"): (
        "_schedules.xadam_factor",
        "remaining * warmup",
        "total * warmup",
    ),
    ("adamw_scale", "AMSGrad", "eps inside the root"): (
        "_adamw_scale.adamw_scale_step",
        "v.sqrt() + root * eps",
        "(v + root**2 * eps).sqrt()",
    ),
    ("adamw_scale", "AMSGrad", "factor not capped"): (
        "_adamw_scale.adamw_scale_step",
        "norm(params).clamp(min=1)",
        "norm(params).clamp(min=0.5)",
    ),
    ("schedule_free_adamw", "packed", "the warm-up starts a step late"): (
        "_schedule_free.advance",
        "(k + 1) / warmup",
        "k / warmup",
    ),
    ("schedule_free_adamw", "packed", "decay of z, not y"): (
        "_schedule_free.schedule_free_step",
        "add(u, y, group['weight_decay'])",
        "add(u, z, group['weight_decay'])",
    ),
    ("schedule_free_sgd", "packed", "weights off by one"): (
        "_schedule_free.advance",
        "(k + 1) ** group['r']",
        "(k + 2) ** group['r']",
    ),
    ("soap", "frequent", "decay before the step"): ("_soap.soap_step", "1 - lr * decay", "1"),
    ("soap", "frequent", "v is not sorted"): (
        "_soap.soap_step",
        "moment.take_along_dim(index, k)",
        "moment",
    ),
    ("soap", "frequent", "m stays in the old basis"): (
        "_soap.soap_step",
        "unmerge(rotate(momentum))",
        "m",
    ),
    ("sam", "adaptive", "w for w squared"): (
        "_sam.sam_ascent",
        "wide(theta) ** 2",
        "wide(theta).abs()",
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
    # Each step's maths is written once, so only the lists and stacks are the foreach path's own.
    **{
        (name, "foreach", "a batch is lost"): (
            "_fast._leaves._batches",
            "batches.values()",
            "list(batches.values())[1:]",
        )
        for name in sorted(PAIRS.keys() - {"config"})
    },
    ("prodigy", "foreach", "a list's norm for its sum"): (
        "_fast._lists.TensorList.sum",
        "self.joined().sum()",
        "self.joined().norm()",
    ),
    ("adamw_scale", "foreach", "the wrong norm in lists"): ("_fast.norm", "2", "1"),
}


@pytest.fixture(autouse=True)
def no_default_foreach(monkeypatch):
    """On a GPU too, only a case that asks for foreach kernels gets them."""
    monkeypatch.setattr("torch_ref._fast._leaves.FOREACH_DEVICES", ())


def run(name, words):
    return PAIRS[name].compare(case_of(name, words), steps=30, diagnose=False)


@pytest.mark.parametrize("error", ERRORS, ids=lambda error: f"{error[0]}: {error[2]}")
def test_a_planted_error_is_caught(error, monkeypatch):
    function, right, wrong = ERRORS[error]
    mutate(monkeypatch, f"torch_ref.{function}", right, wrong)
    report = run(*error[:2])
    assert not report.ok
    assert report.max_error > 1e-8  # A NaN would fail here: it is the drift that must show.


@pytest.mark.parametrize(
    ("name", "function", "right", "wrong"),
    [
        ("cautious.adamw", "cautious_decay_", "u * theta >= 0", "u * theta > 0"),
        ("cautious.lion", "caution_", "agrees.mean(axes, keepdim=True)", "agrees.max()"),
    ],
)
def test_an_error_in_a_cautious_mask_is_caught(name, function, right, wrong, monkeypatch):
    mutate(monkeypatch, f"torch_ref.{function}", right, wrong)
    pair = ALL_PAIRS[name]
    assert pair.compare(pair.cases[0], steps=30, diagnose=False).max_error > 1e-8


def test_a_harmless_edit_is_not_caught(monkeypatch):
    mutate(monkeypatch, "torch_ref._lion.lion_step", "1 - beta1", "1 - 1 * beta1")
    assert run("lion", "masked").ok


def test_an_error_that_cannot_be_planted_says_so(monkeypatch):
    with pytest.raises(LookupError, match="lion_step does not compute beta3"):
        mutate(monkeypatch, "torch_ref._lion.lion_step", "beta3", "beta1")


def test_every_pair_has_a_planted_error_on_each_path():
    assert {name for name, words, _ in ERRORS if words != "foreach"} == PAIRS.keys()
    assert {name for name, words, _ in ERRORS if words == "foreach"} == PAIRS.keys() - {"config"}
