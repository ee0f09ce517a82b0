"""What Lightning, Fabric and accelerate do around a step is followed, or refused."""

from functools import partial

import accelerate
import jax
import lightning
import numpy as np
import optax
import pytest
import torch
from lightning.pytorch import callbacks
from torch import optim
from torch.optim import lr_scheduler

from optax_ext import interop
from tests.optax_ext.interop import small
from tests.optax_ext.interop.network import error, weights

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("x64"),
    pytest.mark.filterwarnings("ignore::Warning:(lightning|torch.utils._pytree)"),
]
BATCHES = 6


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = small.linear()

    def training_step(self, _):
        return sum(((p - 3) ** 2).sum() / 2 for p in self.parameters())

    def configure_optimizers(self):
        optimizer = optim.SGD(self.parameters(), 0.1, momentum=0.9)
        return [optimizer], [lr_scheduler.StepLR(optimizer, 1, 0.5)]


def fit(module, after, action, *more_callbacks, **options):
    """Train for three epochs, and give what the action returned after so many batches."""
    results = []

    def at_end(trainer, module, outputs, batch, index):
        if trainer.current_epoch * BATCHES + index + 1 == after:
            results.append(action(trainer))

    quiet = dict(enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
    own = [callbacks.LambdaCallback(on_train_batch_end=at_end), *more_callbacks]
    options = dict(max_epochs=3, accelerator="cpu", logger=False, callbacks=own, **quiet) | options
    lightning.Trainer(**options).fit(module, torch.utils.data.DataLoader(range(BATCHES)))
    return results[0]


@pytest.mark.parametrize(
    "given",
    [
        lambda trainer: (trainer.optimizers, trainer.lr_scheduler_configs),
        lambda trainer: (trainer.optimizers[0], trainer.lr_scheduler_configs[0].scheduler),
        lambda trainer: (trainer.lightning_module.optimizers(), None),
    ],
    ids=["lists", "bare", "no scheduler"],
)
@pytest.mark.parametrize("algorithm", ["norm", "value"])
def test_clipping_accumulation_and_cadence_are_taken_from_the_trainer(algorithm, given):
    def move(trainer):
        optimizer, scheduler = given(trainer)
        return interop.to_optax(module, optimizer, scheduler=scheduler), weights(module)

    module, clipping = Module(), dict(gradient_clip_val=0.5, gradient_clip_algorithm=algorithm)
    run, start = fit(module, 8, move, accumulate_grad_batches=2, **clipping)
    assert (run.step, run.accumulation_steps) == (4, 2)
    params, state = run.params, run.opt_state
    for _ in range(5):
        updates, state = run.tx.update(jax.tree.map(lambda p: p - 3, params), state, params)
        params = optax.apply_updates(params, updates)
    assert error(jax.tree.map(np.asarray, params), weights(module), start) < 1e-9


def refusal(trainer, **options):
    move = partial(interop.to_optax, trainer.lightning_module, trainer.optimizers, **options)
    return small.refusal(move)


def test_a_move_between_the_batches_of_one_step_is_refused():
    assert "only some of a step's batches" in fit(Module(), 3, refusal, accumulate_grad_batches=2)

    def step(trainer):
        return interop.to_optax(trainer.lightning_module, trainer.optimizers, trial=False).step

    assert fit(Module(), BATCHES, step, accumulate_grad_batches=4) == 2  # The last step is short.


class OwnClipping(Module):
    def configure_gradient_clipping(self, optimizer, **_):
        self.clip_gradients(optimizer, 0.1)


@pytest.mark.parametrize(
    ("module", "callback", "name"),
    [
        (OwnClipping, callbacks.Callback, "OwnClipping.configure_gradient_clipping"),
        (Module, partial(callbacks.LambdaCallback, on_after_backward=lambda *_: 0), "on_after_b"),
        (Module, partial(callbacks.GradientAccumulationScheduler, {1: 2}), "GradientAccumulation"),
    ],
)
def test_code_that_lightning_runs_around_a_step_is_refused_unless_vouched_for(
    module, callback, name
):
    def move(trainer):
        assert name in refusal(trainer)
        return interop.to_optax(trainer.lightning_module, trainer.optimizers, check_hooks=False)

    assert fit(module(), 2, move, callback()).step == 2


def test_where_no_trainer_shows_the_clipping_it_is_asked_for():
    def inner(trainer):
        options = dict(scheduler=trainer.lr_scheduler_configs, steps_per_epoch=BATCHES)
        return small.refusal(lambda: interop.to_optax(module.net, trainer.optimizers, **options))

    assert "pass max_grad_norm" in fit(module := Module(), 2, inner)
    module = Module()
    [optimizer], [scheduler] = module.configure_optimizers()
    move = partial(interop.to_optax, module, optimizer, scheduler=scheduler, steps_per_epoch=6)
    assert "pass max_grad_norm" in small.refusal(move)
    assert "clipped to a norm of 0.5" in str(move(max_grad_norm=0.5))
    assert "clipped" not in str(move(max_grad_norm=0))


def test_a_callback_of_fabric_on_the_step_is_refused():
    class Clamp:
        def on_after_optimizer_step(self, strategy, optimizer):
            optimizer.param_groups[0]["params"][0].data.clamp_(-0.1, 0.1)

    fabric, model = lightning.Fabric(accelerator="cpu", callbacks=Clamp()), small.linear()
    objects = fabric.setup(model, optim.Adam(model.parameters()))
    assert "Clamp.on_after_optimizer_step" in small.refusal(lambda: interop.to_optax(*objects))


def test_accelerates_accumulation_is_taken_and_its_steps_for_each_process_are_refused(monkeypatch):
    monkeypatch.setattr(accelerate.state.GradientState, "_shared_state", {})
    accelerator, model = (
        accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2),
        small.linear(),
    )
    optimizer = optim.Adam(model.parameters())
    *objects, scheduler = accelerator.prepare(model, optimizer, lr_scheduler.StepLR(optimizer, 9))
    move = partial(interop.to_optax, *objects, scheduler=scheduler)
    for batch in range(2):
        with accelerator.accumulate(objects[0]):
            small.train(*objects, scheduler, [batch])
        if not batch:
            assert "only some of a step's batches" in small.refusal(move)
    assert move().accumulation_steps == 2
    monkeypatch.setattr(objects[1].accelerator_state, "num_processes", 4)
    with pytest.raises(ValueError, match="4 times at each call"):
        move()
