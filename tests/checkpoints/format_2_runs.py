"""Folders that `Run.save` wrote in format 2, as zip files."""

import io
import tempfile
import zipfile
from pathlib import Path
from unittest import mock

import jax
import numpy as np

import torch_ref
from benchmarks.timm_files import from_timm
from optax_ext import interop
from tests.checkpoints import FORMAT_2
from tests.optax_ext.interop import small

TIMM = {"timm_adamw": ("optim.adamw", "AdamWLegacy"), "timm_lion": ("optim.lion", "Lion")}
CASES = ("in_pieces", "converted", *TIMM)


def later(run):
    """The weights after some more steps, in one vector."""
    return np.concatenate([np.ravel(x) for x in jax.tree.leaves(small.go_on(run, range(3, 7))[0])])


def path(name):
    return FORMAT_2 / f"{name}.zip"


def fused(model):
    weight, bias = (x.detach().numpy() for x in (model.weight, model.bias))
    return {"both": np.concatenate([weight[:, [3, 0, 1, 5, 2, 4]].T, [1 + bias], np.ones((1, 2))])}


def contents(name):
    model, archive = small.linear(6, 2), io.BytesIO()
    if name in TIMM:
        options = dict(lr=0.01, weight_decay=0.1, caution=True, corrected_weight_decay=True)
        optimizer = from_timm(*TIMM[name])(model.parameters(), **options)
    else:
        optimizer = torch_ref.Prodigy(model.parameters(), d0=0.01)
    small.train(model, optimizer, None, range(3))
    run = interop.to_optax(model, optimizer, like=fused if name == "converted" else None)
    with (
        tempfile.TemporaryDirectory() as folder,
        zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as file,
        mock.patch("optax_ext._runs._pieces._SMALLEST", 32),  # The weight is cut along both axes.
    ):
        run.save(folder)
        for entry in sorted(Path(folder).rglob("*")):
            file.write(entry, Path("run", entry.relative_to(folder)))
        file.writestr("later", later(run).tobytes())
    return archive.getvalue()
