import re
import runpy
import sys

import pytest

from tests.examples.conftest import EXAMPLES

pytestmark = pytest.mark.real_compiler

SCRIPTS = ["train_digits", "train_cnn", "train_lm"]


@pytest.mark.slow
def test_six_optimizers_learn_the_digits_in_both_frameworks(run, tmp_path):
    rows = re.findall(r"^(\w+) +([\d.]+)% +([\d.]+)% +(\S+)$", run("train_digits"), re.M)
    names = [name for name, *_ in rows]
    assert names == ["lion", "prodigy", "adafactor_bv", "xadam", "sophia_g", "sam_adamw"]
    for name, flax, torch, gap in rows:
        assert min(float(flax), float(torch)) >= 95, name
        # A sign, a clip, Prodigy's d and bfloat16 momentum each magnify float32 rounding.
        assert float(gap) < (1e-4 if name in ("xadam", "sam_adamw") else 0.05), name
    assert (tmp_path / "out/digits.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_convolutional_network_learns(run):
    # It is tested with its running statistics, so this fails if they are not kept.
    accuracy = re.search(r"accuracy: ([\d.]+)%", run("train_cnn", "--steps", 120))
    assert float(accuracy[1]) >= 93


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["train_digits", "Lion", "tiger"], "sam_adamw, adamw, adamw_scale, sophia, got 'tiger'"),
        (["train_digits", "--steps", "0"], "--steps: must be in [1,"),
        (["train_digits", "--plot", "a.txt"], "--plot must be a .png"),
        (["train_cnn", "--rho", "nan"], "--rho: must be in [0, inf), got nan"),
        (["train_cnn", "--steps", "many"], "invalid int value: 'many'"),
    ],
)
def test_bad_input_is_one_line(refusal, tmp_path, args, cause):
    assert cause in refusal(*args)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", SCRIPTS)
def test_help(run, capsys, name):
    with pytest.raises(SystemExit, match="0"):
        run(name, "--help")
    assert "--seed" in capsys.readouterr().out


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_missing_extra_is_one_line(example, monkeypatch, capsys, name):
    example(name)
    monkeypatch.setitem(sys.modules, "flax", None)
    with pytest.raises(SystemExit, match="2"):
        runpy.run_path(str(EXAMPLES / f"{name}.py"))
    (line,) = capsys.readouterr().err.splitlines()
    assert line.endswith("needs flax: pip install 'optax-ext[examples]'")
