"""The pairs can fail: one wrong line in a copy of torch_ref is caught by a case."""

import importlib
import shutil
import sys
from pathlib import Path

import pytest

import torch_ref
from parity_tests.suite.ours import PAIRS, case_of

DECAY_AFTER_THE_STEP = (
    "_tensors.py",
    "direction.add(wide(param), alpha",
    "direction.add(wide(param) - lr * direction, alpha",
)
# (pair, words of the case that must catch it, what is wrong, file, right text, wrong text)
ERRORS = [
    ("lion", "masked", "decay after the step", *DECAY_AFTER_THE_STEP),
    ("lion", "masked", "the wrong beta", "_lion.py", "(m, g, beta2)", "(m, g, beta1)"),
    (
        "sophia",
        "unclipped",
        "floor outside the root",
        "_sophia.py",
        ".clamp(min=1e-8).sqrt()",
        ".sqrt().clamp(min=1e-8)",
    ),
    (
        "sophia",
        "unclipped",
        "bias correction off by one",
        "_sophia.py",
        "debias(beta1, n)",
        "debias(beta1, n + 1)",
    ),
    (
        "sophia_g",
        "vanishing",
        "eps moved",
        "_sophia.py",
        "h.clamp(min=0) + 1e-15)",
        "(h.clamp(min=0) + 1e-15))",
    ),
    ("sophia_g", "small", "decay after the step", *DECAY_AFTER_THE_STEP),
    (
        "prodigy",
        "coupled",
        "eps not scaled by d",
        "_prodigy.py",
        '+ d * group["eps"]',
        '+ group["eps"]',
    ),
    ("prodigy", "bias", "the old d in the step", "_prodigy.py", 'estimate["d"], a)', "d, a)"),
    ("prodigy", "sliced", "sliced by column", "_prodigy.py", "x.flatten()[", "x.t().flatten()["),
    (
        "adafactor_bv",
        "early",
        "the wrong axis",
        "_adafactor_bv.py",
        'group["legacy"] and i > j',
        "i > j",
    ),
    (
        "adafactor_bv",
        "early",
        "beta off by one",
        "_adafactor_bv.py",
        ".add_(1) - (0",
        ".add_(1) + 1 - (0",
    ),
    (
        "adafactor_bv",
        "early",
        "eps moved",
        "_adafactor_bv.py",
        "g.square() + eps",
        "(g.abs() + eps).square()",
    ),
    (
        "xadam",
        "RAdam",
        "eps inside the root",
        "_xadam.py",
        '.sqrt() + group["e"])',
        '+ group["e"]).sqrt()',
    ),
    (
        "xadam",
        "warmup_cosine",
        "schedule off by one",
        "_xadam.py",
        '["schedule"], t, ',
        '["schedule"], t + 1, ',
    ),
    (
        "xadam",
        "cyclic",
        "cycles start late",
        "_schedules.py",
        "int(remaining * warmup)",
        "int(total * warmup)",
    ),
    (
        "adamw_scale",
        "AMSGrad",
        "eps inside the root",
        "_adamw_scale.py",
        '.sqrt() + group["eps"])',
        '+ group["eps"]).sqrt()',
    ),
    (
        "adamw_scale",
        "AMSGrad",
        "factor not capped",
        "_adamw_scale.py",
        ".clamp(min=1)",
        ".clamp(min=0.5)",
    ),
    ("sam", "adaptive", "w for w squared", "_sam.py", "(wg * p.abs() if adaptive else wg)", "wg"),
    ("sam", "adaptive", "weights not restored", "_sam.py", "param.copy_(origin)", "pass"),
    (
        "config",
        "adamw, cosine",
        "warm-up off by one",
        "_schedules.py",
        "(1 - 1e-8) * t /",
        "(1 - 1e-8) * (t + 1) /",
    ),
    ("config", "adamw, cosine", "a norm layer decays", "_config.py", "in path.lower()", "in path"),
]


@pytest.fixture
def plant(tmp_path, monkeypatch):
    """Edit a copy of torch_ref, and put the copy's exports in the place of the real ones."""

    def loaded():
        return [name for name in sys.modules if name.split(".")[0] == "torch_ref"]

    def plant(file, right, wrong):
        path = shutil.copytree(Path(torch_ref.__file__).parent, tmp_path / "torch_ref") / file
        source = path.read_text(encoding="utf-8")
        assert source.count(right) == 1, f"{file} no longer has {right!r} exactly once"
        path.write_text(source.replace(right, wrong), encoding="utf-8")
        with monkeypatch.context() as patch:
            patch.syspath_prepend(tmp_path)
            for name in loaded():
                patch.delitem(sys.modules, name)
            mutant = importlib.import_module("torch_ref")
        assert Path(mutant.__file__).is_relative_to(tmp_path)
        for name in torch_ref.__all__:
            monkeypatch.setattr(torch_ref, name, getattr(mutant, name))

    return plant


def run(name, words):
    return PAIRS[name].compare(case_of(name, words), steps=30, diagnose=False)


@pytest.mark.parametrize("error", ERRORS, ids=lambda error: f"{error[0]}: {error[2]}")
def test_a_planted_error_is_caught(error, plant):
    name, words, _, *edit = error
    plant(*edit)
    report = run(name, words)
    assert not report.ok
    assert report.max_error > 1e-8  # A NaN would fail here: it is the drift that must show.


def test_a_harmless_edit_is_not_caught(plant):
    plant("_lion.py", "beta1 * wide(m)", "wide(m) * beta1")
    assert run("lion", "masked").ok


def test_every_pair_has_a_planted_error():
    assert {error[0] for error in ERRORS} == PAIRS.keys()
