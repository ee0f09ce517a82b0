import math
import sys

import optax
import pytest

import optax_ext
from benchmarks.claims import __main__ as claims
from benchmarks.claims import _experiments
from benchmarks.claims import _tasks as tasks
from benchmarks.claims._sweeps import sweep


def bowl(best):
    """Scores with a minimum at `best`, and divergence above twice that."""
    return lambda rate, seed: {
        "score": math.nan if rate > 2 * best else math.log2(rate / best) ** 2 + seed
    }


@pytest.mark.parametrize("best", [1 / 16, 1, 16])
def test_a_sweep_grows_until_its_best_rate_is_inside(best):
    result = sweep("bowl", bowl(best), 1.0, seeds=2)
    assert result.best == best
    assert {best / 2, best * 2} <= set(result.trials)


@pytest.mark.slow
def test_the_table_says_where_a_run_loses_or_its_sweep_ends(monkeypatch, tmp_path):
    near, far = (sweep(n, bowl(b), 1.0, seeds=3) for n, b in [("near", 1), ("far", 512)])
    monkeypatch.setattr(_experiments, "papers", lambda *_: {"a": [near, far], "b": [near]})
    memory = {"c": [near, far._replace(name="c, less")], "d": [far, near]}
    monkeypatch.setattr(_experiments, "saving_memory", lambda *_: memory)
    monkeypatch.setattr(sys, "argv", ["claims", "--out", str(tmp_path)])
    claims.main()
    table = " ".join((tmp_path / "table.md").read_text(encoding="utf-8").split())
    assert "| far | 128 (edge of the sweep) | 5.000 ± 1.000 | +4.000 ± 0.000 | 0 of 3 |" in table
    assert "| With less | +4.000 ± 0.000 | -4.000 ± 0.000 |" in table
    assert _experiments.quantised()[1] > 0.95
    assert (tmp_path / "claims.png").stat().st_size > 0


@pytest.mark.slow
def test_the_language_task_trains_at_the_rate_it_is_given():
    trial = tasks.prose(lambda rate: optax_ext.sophia_g(rate, batch_size=256), 30, hessian=True)
    frozen, trained = trial(0.0, 0), trial(0.02, 0)
    assert trained["score"] < frozen["score"] - 1
    assert 0 < trained["sophia_unclipped"] < 1


@pytest.mark.slow
def test_a_schedule_free_run_is_scored_on_its_average(monkeypatch):
    def score():
        return tasks.prose(_experiments.SCHEDULE_FREE, 30, schedule_free=True)(0.02, 0)["score"]

    averaged = score()
    monkeypatch.setattr(optax_ext, "schedule_free_eval_params", lambda _, params: params)
    assert 0 < abs(averaged - score()) < 0.2


@pytest.mark.slow
def test_the_language_task_rounds_as_it_is_told():
    def gain(rounding, **options):  # Each step is too small for nearly every bfloat16 weight.
        trial = tasks.prose(lambda rate: optax_ext.lion(rate, rounding=rounding), 30, **options)
        return trial(0.0, 0)["score"] - trial(1e-4, 0)["score"]

    wanted = gain("nearest")
    assert gain("nearest", dtype="bfloat16") < wanted / 2
    assert gain("stochastic", dtype="bfloat16") == pytest.approx(wanted, rel=0.1)
    assert gain("nearest", dtype="bfloat16", stochastic=True) == pytest.approx(wanted, rel=0.1)


@pytest.mark.real_compiler
def test_the_noisy_task_is_scored_on_clean_labels():
    result = tasks.noisy_digits(lambda rate: optax_ext.sam(optax.sgd(rate, 0.9)), 300)(0.05, 0)
    assert result["score"] < 12  # On labels as noisy as those it saw, it could not pass 20.
    assert result["wrong_labels_learnt"] < 0.2
