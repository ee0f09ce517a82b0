"""A report as text, HTML, JSON and a plot."""

import dataclasses
import json
import math
from functools import partial

import optax
import pytest
import torch

from parity_tests import compare

ODD_NAME = "_<b>[red]$\\frac$\x1b"


@pytest.fixture(scope="module")
def report():
    leaves = {ODD_NAME: (2,), **{f"leaf{i}": () for i in range(11)}}
    make_torch = partial(torch.optim.SGD, lr=0.1)
    groups = {ODD_NAME: {"lr": 0.2}}
    return compare(make_torch, optax.sgd(0.1), steps=3, seed=5, leaves=leaves, groups=groups)


def test_text(report):
    text = str(report)
    assert text == repr(report)
    assert text.startswith(f"MISMATCH from step 1, in leaf {ODD_NAME!r}")
    assert all(part in text for part in ("Learning rate:", "and 4 more", "float64, seed 5"))
    assert f"torch {torch.__version__}" in text
    assert text.count("FAIL") == 1
    assert "\x1b" not in text


def test_html_is_escaped(report):
    page = report._repr_html_()
    assert "&lt;b&gt;" in page
    assert "<b>" not in page


def test_json(report, tmp_path):
    report.save_json(tmp_path / "new" / "report.json")
    data = json.loads((tmp_path / "new" / "report.json").read_text())
    assert data == {"ok": False, **dataclasses.asdict(report)}
    assert data["device"]["torch"] == "cpu"
    assert data["versions"]["optax"] == optax.__version__


def test_plot_names_the_leaves_and_the_tolerance(report, tmp_path):
    report.save_plot(tmp_path / "new" / "plot.svg")
    drawing = (tmp_path / "new" / "plot.svg").read_text()
    assert all(text in drawing for text in ("tolerance", "first bad step", "[red]$", "2 more"))


def test_nan_is_saved(report, tmp_path):
    errors = {leaf: [math.nan] * 3 for leaf in report.errors}
    broken = dataclasses.replace(report, max_error=math.nan, errors=errors)
    broken.save_json(tmp_path / "report.json")
    broken.save_plot(tmp_path / "plot.png")
    assert json.loads((tmp_path / "report.json").read_text())["max_error"] is None
    assert "nan" in str(broken)
