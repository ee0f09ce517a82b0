"""What the checker and the config readers make of 8-bit state."""

import functools
import sys

import jax
import optax
import pytest
import torch

import optax_ext
import torch_ref
from optax_ext import huggingface, torch_optim
from parity_tests import compare
from parity_tests.__main__ import main
from parity_tests._cli._targets import find_pairs
from parity_tests._optimizer import _lanes
from parity_tests.pairs import torchao as torchao_pairs

torchao_optim = pytest.importorskip("torchao.optim")
AdamW8bit = torchao_optim.AdamW8bit
adamw_8bit = functools.partial(torch_optim.adamw, state_dtype="8bit", like_torchao=True)
LEAVES = {"tall": (80, 64), "bias": (7,)}
slow = pytest.mark.slow


@slow
def test_a_twin_matches_and_is_told_of_the_leaves_that_torchao_does_not_quantise():
    report = compare(AdamW8bit, adamw_8bit())
    assert report.ok
    assert report.max_error < 1e-4
    (finding,) = report.findings
    assert finding.kind == "8-bit state"
    assert "larger leaves, of shape" in finding.evidence
    assert "no multiple of 256" in finding.evidence


@slow
@pytest.mark.parametrize("both", [False, True])
def test_torchaos_stochastic_rounding_is_looked_for_on_the_other_side(both):
    make_torch = functools.partial(torchao_optim._AdamW, lr=1e-4, bf16_stochastic_round=True)
    tx = torch_optim.adamw(1e-4)
    tx = optax_ext.stochastic_rounding(tx, jax.random.key(0)) if both else tx
    report = compare(make_torch, tx, dtype="bfloat16", steps=4, horizon=5, leaves={"w": (64,)})
    assert report.ok
    assert "steps too small for bfloat16 weights" in report.reached
    assert [hint[:23] for hint in report.hints] == ([] if both else ["Rounding: PyTorch keeps"])


@slow
def test_the_runs_would_part_if_ties_were_not_settled(monkeypatch):
    check = functools.partial(compare, AdamW8bit, adamw_8bit(), diagnose=False, steps=100)
    assert check(leaves={"wide": (256, 256)}).ok
    monkeypatch.setattr(_lanes, "settle_ties", lambda *_: None)
    assert not check(leaves={"wide": (256, 256)}).ok


@slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_twin_matches_in_narrow_dtypes(dtype):
    assert compare(AdamW8bit, adamw_8bit(), dtype=dtype, steps=40, horizon=0, leaves=LEAVES).ok


@pytest.mark.parametrize(
    ("make_torch", "tx", "leaves", "words"),
    [
        (torch.optim.AdamW, adamw_8bit(), None, "Optax keeps the state of 'tall', 'tiny' in 8"),
        *(
            pytest.param(*row, marks=slow)
            for row in [
                (AdamW8bit, optax.adamw(1e-3, weight_decay=0.01), None, "and Optax in floats"),
                (AdamW8bit, adamw_8bit(), LEAVES | {"odd": (65, 65)}, "'odd' in 8 bits, but"),
                (functools.partial(AdamW8bit, block_size=128), adamw_8bit(), LEAVES, "of 128"),
                (torchao_optim.AdamW4bit, adamw_8bit(), LEAVES, "a format that Optax lacks"),
            ]
        ),
    ],
)
def test_state_that_is_stored_otherwise_is_the_one_cause(make_torch, tx, leaves, words):
    report = compare(make_torch, tx, steps=5, leaves=leaves)
    assert report.first_bad_step == 2
    assert [finding.kind for finding in report.findings] == ["8-bit state"]
    assert words in report.hints[0]


@slow
@pytest.mark.parametrize(
    ("options", "kind"),
    [
        (dict(learning_rate=1.01e-3), "Learning rate"),
        (dict(weight_decay=0.1), "Weight decay"),
        (dict(weight_decay=0), "Weight decay"),
        (dict(eps=1e-6), "Eps"),
        (dict(b1=0.8), "Momentum"),
    ],
)
def test_another_cause_is_not_blamed_on_the_state(options, kind):
    report = compare(AdamW8bit, adamw_8bit(**options), steps=20, leaves=LEAVES)
    assert [finding.kind for finding in report.findings] == [kind]


@slow
def test_two_causes_are_both_named():
    report = compare(AdamW8bit, torch_optim.adamw(2e-3, weight_decay=0.005), steps=5)
    assert [finding.kind for finding in report.findings][:2] == ["8-bit state", "Learning rate"]


def test_small_leaves_are_said_not_to_reach_the_state():
    report = compare(AdamW8bit, adamw_8bit(), steps=3, horizon=0, leaves={"bias": (7,)})
    assert report.ok
    assert "no leaf has 4,096 weights" in report.not_reached[0]


def quantised(tx, **shapes):
    params = {name: jax.ShapeDtypeStruct(shape, "float32") for name, shape in shapes.items()}
    leaves = jax.tree.leaves_with_path(jax.eval_shape(tx.init, params))
    return {path[-1].key for path, leaf in leaves if leaf.dtype == "uint8"}


@pytest.mark.parametrize(
    ("config", "name"),
    [
        (dict(optimizer="adamw", state_dtype="8bit"), "AdamW8bit"),
        (dict(optimizer="adam", optimizer_kwargs=dict(state_dtype="8BIT")), "Adam8bit"),
        (dict(optimizer=dict(name="adamw", state_dtype="8bit", fused=True)), "AdamW8bit"),
        (dict(optimizer=dict(_component_="torchao.optim.Adam8bit")), "Adam8bit"),
        (dict(optimizer="adamw", optimizer_name="torchao.optim.AdamW8bit"), "AdamW8bit"),
    ],
)
def test_a_config_gives_both_sides_the_same_eight_bit_state(config, name):
    assert type(torch_ref.get_optimizer(torch.nn.Linear(2, 2), config)).__name__ == name
    tx = optax_ext.get_optimizer(config)
    assert quantised(tx, even=(64, 64), odd=(65, 65), small=(3,)) == {"even"}


def test_another_spelling_beside_the_other_keys_is_not_ignored():
    config = dict(optimizer="adamw", state_dtype="8-bit")
    with pytest.warns(UserWarning, match="unless it is 8bit"):
        optax_ext.get_optimizer(config)
    with pytest.warns(UserWarning, match="unless it is 8bit"):
        torch_ref.get_optimizer(torch.nn.Linear(2, 2), config)


def test_pytorch_says_that_it_lacks_eight_bit_state_for_another_optimizer():
    config = dict(optimizer="lion", state_dtype="8bit")
    assert quantised(optax_ext.get_optimizer(config), odd=(65, 65)) == {"odd"}
    with pytest.warns(UserWarning, match=r"state_dtype \(only Optax has 8-bit state for lion\)"):
        torch_ref.get_optimizer(torch.nn.Linear(2, 2), config)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        *(
            (dict(optim=name), "The nearest is adamw_torch_8bit")
            for name in ("adamw_8bit", "paged_adamw_8bit", "bitsandbytes.optim.AdamW8bit")
        ),
        (dict(optimizer="torchao.optim.AdamWFp8"), "low-bit state has no twin"),
        (dict(optimizer=dict(name="adamw_torch_8bit", state_dtype="bfloat16")), "state_dtype once"),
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


@slow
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


@slow
def test_without_torchao_what_needs_it_says_so(check, capsys, monkeypatch):
    monkeypatch.setattr(torchao_pairs, "NEEDS", "torchao: pip install torchao")
    monkeypatch.setitem(sys.modules, "torchao.optim", None)
    assert not any("torchao" in name for name in find_pairs([], []))
    assert "Left out: the torchao pairs need torchao" in capsys.readouterr().out
    for text in (OURS, TRAINERS):
        code, output = check(text)
        assert code == 2
        assert "needs torchao" in output
    with pytest.raises(ModuleNotFoundError, match="8bit needs torchao"):
        torch_ref.get_optimizer(torch.nn.Linear(2, 2), dict(optimizer="adam", state_dtype="8bit"))
