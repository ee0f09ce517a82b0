"""The mapping needs only a description of the tensors, which can be stored as JSON."""

import dataclasses
import json
import subprocess
import sys

import pytest
import torch
from torch import nn

from optax_ext._mapping import TensorSpec
from optax_ext.interop._describe import describe

WITHOUT_TORCH = """
import json, sys
sys.modules["torch"] = None  # Importing it now fails.
import numpy as np
from flax import nnx
from optax_ext._mapping import TensorSpec, match_model

rngs, problems = nnx.Rngs(0), []
layers = nnx.vmap(lambda rngs: nnx.Linear(2, 3, use_bias=False, rngs=rngs))(rngs.split(2))
net = nnx.Dict(embed=nnx.Embed(5, 2, rngs=rngs), layers=layers, bn=nnx.BatchNorm(3, rngs=rngs))
tensors = [TensorSpec(**x) for x in json.load(sys.stdin)]
trees = nnx.state(net, nnx.Param, nnx.BatchStat)
found = match_model(tensors, *trees, problems, rename={"norm": "bn"}, stack={"layers": 0})
for x in (*found.params, *found.buffers):
    print(*x.names, *x.leaves, *(leaf.shape for leaf in x.split(np.zeros(x.shape))), *problems)
"""


def stored_description():
    layers = nn.ModuleList(nn.Linear(2, 3, bias=False) for _ in range(2))
    model = nn.ModuleDict(dict(embed=nn.Embedding(5, 2), layers=layers, norm=nn.BatchNorm1d(3)))
    model["head"] = nn.Linear(2, 5, bias=False)
    model.head.weight = model.embed.weight
    return json.dumps([dataclasses.asdict(x) for x in describe(model)]), model


def test_a_description_survives_json():
    text, model = stored_description()
    assert [vars(TensorSpec(**x)) for x in json.loads(text)] == list(map(vars, describe(model)))


@pytest.mark.slow
def test_a_stored_description_is_matched_where_torch_cannot_be_imported():
    command, (text, _) = [sys.executable, "-c", WITHOUT_TORCH], stored_description()
    result = subprocess.run(command, input=text, capture_output=True, text=True, timeout=300)
    assert result.stdout.splitlines() == [
        "embed.weight head.weight embed.embedding (5, 2)",
        "layers.0.weight layers.kernel.0 (2, 3)",
        "layers.1.weight layers.kernel.1 (2, 3)",
        "norm.weight bn.scale (3,)",
        "norm.bias bn.bias (3,)",
        "norm.running_mean bn.mean (3,)",
        "norm.running_var bn.var (3,)",
    ], result.stderr


def test_a_norm_is_run_without_changing_it():
    class CountingNorm(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.calls = nn.Parameter(torch.ones(3)), nn.Buffer(torch.zeros(()))

        def forward(self, x):
            self.calls += 1
            return x * (1 + self.weight)

    norm = CountingNorm()
    assert next(describe(norm)).options["adds_one"]
    assert (norm.calls.item(), norm.weight.tolist()) == (0, [1, 1, 1])
