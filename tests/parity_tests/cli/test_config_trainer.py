"""optax-parity check --config, on files in the spelling of Hugging Face's Trainer."""

import sys
from pathlib import Path

import optax
import pytest

from _optax_ext_common.config import DEFAULTS
from parity_tests.__main__ import main
from parity_tests._cli import find_targets
from parity_tests._cli._config_target import config_target
from parity_tests.pairs import _trainer, huggingface

FOLDER = Path(__file__).with_name("trainer_configs")
SUMMARIES = {
    "trl_sft.yaml": "min_lr_rate 0.1, 38 steps of warm-up in 1250, each step on 8 accumulated",
    "trl_grpo.json": "peak rate of 5e-07, weight_decay 0.0, b1 0.9, b2 0.999, eps 1e-08, max_grad",
    "llama_factory_lora.yaml": "lr_scheduler_type cosine, 125 steps of warm-up in 1250",
    "t5_adafactor.toml": "the Trainer's adafactor at a peak rate of 0.001",
}
UNCLIPPED = "optim: adamw_torch\nlr_scheduler_type: cosine\nmax_steps: 9\n"
UNCLIPPED += "weight_decay: 0.1\nmax_grad_norm: 0\nlearning_rate: 5e-5\n"


@pytest.fixture
def run(capsys):
    def run(path, *flags):
        return main(["check", "--config", str(path), "--steps", "8", *flags]), *capsys.readouterr()

    return run


@pytest.fixture
def file(tmp_path):
    def file(text):
        (tmp_path / "c.yaml").write_text(text)
        return str(tmp_path / "c.yaml")

    return file


@pytest.fixture
def no_transformers(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    monkeypatch.setattr(huggingface, "NEEDS", _trainer.missing_packages())


@pytest.mark.parametrize("name", SUMMARIES)
@pytest.mark.parametrize("flags", [["--horizon", "0"], pytest.param([], marks=pytest.mark.slow)])
def test_an_ordinary_config_matches(run, name, flags):
    code, out, err = run(FOLDER / name, "--total-steps", "1250", *flags)
    assert (code, err) == (0, "")
    assert SUMMARIES[name] in out
    assert "finding" not in out


@pytest.mark.parametrize(
    ("piece", "fault"),
    [
        ("optax_ext.torch_optim.clip_grad_norm", lambda limit, **_: optax.identity()),
        (
            "optax_ext.huggingface._optimizer.trainer_decay_mask",
            lambda params: {k: "bias" not in k for k in params},
        ),
        ("_optax_ext_common.config._trainer.DEFAULTS", DEFAULTS | {"max_grad_norm": 1.5}),
    ],
)
def test_the_check_exercises_each_piece(run, monkeypatch, piece, fault):
    monkeypatch.setattr(piece, fault)
    monkeypatch.setattr("parity_tests._optimizer._diagnose.find_causes", lambda outcome: [])
    assert run(FOLDER / "trl_sft.yaml")[0] == 1


def test_rounding_at_the_start_of_a_slow_warm_up_is_no_mismatch(run, file):
    text = "learning_rate: 1e-7\nweight_decay: 0.1\nwarmup_steps: 20000\nmax_steps: 90000\n"
    assert run(file(text + "num_train_epochs: 1"), "--horizon", "0")[0] == 0


@pytest.mark.parametrize(
    ("text", "flags", "cause"),
    [
        (
            "num_train_epochs: 3\nlearning_rate: 1",
            [],
            "Give the number of optimizer steps as --total-steps",
        ),
        (UNCLIPPED, ["--total-steps", "5"], "--total-steps is 5, but max_steps is 9"),
        (
            "optimizer: sgd\ntotal_steps: 9",
            ["--total-steps", "5"],
            "9 and 5 from total_steps and --total",
        ),
        (
            "optim: paged_adamw_8bit\nlearning_rate: 1",
            [],
            "The nearest is optim='adamw_torch_8bit'",
        ),
        ("lr_scheduler_type: constant\nmax_steps: 50", [], "must give learning_rate, since TRL"),
        (UNCLIPPED + "lr: 0.1", [], "has no argument lr"),
        (UNCLIPPED + "optim_args: MOMENTUM=0.9", [], "in lower case"),
        ("finetuning_type: full\nuse_badam: true", [], "use_badam replaces"),
        ("num_train_epochs: 3\nlerning_rate: 1", [], "has no argument lerning_rate"),
        ("num_train_epochs: 3\nmax_steps: 0100", [], "max_steps is 0100"),
        ("sft: {num_train_epochs: 3, learning_rate: 1}", [], "--config FILE:sft"),
    ],
)
def test_what_cannot_be_checked_is_one_line_and_exit_2(run, file, text, flags, cause):
    code, out, err = run(file(text), *flags)
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert cause in err


@pytest.mark.parametrize("kwargs", ["''", """' {"num_cycles": "1e0"}'"""])
def test_the_schedules_options_as_text_reach_both_sides(run, file, kwargs):
    text = f"{UNCLIPPED}lr_scheduler_kwargs: {kwargs}"
    assert run(file(text), "--horizon", "0")[0] == 0


def test_what_the_trainer_itself_ignores_is_said(file, capsys):
    text = "learning_rate: 1\nlr_scheduler_type: constant\nwarmup_ratio: 0.03\noptim_args: a=1"
    config_target(file(text))
    assert "0 steps of warm-up; the Trainer ignores a in optim_args, warmup_ratio" in (
        capsys.readouterr().out
    )


@pytest.mark.parametrize(
    ("text", "side"),
    [
        (UNCLIPPED, "Trainer"),
        (UNCLIPPED.upper(), "Trainer"),
        ("optim: sgd\nlearning_rate: 1\nlr_scheduler_type: cosine\nmax_steps: 9", "Trainer"),
        ("optim: sgd\nlr_scheduler: cosine\nmax_steps: 9", "SGD"),
        ("optimizer: adamw\nlr_scheduler_type: cosine\nmax_steps: 9", "AdamW"),
    ],
)
def test_the_keys_alone_decide_the_format(file, text, side):
    assert config_target(file(text)).cases[0].description == side


def test_the_flag_gives_our_own_configs_their_length(file):
    pair = config_target(file("optimizer: sgd\nlr_scheduler: cosine"), 70)
    assert pair.settings["horizon"] == 70


def test_without_transformers_its_pairs_are_left_out_and_that_is_said(no_transformers, capsys):
    names = find_targets()
    assert "lion" in names
    assert not any("huggingface" in name for name in names)
    line = "the huggingface pairs need transformers: pip install 'optax-ext[hub]'\n"
    assert capsys.readouterr().out == f"Left out: {line}"
    assert main(["check", "huggingface.adafactor"]) == 2
    assert capsys.readouterr().err.endswith(line)


def test_without_transformers_a_trainers_config_is_not_passed(no_transformers, run):
    code, _, err = run(FOLDER / "trl_sft.yaml")
    assert code == 2
    assert "needs transformers" in err
