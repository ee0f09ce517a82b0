"""Folders that `Run.save` wrote, as zip files. Between them they name every part of a run."""

import dataclasses
import io
import tempfile
import zipfile
from pathlib import Path

import jax
import numpy as np
import torch
from torch import optim
from torch.optim import lr_scheduler

import torch_ref
from optax_ext import interop
from tests.checkpoints import FORMAT_1
from tests.optax_ext.interop import small
from tests.torch_ref.problem import pattern

BEFORE, AFTER = range(6), range(6, 10)


def _model(depth):
    layers = torch.nn.ModuleList(torch.nn.Linear(3, 4, dtype=torch.float64) for _ in range(depth))
    for index, param in enumerate(layers.parameters()):
        param.data = pattern(param.shape, index)
    return torch.nn.ModuleDict({"layers": layers})


def _groups(layer, **bias):
    return [{"params": [layer.weight]}, {"params": [layer.bias], **bias}]


def _several():
    """Each stacked layer has an optimizer of its own, but for the last, which is frozen."""
    model = _model(5)
    model["head"] = _model(1).layers[0]
    a, b, c, d, _ = model.layers
    optimizers = [
        optim.Adafactor(a.parameters()),
        torch_ref.Prodigy(_groups(b, weight_decay=0.2), weight_decay=0.1, d0=0.01),
        torch_ref.XAdam(_groups(c, lr=0.02), 0.01, t_total=20, warmup=0.2),
        optim.SGD(_groups(d, weight_decay=0.0), 0.1, momentum=0.9, weight_decay=0.1),
    ]
    schedulers = [
        lr_scheduler.LambdaLR(optimizers[0], lambda step: 1 / (1 + step)),
        lr_scheduler.ReduceLROnPlateau(optimizers[1]),
        None,
        lr_scheduler.OneCycleLR(optimizers[3], 0.1, total_steps=20),
    ]
    for part, *objects in zip((a, b, c, d), optimizers, schedulers, strict=True):
        small.train(part, objects[0], None if part is b else objects[1], BEFORE)
    like = small.shapes(layers=dict(kernel=(5, 3, 4), bias=(5, 4))) | {"head": small.like(3, 4)}
    options = dict(stack={"layers": 0}, total_steps=20, steps_per_epoch=1, max_grad_norm=1.0)
    run = interop.to_optax(model, optimizers, scheduler=schedulers, like=like, **options)
    return dataclasses.replace(run, accumulation_steps=2)


def _sam_by_epoch():
    model = _model(1)
    optimizer = torch_ref.SAM(model.parameters(), optim.AdamW, lr=0.01)
    scheduler = lr_scheduler.ExponentialLR(optimizer, 0.9)
    return interop.to_optax(model, optimizer, scheduler=scheduler, steps_per_epoch=3)


def _packed():
    model = _model(3)
    optimizer = torch_ref.Prodigy(model.parameters(), d0=0.01, weight_decay=0.1)
    for layer in model.layers:
        small.train(layer, optimizer, None, BEFORE[:1])
    return interop.to_optax(model, optimizer).packed()


def _eight_bit():
    """The weight's state is quantised, in PyTorch's layout, and the bias's is bfloat16."""
    from torchao.optim import AdamW8bit

    model = small.linear(128, 32, torch.bfloat16)
    optimizer = AdamW8bit(model.parameters(), bf16_stochastic_round=True)
    with torch.compiler.set_stance("force_eager"):
        small.train(model, optimizer, None, BEFORE)
    return interop.to_optax(model, optimizer, like=small.like(128, 32))


def _unused():
    """The second layer has had no gradient."""
    model = _model(2)
    optimizer = optim.AdamW(model.parameters(), 0.01)
    small.train(model.layers[0], optimizer, None, BEFORE)
    return interop.to_optax(model, optimizer)


CASES = {
    "several": _several,
    "sam_by_epoch": _sam_by_epoch,
    "packed": _packed,
    "eight_bit": _eight_bit,
    "unused": _unused,
}


def later(run):
    """The weights after some more steps, in one vector."""
    params, _ = small.go_on(run, AFTER, grad_fn=lambda point: jax.tree.map(jax.numpy.sin, point))
    return np.concatenate([np.ravel(x).astype(float) for x in jax.tree.leaves(params)])


def path(name):
    return FORMAT_1 / "saved" / f"{name}.zip"


def contents(name):
    run, archive = CASES[name](), io.BytesIO()
    with (
        tempfile.TemporaryDirectory() as folder,
        zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as file,
    ):
        run.save(folder)
        for entry in sorted(Path(folder).rglob("*")):
            file.write(entry, Path("run", entry.relative_to(folder)))
        file.writestr("later", later(run).tobytes())
    return archive.getvalue()
