"""Tiny models under the real Trainer, and a measure of how well a moved run follows it."""

import warnings
import zlib

import jax
import numpy as np
import optax
import pytest
import torch

pytest.importorskip("accelerate")
transformers = pytest.importorskip("transformers")
with warnings.catch_warnings():  # The Trainer imports PEFT, which frowns on `make test-ports`.
    warnings.filterwarnings("ignore", "Support for Transformers")
    Trainer = transformers.Trainer

SIZES = dict(vocab_size=23, hidden_size=16, intermediate_size=24, num_hidden_layers=2)
SIZES |= dict(num_attention_heads=4, num_key_value_heads=2, initializer_range=0.2)
RECIPE = dict(learning_rate=1e-2, lr_scheduler_type="cosine", warmup_steps=2, weight_decay=0.1)
RECIPE |= dict(max_grad_norm=0.5, per_device_train_batch_size=2, gradient_accumulation_steps=2)
RECIPE |= dict(max_steps=8, save_steps=4, logging_steps=1, use_cpu=True, disable_tqdm=True)
TOKENS = torch.tensor(np.random.default_rng(0).integers(23, size=(28, 9)))
DATA = [{"input_ids": row, "labels": row} for row in TOKENS]


def llama(**options):
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES | options))


def arguments(folder, **options):
    return transformers.TrainingArguments(str(folder), **RECIPE | options)


class Recorder(Trainer):
    """Keeps each step's batches, its loss, and its gradients as they were before clipping."""

    def __init__(self, model, args, **options):
        super().__init__(model, args, **{"train_dataset": DATA} | options)
        self.batches, self.losses, self.grads = {}, {}, {}

    def training_step(self, model, inputs, *args):
        step, loss = self.state.global_step, super().training_step(model, inputs, *args)
        scale = self.accelerator.scaler.get_scale() if self.accelerator.scaler else 1
        self.batches.setdefault(step, []).append(inputs["input_ids"].numpy())
        self.losses[step] = self.losses.get(step, 0) + loss.item()
        self.grads[step] = {
            name: np.zeros(x.shape) if x.grad is None else x.grad.double().numpy() / scale
            for name, x in self.model.named_parameters()
        }
        return loss


def trained(model, args, **options):
    trainer = Recorder(model, args, **options)
    trainer.train()
    return trainer


def callback(event, function):
    """Calls `function(step)` at each such event."""
    method = {event: lambda self, args, state, control, **_: function(state.global_step)}
    return type("Callback", (transformers.TrainerCallback,), method)()


def error(run, trainer, start):
    """Give a run the Trainer's gradients from a step on. The worst leaf's share of its travel."""
    params, state, update = run.params, run.opt_state, jax.jit(run.tx.update)
    for step in range(start, trainer.state.global_step):
        grads = {name: trainer.grads[step][name].astype(x.dtype) for name, x in params.items()}
        updates, state = update(grads, state, params)
        params = optax.apply_updates(params, updates)
    ends = {name: x.detach().numpy() for name, x in trainer.model.named_parameters()}
    assert any((ends[name] != run.params[name]).any() for name in params)
    norm = np.linalg.norm
    return max(
        norm(x - ends[k]) / (norm(run.params[k] - ends[k]) + 1e-30) for k, x in params.items()
    )


def digest(run):
    """Of each weight together with its next update, whatever the leaves are called."""
    updates, _ = jax.jit(run.tx.update)(run.params, run.opt_state, run.params)
    return sorted(zlib.crc32(np.stack([x, updates[k]]).tobytes()) for k, x in run.params.items())


def assert_same(run, other):
    assert repr(run) == repr(other)
    trees = [(x.params, x.opt_state, x.buffers, x.step) for x in (run, other)]
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), *trees)
