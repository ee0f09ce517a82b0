"""Transformers' Adafactor at its own rate, where PyTorch's groups have none."""

from types import SimpleNamespace

import pytest
import transformers

from optax_ext import interop
from tests.optax_ext.interop import network as net

NO_SCHEDULER = SimpleNamespace(step=lambda: None)


@pytest.mark.parametrize("warmup_init", [False, True])
@pytest.mark.slow
def test_a_run_with_no_rate_goes_on_and_comes_back(warmup_init, x64):
    def make(seed):
        model = net.TorchNet(seed)
        groups = net.two_groups(model, weight_decay=0.0)
        return model, transformers.Adafactor(groups, weight_decay=0.1, warmup_init=warmup_init)

    stayed, back = make(0), make(1)
    net.train_torch(*stayed, NO_SCHEDULER, range(5))
    start, run = (
        net.weights(stayed[0]),
        interop.to_optax(*stayed, like=net.abstract()[1], trial=warmup_init),
    )
    assert "adafactor(None" in str(run)
    params, state = net.train_flax(run.tx, run.params, run.opt_state, range(5, 10))
    interop.to_torch(params, state, *back, tx=run.tx, trial=warmup_init)
    net.train_torch(*stayed, NO_SCHEDULER, range(5, 15))
    net.train_torch(*back, NO_SCHEDULER, range(10, 15))
    assert net.error(net.weights(back[0]), net.weights(stayed[0]), start) <= 1e-9
