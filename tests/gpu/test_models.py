"""The model checker and the newer kinds of move, with both frameworks on the GPU."""

import jax
import pytest
import transformers

import optax_ext
from benchmarks.optimizer_table import TABLE
from optax_ext import interop
from parity_tests import compare_models
from tests.optax_ext.interop import scanned, small
from tests.optax_ext.interop.network import error
from tests.optax_ext.interop.trainer import trainers
from tests.optax_ext.mapping.test_stacks import muon_and_adamw
from tests.parity_tests.model.ports import cnn, llama, recurrent, transformer

PORTS = {
    "cnn": (cnn.nnx_port, "padding", "conv1"),
    "scanned": (transformer.scanned_port, "norm eps", "norm"),
    "llama": (llama.equinox_port, "base", "layers.0.attn"),
    "recurrent": (recurrent.linen_port, None, None),
}


def compared(arguments):
    return compare_models(**arguments | {"torch_model": arguments["torch_model"].cuda()})


@pytest.mark.parametrize("name", PORTS)
def test_a_right_port_passes_with_a_note_on_precision(name):
    report = compared(PORTS[name][0]())
    assert report.ok, str(report)
    assert report.device["torch"] == "cuda:0"
    assert "precision" in str(report)


@pytest.mark.parametrize("name", [name for name in PORTS if PORTS[name][1]])
def test_a_planted_fault_is_found_with_its_cause(name):
    port, fault, module = PORTS[name]
    (finding,) = compared(port(fault)).findings
    assert (finding.module, bool(finding.cause)) == (module, True)


def on_host(model):
    return {name: x.numpy(force=True).copy() for name, x in model.named_parameters()}


def test_a_stacked_run_of_two_optimizers_is_saved_goes_on_and_comes_back(x64, device, tmp_path):
    models = [scanned.TorchNet(seed).to(device) for seed in (0, 1)]
    (stayed, schedulers), (back, back_schedulers) = map(muon_and_adamw, models)

    def train(steps):
        for step in steps:
            for param in models[0].parameters():
                param.grad = small.gradient(param.detach(), step)
            for each in (*stayed, *schedulers):
                each.step()

    train(range(3))
    like, start, stack = scanned.abstract()[1], on_host(models[0]), scanned.STACK
    interop.to_optax(models[0], stayed, scheduler=schedulers, like=like, stack=stack).save(tmp_path)
    run = optax_ext.load_run(tmp_path, like)
    assert {x.device for x in jax.tree.leaves((run.params, run.opt_state))} == {jax.devices()[0]}
    train(range(3, 9))
    params, state = small.go_on(run, range(3, 9))
    interop.to_torch(
        params, state, models[1], back, scheduler=back_schedulers, stack=stack, tx=run.tx
    )
    assert (
        error(on_host(models[1]), on_host(models[0]), start) < TABLE["torch_optim.muon"].tolerance
    )


def test_a_trainers_folder_gives_the_same_run_as_the_trainer(device, tmp_path):
    args = trainers.arguments(tmp_path, use_cpu=device == "cpu")
    trainer = transformers.Trainer(trainers.llama(), args, train_dataset=trainers.DATA)
    trainer.train()
    assert trainer.model.device.type == device
    trainers.assert_same(*map(interop.from_trainer, (tmp_path / "checkpoint-8", trainer)))
