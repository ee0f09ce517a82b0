"""A file that `record_model` wrote, of a model that has something for each part of the format."""

import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import nn

from parity_tests import record_model
from tests.checkpoints import FORMAT_1

CASES = ("seeded", "own_weights")


def path(name):
    return FORMAT_1 / "recordings" / f"{name}.safetensors"


def _make_torch(params):
    optimizer = torch.optim.AdamW(params, lr=1e-2)
    return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 8, 0.5)


def contents(name):
    with torch.random.fork_rng([]), tempfile.TemporaryDirectory() as folder:
        torch.manual_seed(0)
        model = nn.Sequential(
            *(nn.Embedding(70, 4, padding_idx=0), nn.Flatten(), nn.BatchNorm1d(12)),
            *(nn.GELU(), nn.Dropout(0.25), nn.Linear(12, 2)),
        )
        loop = dict(make_torch=_make_torch, steps=2, horizon=12)
        record_model(
            file := Path(folder, name),
            model,
            [{"ids": np.arange(15).reshape(5, 3) * 4}],
            torch_loss=lambda model, batch: model(batch["ids"]).square().mean(),
            **loop if name == "seeded" else {"own_weights": True},
        )
        return file.read_bytes()
