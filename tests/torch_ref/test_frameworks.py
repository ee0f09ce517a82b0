"""Every optimizer under the Hugging Face Trainer, Lightning and `torch.compile`.

Each run is compared with a plain loop. SAM's recipes are taken from the docs.
"""

import re
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_ref
from tests.torch_ref.problem import (
    OPTIMIZERS,
    assert_equal,
    assert_same_path,
    bowl,
    make_params,
    params_of,
    pattern,
)

pytestmark = pytest.mark.slow

STEPS, MICRO_BATCHES, BATCH = 6, 4, 2
SCHEDULE = dict(lr_scheduler="cosine", warmup_steps=1, total_steps=STEPS + 2)
ROWS = STEPS * MICRO_BATCHES * BATCH
DATA = [{"x": x, "labels": x[:3].sin()} for x in pattern((ROWS, 5), 3)]
every_optimizer = pytest.mark.parametrize("name", OPTIMIZERS)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = make_params(shapes=[(5, 4), (4, 3), (3,)])

    def forward(self, x, labels):
        return {"loss": F.mse_loss(torch.tanh(x @ self.a) @ self.b + self.c, labels)}


def loss_of(model, batch):
    return model(**batch)["loss"]


def loader(rows=DATA):
    return torch.utils.data.DataLoader(rows, batch_size=BATCH)


def weights(model):
    return [param.detach().clone() for param in model.parameters()]


def refresh(optimizer):
    if hasattr(optimizer, "update_hessian"):
        optimizer.update_hessian()


def plain_loop(name, micro_batches=MICRO_BATCHES, schedule=SCHEDULE):
    model = Model()
    optimizer = OPTIMIZERS[name](model.parameters())
    base = getattr(optimizer, "base_optimizer", optimizer)
    scheduler, batches = torch_ref.get_scheduler(base, schedule), iter(loader())
    for _ in range(STEPS):
        sums = [torch.zeros_like(param) for param in model.parameters()]
        for _ in range(micro_batches):
            batch = next(batches)
            model.zero_grad()
            (loss_of(model, batch) / micro_batches).backward()
            if optimizer is not base:
                optimizer.first_step(zero_grad=True)
                (loss_of(model, batch) / micro_batches).backward()
                optimizer.restore()
            sums = [total + p.grad for total, p in zip(sums, model.parameters(), strict=True)]
        for param, total in zip(model.parameters(), sums, strict=True):
            param.grad = total
        refresh(base)
        base.step()
        scheduler.step()
    return weights(model)


def from_the_docs(name):
    page = (Path(__file__).parents[2] / "docs" / "train" / "trainers.md").read_text(
        encoding="utf-8"
    )
    (block,) = (x for x in re.findall(r"^```python\n(.*?)^```", page, re.S | re.M) if name in x)
    namespace = {"__name__": __name__}
    exec(block, namespace)
    return namespace[name]


@pytest.fixture
def trainer_run(tmp_path, monkeypatch):
    """A function that trains a new model under the Trainer, and returns its weights."""
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    import transformers

    def run(name, resume_at=None, use_recipe=True):
        model, kind = Model(), transformers.Trainer
        optimizer = OPTIMIZERS[name](model.parameters())
        if isinstance(optimizer, torch_ref.SAM) and use_recipe:
            kind = partial(from_the_docs("SAMTrainer"), sam=optimizer)
            optimizer = optimizer.base_optimizer

        class Refresh(transformers.TrainerCallback):
            def on_pre_optimizer_step(self, *args, **kwargs):
                refresh(optimizer)

        arguments = transformers.TrainingArguments(
            tmp_path,
            max_steps=STEPS,
            per_device_train_batch_size=BATCH,
            gradient_accumulation_steps=MICRO_BATCHES,
            train_sampling_strategy="sequential",
            max_grad_norm=0.0,
            save_steps=STEPS // 2,
            use_cpu=True,
            report_to="none",
            logging_strategy="no",
            disable_tqdm=True,
        )
        optimizers = optimizer, torch_ref.get_scheduler(optimizer, SCHEDULE)
        trainer = kind(
            model, arguments, train_dataset=DATA, optimizers=optimizers, callbacks=[Refresh()]
        )
        trainer.train(resume_at and str(tmp_path / f"checkpoint-{resume_at}"))
        return weights(model)

    return run


@every_optimizer
def test_the_trainer_accumulates_and_resumes(name, trainer_run):
    whole = trainer_run(name)
    assert_same_path(whole, plain_loop(name), weights(Model()))
    assert_equal(trainer_run(name, resume_at=STEPS // 2), whole)


def test_sam_tells_the_trainer_s_user_what_to_do(trainer_run):
    with pytest.raises(TypeError, match=r"Trainer.*sam.base_optimizer.*sam.accumulate\(closure\)"):
        trainer_run("sam", use_recipe=False)


def under_lightning(test):
    for text in ("GPU available", ".*does not have many workers", ".*LeafSpec"):
        test = pytest.mark.filterwarnings(f"ignore:{text}")(test)
    return test


@pytest.fixture
def lightning_run(tmp_path):
    """The same under Lightning. An epoch is half of the steps, and ends in a checkpoint."""
    import lightning

    class Automatic(lightning.LightningModule):
        def __init__(self, model, optimizer):
            super().__init__()
            self.model, self.optimizer = model, optimizer

        def configure_optimizers(self):
            scheduler = torch_ref.get_scheduler(self.optimizer, SCHEDULE)
            return [self.optimizer], [{"scheduler": scheduler, "interval": "step"}]

        def training_step(self, batch, index):
            return loss_of(self.model, batch)

    class Refresh(lightning.Callback):
        def on_before_optimizer_step(self, trainer, module, optimizer):
            refresh(optimizer)

    def run(name, epochs=range(2), micro_batches=MICRO_BATCHES, use_recipe=True, model=None):
        model, path = model or Model(), tmp_path / "last.ckpt"
        optimizer = OPTIMIZERS[name](model.parameters())
        module = Automatic(model, optimizer)
        if isinstance(optimizer, torch_ref.SAM) and use_recipe:
            module = from_the_docs("SAMModule")(model, loss_of, optimizer, micro_batches)
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_epochs=epochs.stop,
            accumulate_grad_batches=micro_batches if module.automatic_optimization else 1,
            reload_dataloaders_every_n_epochs=1,
            callbacks=[Refresh()],
            default_root_dir=tmp_path,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        rows = STEPS // 2 * micro_batches * BATCH
        module.train_dataloader = lambda: loader(DATA[trainer.current_epoch * rows :][:rows])
        trainer.fit(module, ckpt_path=path if epochs.start else None, weights_only=True)
        trainer.save_checkpoint(path)
        return weights(model)

    return run


@under_lightning
@every_optimizer
def test_lightning_accumulates_and_resumes(name, lightning_run):
    whole = lightning_run(name)
    schedule = {} if name.startswith("sam") else SCHEDULE  # SAM's recipe has no scheduler.
    assert_same_path(whole, plain_loop(name, schedule=schedule), weights(Model()))
    lightning_run(name, epochs=range(1))
    assert_equal(lightning_run(name, epochs=range(1, 2)), whole)


@under_lightning
def test_sam_takes_lightning_s_closure_without_accumulation(lightning_run):
    run, model = partial(lightning_run, "sam", micro_batches=1, use_recipe=False), Model()
    model.a.grad = torch.ones_like(model.a)  # Left over, and no first pass.
    whole = run(model=model)
    assert_same_path(whole, plain_loop("sam", micro_batches=1), weights(Model()))
    run(epochs=range(1))
    assert_equal(run(epochs=range(1, 2)), whole)


@under_lightning
@pytest.mark.parametrize("micro_batches", [2, 4])
def test_sam_refuses_lightning_s_accumulation(lightning_run, micro_batches):
    model = Model()
    with pytest.raises(RuntimeError, match=rf"batches={micro_batches}.*sam.accumulate\(closure\)"):
        lightning_run("sam", micro_batches=micro_batches, use_recipe=False, model=model)
    assert_equal(weights(model), weights(Model()))


COMPILED = OPTIMIZERS | {
    "xadam_radam": partial(
        torch_ref.XAdam, lr=0.02, t_total=7.5, warmup=0.2, schedule="warmup_cosine", with_radam=True
    ),
    "lion_foreach": partial(OPTIMIZERS["lion"], foreach=True),
    "prodigy_foreach": partial(OPTIMIZERS["prodigy"], foreach=True),
    "prodigy_late": torch_ref.Prodigy,  # Its d stays at d0 for the first steps.
    "prodigy_corrected": partial(torch_ref.Prodigy, d0=0.01, use_bias_correction=True),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit.script_method:DeprecationWarning")
@pytest.mark.parametrize(
    ("name", "backend"), [*((name, "aot_eager") for name in COMPILED), ("xadam", "inductor")]
)
def test_a_compiled_step_equals_the_plain_one_and_stops_compiling(name, backend):
    def run(wrap):
        optimizer = COMPILED[name](make_params(shapes=[(5, 4), (7,)]))
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        step = wrap(optimizer.step)
        for t in range(10):
            # A closure that makes the gradients would itself be compiled for each `t`.
            grads = [(param, bowl(param, t)) for param in params_of(optimizer)]

            def backward(grads=grads):
                for param, grad in grads:
                    param.grad = grad + 0.5 * param.detach()

            backward()
            refresh(optimizer)
            # The second step finds the state made, and learns that the rate changes.
            with torch.compiler.set_stance("fail_on_recompile" if t > 1 else "default"):
                step(backward) if isinstance(optimizer, torch_ref.SAM) else step()
            scheduler.step()
        return params_of(optimizer)

    torch.compiler.reset()
    compiled = run(partial(torch.compile, backend=backend))
    assert_same_path(compiled, run(lambda step: step), make_params(shapes=[(5, 4), (7,)]))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script_method:DeprecationWarning")
@pytest.mark.parametrize(
    ("name", "backend", "dtype"),
    [
        *((name, "aot_eager", torch.bfloat16) for name in OPTIMIZERS if "sam" not in name),
        ("lion", "aot_eager", torch.float16),
        ("lion", "inductor", torch.bfloat16),
    ],
    ids=str,
)
def test_a_compiled_step_rounds_alike_and_stops_compiling(name, backend, dtype):
    def run(wrap):
        param = make_params(dtype)[0]
        param.data += 3  # No step then halves a weight, so its update needs no rounding.
        step = wrap(OPTIMIZERS[name]([param]).step)
        for t in range(6):
            param.grad = bowl(param, t)
            with torch.compiler.set_stance("fail_on_recompile" if t > 1 else "default"):
                step()
        return param

    torch.compiler.reset()
    assert_equal(run(partial(torch.compile, backend=backend)), run(lambda step: step))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "name",
    [
        name
        for name in OPTIMIZERS
        if not name.startswith(("xadam", "prodigy", "sam", "sched", "soap"))
    ],
)
def test_a_step_that_reads_nothing_back_is_one_graph(name, dtype):
    optimizer = OPTIMIZERS[name](make_params(dtype, shapes=[(5, 4), (7,)]))
    for param in params_of(optimizer):
        param.grad = bowl(param, 0)
    torch.compiler.reset()
    torch.compile(optimizer.step, backend="eager", fullgraph=True)()
    assert not torch.equal(params_of(optimizer)[0], make_params(dtype)[0])
