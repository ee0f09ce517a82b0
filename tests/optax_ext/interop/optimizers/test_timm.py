"""timm's AdamW and Lion, beyond the moves that every optimizer makes."""

from functools import partial

import optax
import pytest

import optax_ext
from benchmarks.timm_files import from_timm
from optax_ext import interop
from tests.optax_ext.interop import moves, small

pytestmark = pytest.mark.usefixtures("x64")
adamw, lion = from_timm("optim.adamw", "AdamWLegacy"), from_timm("optim.lion", "Lion")


def test_only_some_groups_may_be_cautious():
    objects = moves.trained(partial(lion, lr=0.2), second={"caution": True})
    run = interop.to_optax(*objects, like=small.like(), trial=False)
    assert small.drift(run, *objects, None, range(4, 12)) < 1e-12


@pytest.mark.slow
def test_a_chain_of_the_pieces_moves_only_to_a_cautious_optimizer():
    direction = optax_ext.cautious(optax.scale_by_adam())
    tx = optax.chain(direction, optax.add_decayed_weights(0.01), optax.scale_by_learning_rate(0.1))
    _, params, state = moves.native(tx)
    cautious, plain = (moves.trained(partial(adamw, lr=0.1, caution=x), 0) for x in (True, False))
    interop.to_torch(params, state, *cautious, tx=tx)
    assert cautious[1].state[cautious[0].bias]["exp_avg"].tolist() == state[0].mu["bias"].tolist()
    text = small.refusal(lambda: interop.to_torch(params, state, *plain, tx=tx), *plain)
    assert "differ in formula" in text


def test_clipping_is_refused():
    objects = moves.trained(partial(adamw, caution=True, clipping_threshold=1.0))
    text = small.refusal(lambda: interop.to_optax(*objects), *objects)
    assert "clipping_threshold has no twin" in text
