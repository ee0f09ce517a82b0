"""A Llama goes from a Trainer's folder to scanned NNX, and back into a Trainer."""

import shutil

import jax
import numpy as np
import optax
import pytest
import torch
from flax import nnx

from examples._llama import Llama
from optax_ext import interop

from .trainers import Recorder, arguments, llama, trained

pytestmark = pytest.mark.slow
STACK = {"layers": 0}
# Seven steps make an epoch, so both moves are in the middle of one.
RECIPE = dict(max_steps=36, warmup_steps=8, save_steps=5, learning_rate=3e-3)
LEAVES, RETURNS = 5, 25


@pytest.fixture(scope="module")
def stayed(tmp_path_factory):
    return trained(
        llama(tie_word_embeddings=True), arguments(tmp_path_factory.mktemp("run"), **RECIPE)
    )


def moved(stayed, folder=None):
    graph, like = nnx.split(nnx.eval_shape(lambda: Llama(stayed.model.config, nnx.Rngs(0))))
    folder = folder or f"{stayed.args.output_dir}/checkpoint-{LEAVES}"
    return graph, interop.from_trainer(folder, like=like, stack=STACK)


def train(stayed, graph, params, tx, state):
    """Gives the parameters, the state and the largest gap in the loss."""

    @jax.jit
    def step(params, state, tokens):
        loss, grads = jax.value_and_grad(lambda params: nnx.merge(graph, params).loss(tokens))(
            params
        )
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    gaps = []
    for index in range(LEAVES, RETURNS):
        params, state, loss = step(params, state, np.concatenate(stayed.batches[index]))
        gaps.append(abs(float(loss) - stayed.losses[index]))
    print(f"largest gap in the loss: {np.max(gaps):.1e}")
    return params, state, np.max(gaps)


def test_it_follows_the_trainer_for_20_steps_and_goes_on_in_a_new_one(stayed, tmp_path):
    graph, run = moved(stayed)
    assert (run.step, run.accumulation_steps) == (LEAVES, 2)
    assert run.params["model"]["layers"]["mlp"]["up_proj"]["kernel"].shape == (2, 16, 24)
    assert min(x.get("grad_norm", np.inf) for x in stayed.state.log_history) > 0.5
    params, state, gap = train(stayed, graph, run.params, run.tx, run.opt_state)
    assert gap < 1e-5

    trainer = Recorder(llama(tie_word_embeddings=True), arguments(tmp_path, **RECIPE))
    back = tmp_path / "back"
    interop.to_trainer(params, state, trainer, back, stack=STACK, tx=run.tx)

    trainer = Recorder(llama(tie_word_embeddings=True), trainer.args)  # As in another process.
    trainer.train(resume_from_checkpoint=str(back))
    assert list(trainer.losses) == list(range(RETURNS, 36))
    gaps = [abs(loss - stayed.losses[step]) for step, loss in trainer.losses.items()]
    print(f"largest gap after going back: {np.max(gaps):.1e}")
    assert np.max(gaps) < 1e-5
    for step, batches in trainer.batches.items():
        np.testing.assert_array_equal(batches, stayed.batches[step])
    rates = [[x.get("learning_rate") for x in t.state.log_history[-12:]] for t in (trainer, stayed)]
    assert rates[0] == rates[1]
    assert [moved(stayed, x)[1].step for x in (back, tmp_path / "checkpoint-30")] == [RETURNS, 30]


def test_the_weights_alone_depart(stayed):
    graph, run = moved(stayed)
    assert train(stayed, graph, run.params, run.tx, run.tx.init(run.params))[2] > 1e-2


def test_it_departs_without_clipping(stayed, tmp_path):
    folder = shutil.copytree(f"{stayed.args.output_dir}/checkpoint-{LEAVES}", tmp_path / "copy")
    torch.save(arguments(tmp_path, **RECIPE, max_grad_norm=0), folder / "training_args.bin")
    graph, run = moved(stayed, folder)
    assert train(stayed, graph, run.params, run.tx, run.opt_state)[2] > 1e-2
