"""What the two sides and the command make of 8-bit state in a config."""

import json
import sys

import jax
import optax
import pytest
import torch

import optax_ext
import torch_ref
from optax_ext import huggingface
from parity_tests.__main__ import main
from parity_tests._cli import find_targets
from parity_tests.pairs import torchao as torchao_pairs

pytest.importorskip("torchao.optim")
AS_TRAINER = dict(optimizer="adamw_torch_8bit", lr_scheduler="constant")
AS_TRAINER |= dict(weight_decay=0, max_grad_norm=1)


def quantised(tx, **shapes):
    params = {name: jax.ShapeDtypeStruct(shape, "float32") for name, shape in shapes.items()}
    leaves = jax.tree.leaves_with_path(jax.eval_shape(tx.init, params))
    return {path[-1].key for path, leaf in leaves if leaf.dtype == "uint8"}


@pytest.mark.parametrize(
    ("config", "name"),
    [
        (dict(optimizer="adamw", state_dtype="8bit"), "AdamW8bit"),
        (dict(optimizer="adam", optimizer_kwargs=dict(state_dtype="8BIT")), "Adam8bit"),
        (dict(optimizer="adamw", state_dtype="8bit", optimizer_kwargs={"fused": 1}), "AdamW8bit"),
        (dict(optimizer="torchao.optim.Adam8bit"), "Adam8bit"),
        (AS_TRAINER, "AdamW8bit"),
    ],
)
def test_a_config_gives_both_sides_the_same_eight_bit_state(config, name):
    assert type(torch_ref.get_optimizer(torch.nn.Linear(2, 2), config)).__name__ == name
    tx = optax_ext.get_optimizer(config)
    assert quantised(tx, even=(64, 64), odd=(65, 65), small=(3,)) == {"even"}


@pytest.mark.parametrize("config", [AS_TRAINER, dict(optimizer="adam", state_dtype="8bit")])
def test_only_the_command_asks_for_torchaos_rounding(config, monkeypatch, tmp_path):
    asked = []
    monkeypatch.setattr(
        "optax_ext._config._factories.with_torchaos_state",
        lambda *_, like_torchao, **__: asked.append(like_torchao) or optax.sgd(1.0),
    )
    optax_ext.get_optimizer(config)
    (tmp_path / "c.json").write_text(json.dumps(config))
    find_targets([], [str(tmp_path / "c.json")])
    assert asked == [False, True]


def test_pytorch_says_that_it_lacks_eight_bit_state_for_another_optimizer():
    config = dict(optimizer="lion", state_dtype="8bit")
    assert quantised(optax_ext.get_optimizer(config), odd=(65, 65)) == {"odd"}
    with pytest.raises(ValueError, match="only Optax has 8-bit state for lion"):
        torch_ref.get_optimizer(torch.nn.Linear(2, 2), config)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        *(
            (dict(optimizer=name), "The nearest is adamw_torch_8bit")
            for name in ("adamw_8bit", "paged_adamw_8bit", "bitsandbytes.optim.AdamW8bit")
        ),
        (dict(optimizer="torchao.optim.AdamWFp8"), "low-bit state has no twin"),
        (dict(AS_TRAINER, state_dtype="bfloat16"), "state_dtype once"),
    ],
)
def test_both_sides_refuse(config, message):
    with pytest.raises(ValueError, match=message):
        optax_ext.get_optimizer(config)
    with pytest.raises(ValueError, match=message):
        torch_ref.get_optimizer(torch.nn.Linear(2, 2), config)


def test_the_trainers_twin_takes_a_mask_of_the_whole_tree_and_torchaos_options():
    args = dict(optim="adamw_torch_8bit", max_steps=9, weight_decay=1.0, learning_rate=0.5)
    params = {name: jax.numpy.ones((n, n)) for name, n in dict(a=64, b=65, c=65).items()}
    tx = huggingface.get_optimizer(args, weight_decay_mask=dict(a=True, b=False, c=True))
    updates, _ = jax.jit(tx.update)(optax.tree.zeros_like(params), tx.init(params), params)
    assert {name: float(x[0, 0]) for name, x in updates.items()} == dict(a=-0.5, b=0, c=-0.5)

    tx = huggingface.get_optimizer(args | dict(optim_args="bf16_stochastic_round=True"))
    assert type(jax.eval_shape(tx.init, params)[1]).__name__ == "StochasticRoundingState"
    for text in ("block_size=128", "bf16_stochastic_round=maybe"):
        with pytest.raises(ValueError, match="in optim_args must be"):
            huggingface.get_optimizer(args | dict(optim_args=text))


@pytest.fixture
def check(tmp_path, capsys):
    def check(text):
        (path := tmp_path / "config.yaml").write_text(text)
        return main(["check", "--config", str(path), "--steps", "8"]), "".join(capsys.readouterr())

    return check


OURS = "optimizer: adamw\nstate_dtype: 8bit\nlr_scheduler: cosine\ntotal_steps: 50\n"
TRAINERS = "optim: adamw_torch_8bit\nlr_scheduler_type: cosine\nmax_steps: 50\nwarmup_steps: 3\n"
TRAINERS += "learning_rate: 5e-5\n"


@pytest.mark.slow
@pytest.mark.parametrize("text", [OURS, TRAINERS])
def test_a_config_is_checked_against_torchao(check, text):
    code, output = check(text)
    assert code == 0, output
    assert "8bit" in output
    assert "no leaf has" not in output


def test_a_config_with_nothing_to_check_against_is_not_passed(check):
    code, output = check("optimizer: lion\nstate_dtype: 8bit")
    assert code == 2
    assert "only Optax has 8-bit state for lion" in output


@pytest.mark.slow
def test_without_torchao_what_needs_it_says_so(check, capsys, monkeypatch):
    monkeypatch.setattr(torchao_pairs, "NEEDS", "torchao: pip install torchao")
    monkeypatch.setitem(sys.modules, "torchao", None)
    assert not any("torchao" in name for name in find_targets())
    assert "Left out: the torchao pairs need torchao" in capsys.readouterr().out
    for text in (OURS, TRAINERS):
        code, output = check(text)
        assert code == 2
        assert "needs torchao" in output
    with pytest.raises(ModuleNotFoundError, match="8bit needs torchao"):
        torch_ref.get_optimizer(torch.nn.Linear(2, 2), dict(optimizer="adam", state_dtype="8bit"))
