"""The `state_dict` of each optimizer in torch_ref, after five steps."""

import io

import torch

import torch_ref
from tests.checkpoints import FORMAT_1
from tests.torch_ref.problem import OPTIMIZERS, make_params, train

CASES = [*OPTIMIZERS, "config"]
CONFIG = dict(optimizer="sam_adamw", lr_scheduler="cosine", warmup_steps=3, total_steps=12)


def path(name):
    return FORMAT_1 / "torch" / f"{name}.pt"


def build(name, params):
    """Return the optimizer, and a scheduler for the case that is built from a config."""
    if name != "config":
        return {"optimizer": OPTIMIZERS[name](params)}
    optimizer = torch_ref.get_optimizer(torch.nn.ParameterList(params), CONFIG)
    return {"optimizer": optimizer, "scheduler": torch_ref.get_scheduler(optimizer, CONFIG)}


def run(parts, steps):
    for step in steps:
        params = train(parts["optimizer"], [step])
        if "scheduler" in parts:
            parts["scheduler"].step()
    return params


def contents(name):
    parts, file = build(name, make_params()), io.BytesIO()
    saved = {"params": run(parts, range(5))}
    saved |= {key: part.state_dict() for key, part in parts.items()}
    saved["five_steps_later"] = run(build(name, make_params()), range(10))
    torch.save(saved, file)
    return file.getvalue()
