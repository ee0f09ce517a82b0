"""The recordings that a release wrote still give their verdicts and their causes."""

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

from optax_ext import torch_optim
from parity_tests import compare_recording
from tests.checkpoints import recordings


class Port(nnx.Module):
    def __init__(self, epsilon=1e-5, momentum=0.9, approximate=False, rate=0.25, pads=True):
        rngs, self.approximate, self.pads = nnx.Rngs(0), approximate, pads
        self.embed, self.head = nnx.Embed(70, 4, rngs=rngs), nnx.Linear(12, 2, rngs=rngs)
        self.norm = nnx.BatchNorm(12, epsilon=epsilon, momentum=momentum, rngs=rngs)
        self.drop = nnx.Dropout(rate, rngs=rngs)

    def loss(self, batch):
        x = self.embed(batch["ids"]) * ((batch["ids"] != 0)[..., None] if self.pads else 1)
        x = jax.nn.gelu(self.norm(x.reshape(len(x), -1)), self.approximate)
        return jnp.square(self.head(self.drop(x))).mean()


def check(name="seeded", tx=None, float64=True, **options):
    rename = {"0": "embed", "2": "norm", "5": "head"}
    others = dict(jax_loss=Port.loss, rename=rename, tx=tx, float64=float64)
    return compare_recording(recordings.path(name), Port(**options), **others)


@pytest.mark.parametrize("name", recordings.CASES)
def test_the_right_port_passes(name):
    report = check(name)
    assert report.ok, report
    assert report.max_error < 1e-12


@pytest.mark.parametrize(
    ("fault", "module", "words"),
    [
        ({"epsilon": 1e-3}, "2", "eps=0.001 in place of 1e-05"),
        ({"momentum": 0.99}, "2", "write 0.9 for 0.99"),
        ({"approximate": True}, "3", "the tanh approximation"),
        ({"rate": 0.5}, "4", "PyTorch's rate is 0.25"),
        ({"pads": False}, "0", "without padding_idx=0"),
    ],
)
def test_a_fault_gets_its_cause(fault, module, words):
    (finding,) = check(**fault).findings
    assert finding.module == module
    assert words in finding.cause


@pytest.mark.slow
def test_the_optimizer_is_checked():
    rate = optax.exponential_decay(1e-2, 8, 0.5, staircase=True)
    report = check(tx=torch_optim.adamw(rate))
    assert (report.ok, len(report.update_errors)) == (True, 2)
    (finding,) = check(tx=torch_optim.adamw(1e-2)).findings
    assert (finding.kind, finding.step) == ("Schedule", 9)


@pytest.mark.slow
def test_the_runs_as_trained_are_checked():
    assert check(float64=False).ok
    assert [x.module for x in check(float64=False, epsilon=0.1).findings] == ["2"]
