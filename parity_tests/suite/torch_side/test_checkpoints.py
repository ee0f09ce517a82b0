"""Committed checkpoints must go on loading. Never rewrite one: a new layout is a new format.

`python -m parity_tests.suite.torch_side.test_checkpoints` writes those that are missing.
"""

from pathlib import Path

import pytest
import torch

import torch_ref
from parity_tests.suite.torch_side.table import OPTIMIZERS, assert_same_path, make_params, train

FORMAT_1 = Path(__file__).parent / "checkpoints" / "format_1"
CONFIG = dict(optimizer="sam_adamw", lr_scheduler="cosine", warmup_steps=3, total_steps=12)


def build(name, params):
    """Return the optimizer, and a scheduler for the row that is built from a config."""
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


@pytest.mark.parametrize("name", [*OPTIMIZERS, "config"])
def test_format_1_loads_and_continues(name):
    saved = torch.load(FORMAT_1 / f"{name}.pt", weights_only=True)
    parts = build(name, [torch.nn.Parameter(p.clone()) for p in saved["params"]])
    for key, part in parts.items():
        part.load_state_dict(saved[key])
    assert_same_path(run(parts, range(5, 10)), saved["five_steps_later"], saved["params"])


if __name__ == "__main__":
    FORMAT_1.mkdir(parents=True, exist_ok=True)
    for name in [*OPTIMIZERS, "config"]:
        if not (FORMAT_1 / f"{name}.pt").exists():
            parts = build(name, make_params())
            saved = {"params": run(parts, range(5))}
            saved |= {key: part.state_dict() for key, part in parts.items()}
            saved["five_steps_later"] = run(build(name, make_params()), range(10))
            torch.save(saved, FORMAT_1 / f"{name}.pt")
