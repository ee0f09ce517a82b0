"""optax-parity, and the example that it can be pointed at."""

import json
import re
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import jax
import optax
import pytest
import torch

from parity_tests import Case, Pair
from parity_tests.__main__ import main
from parity_tests.pairs import load_pairs

PORTS = """
import optax, time, torch
from parity_tests import Case, Pair

def sgd(params):
    return torch.optim.SGD(params, lr=0.1)

few = {"leaves": {"w": (2,)}, "horizon": 0}
good = sgd, optax.sgd(0.1)
bad = Pair(sgd, optax.sgd(0.2), cases=[Case("[bold]twice[/]")], settings=few)
crashes = Pair(lambda params: 1 / 0, optax.sgd(0.1))
number = 3
drop = optax.sgd(optax.piecewise_constant_schedule(0.1, {300: 0.5}))
drops = Pair(sgd, drop, settings={"leaves": {"w": (2,)}, "steps": 3})

def interrupt(*_):
    raise KeyboardInterrupt

def interrupt_the_closure(params, step, calls=[]):
    calls.append(step)
    return params if len(calls) < 3 else interrupt()  # The third call is JAX's.

def second_gradient(grads, state, params, grad_fn):
    return grad_fn(params), state

def interrupt_a_callback(*_):
    type("Garbage", (), {"__del__": interrupt})()
    time.sleep(0.1)

interrupted_unheard = Pair(*good, settings={"torch_hook": interrupt_a_callback, "steps": 20})
interrupted = Pair(*good, settings={"torch_hook": interrupt})
interrupted_in_jax = Pair(
    sgd,
    optax.GradientTransformationExtraArgs(lambda params: (), second_gradient),
    settings={"closure": True, "gradients": interrupt_the_closure},
)

def built():
    return Pair(*good, settings=few)
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Run the command in a folder with a user's files; give its exit code, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("ports.py").write_text(PORTS)
    Path("exits.py").write_text("raise SystemExit(0)")
    yield lambda line: (main(line.split()), *capsys.readouterr())
    sys.modules.pop("ports", None)


def test_match(run):
    code, out, err = run("check ports:good ports.py:built --steps 3 --horizon 0")
    assert (code, err) == (0, "")
    header, _, *rows = (line.split() for line in out.splitlines())
    assert header == ["optimizer", "cases", "float64", "error", "bound", "horizon", "verdict"]
    assert [(row[0], row[-1]) for row in rows] == [
        ("ports:good", "match"),
        ("ports.py:built", "match"),
    ]


def sgd_pair(*excesses):
    """A case for each share by which Optax's rate is too high. Any but 0 has a bound of 1e-5."""
    loose = {"min_tolerance": 1e-5}
    return Pair(
        lambda params, excess: torch.optim.SGD(params, lr=0.1),
        lambda excess: optax.sgd(0.1 * (1 + excess)),
        cases=[Case(f"{x}", {"excess": x}, settings=loose if x else {}) for x in excesses],
        settings={"leaves": {"w": (2,)}},
    )


def test_all_pairs_show_the_strict_error_and_fold_the_twins_that_match(run, monkeypatch):
    pairs = {
        "config": sgd_pair(0),
        "library.a": sgd_pair(0),
        "library.b": sgd_pair(1e-6),
        "library.c": sgd_pair(0, 1e-2),
        "lion": sgd_pair(0, 1e-6),
    }
    monkeypatch.setattr("parity_tests.pairs.load_pairs", lambda: pairs)
    code, out, _ = run("check --steps 1 --horizon 0 --json r.json")
    report, table = out.split("optimizer   ")
    assert (code, "library.c (0.01)\nMISMATCH" in report) == (1, True)
    lion, config, library, failed = (re.split("  +", x.strip()) for x in table.splitlines()[2:6])
    for row, name, cases in (
        (lion, "lion", 2),
        (config, "config", 1),
        (library, "library (2 pairs)", 2),
    ):
        assert float(row.pop(2)) < 1e-12
        assert row == [name, str(cases), "1.0e-09", "1", "match"]
    assert failed == ["library.c", "2", "1.0e-02", "1.0e-05", "1", "MISMATCH in 1"]
    assert "leave out 2 cases" in table
    assert len(json.loads(Path("r.json").read_text())["reports"]) == 7

    code, out, _ = run("check library.b --steps 1 --horizon 0")
    assert (code, out.splitlines()[2].split()[:4]) == (0, ["library.b", "1", "1.0e-06", "1.0e-05"])


def test_mismatch_with_json_and_plot(run):
    options = "--steps 3 --dtype Float32 --seed 4 --json a/r.json --plot b/p.png"
    code, out, _ = run(f"check ports:built ports:bad {options}")
    assert code == 1
    assert all(text in out for text in ("[bold]twice[/]", "Learning rate:", "MISMATCH in 1"))
    data = json.loads(Path("a/r.json").read_text())
    found = [(r["pair"], r["ok"], r["steps"], r["dtype"], r["seed"]) for r in data["reports"]]
    assert found == [("ports:built", True, 3, "float32", 4), ("ports:bad", False, 3, "float32", 4)]
    assert data["ok"] is False
    assert Path("b/p.png").read_bytes().startswith(b"\x89PNG")


def write_pair(folder, file, rate):
    """A pair whose Optax rate comes from a module beside it, and whose PyTorch one comes late."""
    Path(folder).mkdir()
    Path(folder, "rates.py").write_text(f"OPTAX = {rate}")
    Path(folder, "late.py").write_text("TORCH = 0.1")
    Path(folder, file).write_text(
        "import optax, torch, rates\n"
        "def make(params):\n"
        "    import late\n"
        "    return torch.optim.SGD(params, lr=late.TORCH)\n"
        "p = make, optax.sgd(rates.OPTAX)\n"
    )


@pytest.mark.parametrize("file", ["pair.py", "json.py"])
def test_files_of_one_name_are_each_loaded(run, file):
    write_pair("a", file, 0.1)
    write_pair("b", file, 0.2)
    code, _, err = run(f"check a/{file}:p b/{file}:p --steps 2 --horizon 0 --json r.json")
    assert (code, err) == (1, "")
    assert [r["ok"] for r in json.loads(Path("r.json").read_text())["reports"]] == [True, False]
    assert sys.modules["json"] is json


def test_a_later_rate_fails_unless_the_horizon_ends_before_it(run):
    code, out, _ = run("check ports:drops --json r.json")
    assert (code, "first differ at step 301" in out, "MISMATCH in 1" in out) == (1, True, True)
    data = json.loads(Path("r.json").read_text())
    (finding,) = data["reports"][0]["findings"]
    assert (data["ok"], finding["kind"], finding["step"]) == (False, "Schedule", 301)
    code, out, _ = run("check ports:drops --horizon 300")
    assert (code, out.split()[-2:]) == (0, ["300", "match"])


def test_the_table_names_both_devices(run, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")  # Older JAX has a longer name for its CPU.
    header, _, row = run("check ports:built --steps 2 --device cpu")[1].splitlines()
    assert header.split()[-3:-1] == ["PyTorch", "JAX"]
    assert row.split()[-3:-1] == ["cpu", str(jax.devices("cpu")[0])]


@pytest.mark.parametrize(
    "name", ["interrupted", "interrupted_in_jax", "interrupted_unheard", "missing"]
)
def test_a_run_that_stops_leaves_no_old_verdict(run, name, caplog, request):
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, usual))
    Path("r.json").write_text('{"ok": true}')
    code, out, err = run(f"check ports:{name} --json r.json")
    assert (code, out, err.count("\n"), caplog.text) == (2, "", 1, "")
    assert ("interrupted" in err) == (name != "missing")
    assert json.loads(Path("r.json").read_text())["ok"] is False


@pytest.mark.slow
def test_the_command_starts_before_the_frameworks_load():
    """They take seconds, in which an interrupt would print a traceback."""
    code = "import sys, parity_tests.__main__; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.slow
def test_several_processes_give_the_reports_of_one(run):
    line = "check lion torch_optim.sgd torch_optim.step_lr --steps 5 --horizon 0"
    assert run(f"{line} --json one.json")[0] == run(f"{line} --json two.json --jobs 2")[0] == 0
    one, two = (json.loads(Path(x).read_text())["reports"] for x in ("one.json", "two.json"))
    assert [(x["case"], x["steps"]) for x in one] == [(x["case"], 5) for x in two]


def test_a_user_s_pair_is_not_run_in_several_processes(run):
    assert run("check ports:good --jobs 2") == (
        2,
        "",
        "optax-parity: --jobs is only for the built-in pairs\n",
    )


def test_pair_that_crashes_does_not_stop_the_others(run):
    code, out, err = run("check ports:crashes ports:built --steps 2")
    assert code == 2
    assert "could not run" in out
    assert "match" in out
    assert err == "optax-parity: ports:crashes (defaults): ZeroDivisionError: division by zero\n"


def test_progress_bar_on_a_terminal(run, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert "1/1" in run("check ports:built --steps 2")[2]


def test_list(run):
    code, out, _ = run("list")
    assert code == 0
    assert {line.split()[0] for line in out.splitlines()} >= set(load_pairs()) > {"lion", "sam"}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "required: command"),
        ("check loin", "no pair 'loin'"),
        ("check missing:pair", "No module named 'missing'"),
        ("check missing.py:pair", "no file missing.py"),
        ("check exits:pair", "cannot import exits: SystemExit"),
        ("check ports:", "my_module:my_pair"),
        ("check ports.py", "file.py:my_pair"),
        ("check ports:missing", "no attribute 'missing'"),
        ("check ports:number", "must be a parity_tests.Pair"),
        ("check ports:sgd", "ports:sgd() raised TypeError"),
        ("check --steps 0", "--steps: must be a whole number"),
        ("check --dtype int8", "--dtype: invalid choice"),
        ("check --tolerance -1", "tolerance must be"),
        ("check --device abacus", "device='abacus'"),
        ("check ports:good --plot plot.txt", "--plot needs a name that ends in"),
        ("check ports:good --json .", "it is a folder"),
        ("check ports:good --json ports.py/r.json", "cannot make the folder"),
        ("check --config typo.json --json typo.json", "would overwrite"),
    ],
)
def test_bad_input_is_one_line_and_exit_2(run, line, cause):
    Path("typo.json").write_text('{"optimizer": "lion"}')
    code, out, err = run(line)
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert cause in err


@pytest.mark.slow
def test_example_finds_its_mistake_and_mends_it(tmp_path, monkeypatch, capsys):
    examples = Path(__file__).parents[3] / "examples"
    monkeypatch.syspath_prepend(examples)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["check_your_pair.py"])
    runpy.run_path(str(examples / "check_your_pair.py"), run_name="__main__")
    first, second = capsys.readouterr().out.split("Mended:\n")
    assert "Schedule off by one" in first
    assert second.startswith("MATCH")
    assert Path("out/check_your_pair.png").is_file()
