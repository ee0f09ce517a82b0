"""The logic of `make bench`. Nothing here depends on a time."""

import copy
import json
import math
from pathlib import Path

import jax.numpy as jnp
import pytest
import torch

import torch_ref
from benchmarks._optimizers import MATCHES
from benchmarks.optimizer_table import TABLE, in_train_mode
from benchmarks.speed import __main__ as speed
from benchmarks.speed import _report, _sources
from benchmarks.speed._measuring import TIMED
from benchmarks.timing import MODELS, OTHERS, Contender, Figures, TorchSide, measure
from parity_tests import assert_parity

PAGE = Path(__file__).parents[2] / "docs" / "figures" / "performance.md"


def tables(text):
    """Each Markdown table as rows of cells, without the rule under its header."""
    blocks = (block.strip().splitlines() for block in text.split("\n\n") if block.startswith("|"))
    return [
        [[cell.strip() for cell in line.split("|")[1:-1]] for line in (lines[0], *lines[2:])]
        for lines in blocks
    ]


def test_every_optimizer_is_measured():
    assert set(TABLE) == set(TIMED) - {"prodigy_slice_11"}
    with_reference = {name for name, match in MATCHES.items() if match.reference}
    assert with_reference == {name for name in TIMED if "." not in name}
    assert set(MATCHES) - set(TIMED) == {"sam", "master_weights", "stochastic_rounding"}


def test_the_page_states_the_sizes_of_the_models():
    page = PAGE.read_text(encoding="utf-8")
    for model in MODELS["base"], MODELS["many"]:
        assert f"| {sum(map(math.prod, model.shapes)) / 1e6:.3g}M | {len(model.shapes)} |" in page


@pytest.mark.slow
def test_a_quick_run_fills_the_tables_of_the_page(tmp_path):
    speed.main(["--quick", "--optimizers", "lion", "torch_optim.adamw", "--out", str(tmp_path)])
    found = tables((tmp_path / "speed.md").read_text(encoding="utf-8"))
    assert [len(rows) - 1 for rows in found] == [1, 1, 2, 2, 2, 2, 2, 1, 2]
    assert all(cell for rows in found for row in rows for cell in row)
    found[5][0][1:3] = "500 leaves, s", "2,000 leaves, s"
    shown = tables(PAGE.read_text(encoding="utf-8"))
    assert all(rows[0] in [table[0] for table in shown] for rows in found)
    data = json.loads((tmp_path / "speed.json").read_text())
    assert len(data["base"]["torch_optim.adamw"]["fused"]["samples"]) == 3


@pytest.mark.slow
def test_a_quick_run_sets_muon_and_soap_beside_their_peers(tmp_path):
    arguments = ["--quick", "--parts", "matrices", "--optimizers", "muon", "soap"]
    speed.main([*arguments, "--out", str(tmp_path)])
    found = tables((tmp_path / "speed.md").read_text(encoding="utf-8"))[-1]
    shown = tables(PAGE.read_text(encoding="utf-8"))
    (table,) = (rows for rows in shown if rows[0] == found[0])
    assert {tuple(row[:3]) for row in table} <= {tuple(row[:3]) for row in found}


def test_contenders_take_turns():
    order = []
    measure({k: Contender(lambda k=k: order.append(k), Figures()) for k in "abc"}, 2)
    assert "".join(order) == "abcbca"


def test_the_tables_follow_from_the_figures():
    def figures(seconds=1.0, compile_seconds=1.0, temporary_bytes=0):
        return Figures(0, temporary_bytes, compile_seconds, [seconds, seconds, 99.0])

    def paths(*values):
        return dict(zip(("source", "per-tensor", "foreach"), values, strict=True))

    leaf = 2 * 2048**2
    parts = {
        "base": {"lion": dict(ours=figures(0.07, 3), stock=figures(0.1, 2), add=figures(0.03))},
        "memory": {
            "lion": {
                "float32": figures(2),
                "8bit": Figures(28_000_000, 56_000_000, 1, [6.0]),
                "nearest": figures(4),
                "stochastic": figures(6),
            }
        },
        "many": {"lion": dict(packed=figures(1, 2), unpacked=figures(5, 4), stock=figures(4, 5))},
        "growth": {"lion": dict(few=figures(1, 2), many=figures(1, 11))},
        "torch_ref, Many": {"lion": paths(figures(2), figures(1.8), figures(1))},
        "rounding, Many": {"lion": dict(nearest=figures(2), stochastic=figures(5))},
        "temporaries, bfloat16": {"lion": paths(*(figures(1, 1, n * leaf) for n in (2, 4, 5)))},
    }
    found = tables(_report.markdown(parts, MODELS | OTHERS, {"Cores": "2"}))
    assert [rows[1][1:] for rows in found[1:]] == [
        ["`lion`", "70.0", "**0.70**", "0.6", "1.40", "1.50", "0.00, 0.00"],
        ["1.01", "3.00", "2.01", "1.50"],
        ["4000.0", "5.0", "0.25", "**0.40**", "1.25", "0.80"],
        ["2.0", "11.0", "**5.50**"],
        ["lion-pytorch", "Many", "2000.0", "**0.90**", "0.50", "0.8"],
        ["**2.50**"],
        ["bfloat16", "2.00", "4.00", "**5.00**", "4.00"],
    ]


@pytest.mark.parametrize("name", [name for name, match in MATCHES.items() if match.reference])
def test_both_frameworks_are_timed_on_the_same_optimizer(name):
    match = MATCHES[name]
    assert_parity(
        lambda params: in_train_mode(match.reference(params)),
        match.ours,
        steps=5,
        horizon=0,
        leaves={"w": (17, 16)},
        min_tolerance=1e-6,
    )


@pytest.mark.parametrize("name", ["lion", "prodigy", "adafactor_bv", "schedule_free_sgd"])
def test_torch_ref_and_its_source_are_timed_on_the_same_steps(name):
    moves = []
    for _, optimizer in _sources.optimizers(name, [(17, 16), (5,)], "float64"):
        params = optimizer.param_groups[0]["params"]
        start = torch.nn.utils.parameters_to_vector(params)
        grads = [param.grad for param in params]
        for _ in range(3):
            params[0].grad, params[1].grad = copy.deepcopy(grads)  # schedulefree overwrites them.
            in_train_mode(optimizer).step()
        moves.append(torch.nn.utils.parameters_to_vector(params) - start)
    torch.testing.assert_close(moves[1:], moves[:1] * 2, rtol=1e-9, atol=0)


def test_the_peak_counts_what_is_held_at_once():
    x = torch.ones(1000)
    assert _sources.peak_bytes(lambda: x.add_(x)) == 0
    assert _sources.peak_bytes(lambda: x + x + x + x) == 8000


@pytest.mark.parametrize("dtype", _report.BYTES)
@pytest.mark.parametrize("name", _sources.WEIGHED)
def test_torch_ref_s_temporaries_are_its_source_s_and_a_float32_leaf_for_half(name, dtype):
    found = _sources.temporaries(name, [(2048, 1024)], dtype)
    allowed = found.pop("source").temporary_bytes + (dtype != "float32") * 4 * 2048 * 1024
    assert all(0 < figures.temporary_bytes <= allowed for figures in found.values())


def test_torch_compile_is_given_the_step_of_torch_ref(monkeypatch):
    compiled = []
    monkeypatch.setattr(torch, "compile", lambda step: compiled.append(step) or step)
    found = TorchSide([jnp.ones(2)], [jnp.ones(2)]).contender("lion", "torch.compile")
    assert [type(step.__self__) for step in compiled] == [torch_ref.Lion]
    assert found.figures.compile_seconds > 0
