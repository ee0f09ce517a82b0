"""optax-parity check --config."""

from pathlib import Path

import pytest

from parity_tests.__main__ import main
from parity_tests._cli._config_target import config_target

TWO = "warmup_epochs: 1\ngan:\n  g: {optimizer: sgd, lr: 0.5}\n  d: {optimizer: lion}"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Check a file with this text. Gives the exit code, stdout and stderr."""
    monkeypatch.chdir(tmp_path)

    def run(text, target="c.yaml", flags=()):
        Path("c.yaml").write_text(text, "utf-8-sig", newline="\r\n")
        return main(["check", "--config", target, "--steps", "6", *flags]), *capsys.readouterr()

    return run


@pytest.fixture
def read(tmp_path, monkeypatch, capsys):
    """The pair for a file with this text, and what the command says before it runs the pair."""
    monkeypatch.chdir(tmp_path)

    def read(text, target="c.yaml"):
        Path("c.yaml").write_text(text)
        return config_target(target), capsys.readouterr().out

    return read


@pytest.mark.parametrize(
    ("optimizer", "piece", "fault"),
    [
        ("Sophia_G", "parity_tests.pairs._common._refresh_hessian", lambda state, estimate: state),
        ("SAM_AdamW", "optax_ext._config._factories.sam", lambda base, **_: base),
        ("sgd", "optax_ext._config._factories._after", lambda clip, tx: tx),
        (
            "lion",
            "optax_ext._config._factories.decay_mask",
            lambda params: {k: p.ndim > 1 for k, p in params.items()},
        ),
    ],
)
def test_config_exercises_each_piece(run, monkeypatch, optimizer, piece, fault):
    text = f"OPTIMIZER: {optimizer}\nlearning_rate: 1e-3\nweight_decay: 0.1\nmodel: {{depth: 2}}\n"
    text += "grad_clip: 1e6"  # The usual gradients stay far below this.
    assert run(text, flags=["--horizon", "0"])[0] == 0
    monkeypatch.setattr(piece, fault)
    monkeypatch.setattr("parity_tests._optimizer._diagnose.find_causes", lambda outcome: [])
    assert run(text, flags=["--horizon", "0"])[0] == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["sgd", "muon", "adam", "adamax", "nadam", "radam", "rmsprop", "adagrad", "adadelta"]
)
def test_a_twin_matches_by_name(run, name):
    code, out, err = run(f"optimizer: {name}\nlr: 0.01\nweight_decay: 0.1")
    assert (code, err) == (0, "")
    assert f"{name} at a peak rate of 0.01" in out


@pytest.mark.parametrize(
    "text",
    [
        "optimizer: adamw\nlr: 5e-5",
        "OPT: AdamW\nBase-LR: 5E-5",
        "'optimizer ': adamw\n'learning_rate ': 5e-5",
    ],
)
def test_it_says_what_it_read(read, text):
    assert read(text)[1] == "c.yaml: adamw at a peak rate of 5e-05, lr_scheduler constant\n"


def test_an_axolotl_file_runs_once_it_has_what_the_error_asks_for(run):
    text = "base_model: m\nmicro_batch_size: 4\nnum_epochs: 1\noptimizer: adamw_torch_fused\n"
    text += "lr_scheduler: cosine\nlearning_rate: 5.0e-5\nwarmup_ratio: 0.1\nweight_decay: 0.0\n"
    flags = ["--total-steps", "1000", "--horizon", "0"]
    code, _, err = run(text, flags=flags)
    assert (code, "must also give max_grad_norm." in err) == (2, True)
    code, out, _ = run(text + "max_grad_norm: 1.0", flags=flags)
    assert (code, "max_grad_norm 1, total_steps 1000, warmup_steps 100" in out) == (0, True)


def test_the_example_config_is_followed(capsys):
    config_target(str(Path(__file__).parents[3] / "examples" / "lm.yaml"))
    assert "xadam at a peak rate of 0.005" in capsys.readouterr().out


def test_unrelated_keys_are_only_counted(read):
    _, out = read("optimizer: sgd\n" + "".join(f"key_{i}: 1\n" for i in range(700)))
    assert out.endswith("; 700 unrelated keys ignored\n")
    assert "key_" not in out


def test_a_section_can_be_named(read):
    pair, out = read(TWO, "c.yaml:gan.g")
    assert pair.cases[0].description == "SGD"
    assert "sgd at a peak rate of 0.5" in out
    assert "not checked: warmup_epochs, gan.d.optimizer" in out


def test_the_rates_are_compared_up_to_total_steps(run, read, monkeypatch):
    text = "optimizer: sgd\nlr_scheduler: cosine\nwarmup_steps: 1000\ntotal_steps: 3000"
    assert read(text)[0].settings["horizon"] == 3000
    monkeypatch.setattr(
        "optax_ext.torch_optim.cosine_annealing_lr", lambda rate, *_, **__: lambda t: rate
    )
    code, out, _ = run(text)
    assert code == 1
    assert "first differ at step 1002" in " ".join(out.split())  # Step 1001 is at the peak.


@pytest.mark.parametrize(
    ("text", "target", "cause"),
    [
        ("", "missing.yaml", "missing.yaml: No such file"),
        ("", ".", "Is a directory"),
        ("optimizer: lino", "c.yaml", "c.yaml: optimizer must be"),
        ("learning_rate: 1", "c.yaml", "names no optimizer"),
        ("optimizer: lion\nweight_decy: 0.3", "c.yaml", "not followed: weight_decy"),
        ("optimizer: {type: AdamW}", "c.yaml", "optimizer.type. Leave each out, or write it"),
        (
            "optimizer: sgd\noptimizer_kwargs: {mask: null}",
            "c.yaml",
            "weight_decay_mask in PyTorch",
        ),
        ("optimizer: sgd\nlr: 1\nlr: 2", "c.yaml", "lr is given twice"),
        ("optimizer: sgd\nwarmup_steps: 0100", "c.yaml", "warmup_steps is 0100"),
        (
            TWO,
            "c.yaml",
            "(gan.g or gan.d), pass that section alone, or to the command, --config FILE",
        ),
        (TWO, "c.yaml:gan.e", "gan has no section 'e': it has g, d"),
    ],
)
def test_a_config_that_would_not_be_followed_is_one_line_and_exit_2(run, text, target, cause):
    code, out, err = run(text, target)
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert cause in err


@pytest.mark.parametrize("target", ["c.yaml", "c.yaml:gan.g"])
def test_the_report_never_overwrites_the_config(tmp_path, monkeypatch, capsys, target):
    monkeypatch.chdir(tmp_path)
    Path("c.yaml").write_text(TWO)
    assert main(["check", "--config", target, "--json", "c.yaml"]) == 2
    assert "would overwrite" in capsys.readouterr().err
    assert Path("c.yaml").read_text() == TWO
