"""8-bit state against torchao itself, code by code."""

import jax
import numpy as np
import optax
import pytest
import torch

from optax_ext import torch_optim
from optax_ext._core import _blocks, _quantization
from parity_tests.pairs import load_pairs
from parity_tests.suite.ours import assert_ok

torchao_optim = pytest.importorskip("torchao.optim")

PAIRS = {name: pair for name, pair in load_pairs().items() if name.startswith("torchao.")}
CASES = [(pair, case) for pair in PAIRS.values() for case in pair.cases]
EPS = np.finfo(np.float32).eps
B1, B2, RATE = 0.9, 0.999, 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(("pair", "case"), CASES[1:], ids=[x.description for _, x in CASES[1:]])
def test_every_case_but_the_first(pair, case):
    assert_ok(pair.compare(case, steps=30, horizon=0))


def steps_from_equal_state(shape, steps):
    """Yield both sides after each step, with the moments that were rounded, in float64."""
    rng = np.random.default_rng(0)
    sizes = 10 ** rng.uniform(-3, 0, shape)
    param = torch.nn.Parameter(torch.tensor(rng.normal(0, 0.02, shape), dtype=torch.float32))
    optimizer = torchao_optim.AdamW8bit([param])
    tx = torch_optim.adamw(state_dtype="8bit", like_torchao=True)
    state, update = tx.init(np.zeros(shape, np.float32)), jax.jit(tx.update)
    old = {"exp_avg": 0.0, "exp_avg_sq": 0.0}
    for _ in range(steps):
        before, grad = param.detach().numpy().copy(), np.float32(sizes * rng.normal(0.3, 1, shape))
        param.grad = torch.tensor(grad)
        with torch.compiler.set_stance("force_eager"):
            optimizer.step()
        updates, state = update(grad, state, before)
        slots, g = optimizer.state[param], grad.astype(float)
        moments = [
            (slots["exp_avg"], state.mu, B1 * old["exp_avg"] + (1 - B1) * g),
            (slots["exp_avg_sq"], state.nu, B2 * old["exp_avg_sq"] + (1 - B2) * g * g),
        ]
        yield before, param.detach().numpy(), optax.apply_updates(before, updates), moments
        old = {key: slots[key].dequantize().double().numpy() for key in old}
        mu, nu = (
            ours._make([x.codes.numpy().copy(), x.scale.numpy().reshape(ours.scales.shape).copy()])
            for x, ours, _ in moments
        )
        state = state._replace(mu=mu, nu=nu)


@pytest.mark.real_compiler
@pytest.mark.parametrize(
    ("shape", "steps"), [((160, 96), 10), pytest.param((640, 400), 40, marks=pytest.mark.slow)]
)
def test_one_step_gives_the_weights_and_all_codes_but_those_on_a_boundary(shape, steps):
    ties, codes, farthest, worst = 0, 0, 0.0, 0.0
    for n, (before, theirs, ours, moments) in enumerate(steps_from_equal_state(shape, steps), 1):
        # torchao rounds β₂ⁿ to float32 before it takes that from 1.
        step = np.maximum(np.abs(theirs - before), RATE)
        allowed = (
            2 * EPS * np.abs(before) + EPS * (4 + 1 / (1 - B2**n) / 2 + 1 / (1 - B2) / 8) * step
        )
        assert (np.abs(ours - theirs) <= allowed).all()
        worst = max(worst, np.linalg.norm(ours - theirs) / np.linalg.norm(theirs - before))
        for slot, own, exact in moments:
            scales, table = slot.scale.numpy(), slot.qmap.double().numpy()
            np.testing.assert_allclose(np.ravel(own.scales), scales, rtol=8 * EPS)
            one, other = slot.codes.numpy().astype(int).ravel(), np.ravel(own.codes).astype(int)
            (at,) = np.nonzero(one != other)
            assert (np.abs(one - other)[at] == 1).all()
            boundaries = (table[one[at]] + table[other[at]]) / 2
            distances = np.abs(exact.ravel()[at] / scales[at // 256] - boundaries)
            # In a first moment two terms may cancel, and leave the rounding of the block's largest.
            units = EPS * (1 if slot.signed else boundaries)
            farthest = np.max(distances / units, initial=farthest)
            ties, codes = ties + len(at), codes + one.size
    print(f"{ties} of {codes} codes differ, within {farthest:.1f} roundings; weights {worst:.1e}")
    assert farthest <= 4
    assert ties <= 2e-5 * codes


@pytest.fixture
def retraced():
    """Quantising is traced once for each shape, which would hide a planted error, or keep it."""
    functions = _quantization._values, _quantization._coded, _blocks.block_max
    for function in functions:
        function.clear_cache()
    yield
    for function in functions:
        function.clear_cache()


def assert_caught():
    report = PAIRS["torchao.adamw8bit"].compare(CASES[0][1], steps=5, leaves={"tall": (80, 64)})
    assert report.first_bad_step == 2  # The first that reads what was stored.
    assert [finding.kind for finding in report.findings] == ["8-bit state"]
    assert "table of codes, the size of a block" in report.hints[0]


@pytest.mark.usefixtures("retraced")
def test_one_wrong_value_in_the_table_of_codes_is_caught(monkeypatch):
    def decode(codes, signed, right=_quantization.decode):
        return right(codes + (codes == 200), signed)

    monkeypatch.setattr(_quantization, "decode", decode)
    assert_caught()


@pytest.mark.slow
@pytest.mark.usefixtures("retraced")
@pytest.mark.parametrize("size", [128, 512])
def test_a_wrong_size_of_block_is_caught(size, monkeypatch):
    monkeypatch.setattr(_blocks, "BLOCK", size)
    assert_caught()


@pytest.mark.slow
@pytest.mark.usefixtures("retraced")
def test_codes_that_are_often_off_by_one_are_not_taken_for_ties(monkeypatch):
    def encode(x, signed, right=_quantization.encode):
        return right(x * 0.999, signed)

    monkeypatch.setattr(_quantization, "encode", encode)
    assert_caught()
