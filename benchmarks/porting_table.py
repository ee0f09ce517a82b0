"""How far stock Optax and the twins are from torch.optim: `python -m benchmarks.porting_table`."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import optax

from _optax_ext_common import require
from benchmarks._markdown import table
from optax_ext import torch_optim
from parity_tests import compare


@dataclass(frozen=True)
class Port:
    """A PyTorch optimizer, and the nearest that stock Optax comes when given the same numbers."""

    kind: str
    stock: optax.GradientTransformation
    cause: str = ""
    options: dict[str, Any] = field(default_factory=dict)
    scheduler: Callable[[Any, Any], Any] | None = None  # (torch, optimizer) -> scheduler or None
    twin: optax.GradientTransformation | None = None  # By default, the namesake with `options`.
    leaves: dict[str, tuple[int, ...]] | None = None


def _clip_before_each_step(torch: Any, optimizer: Any) -> None:
    def clip(*_: Any) -> None:
        torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)

    optimizer.register_step_pre_hook(clip)


PORTS = {
    "SGD": Port("SGD", optax.sgd(1e-3, momentum=0.9), options=dict(momentum=0.9)),
    "SGD, `dampening=0.5`": Port(
        "SGD",
        optax.sgd(5e-4, momentum=0.9),
        "No such option. Halving the rate misses PyTorch's undamped first step",
        dict(momentum=0.9, dampening=0.5),
    ),
    "Adam": Port("Adam", optax.adam(1e-3)),
    "Adam, `amsgrad=True`": Port(
        "Adam",
        optax.amsgrad(1e-3),
        "Takes the maximum after the bias correction, not before",
        dict(amsgrad=True),
    ),
    "AdamW": Port(
        "AdamW", optax.adamw(1e-3, weight_decay=1e-2), "None, but the default decay is 1e-4"
    ),
    "Adamax": Port("Adamax", optax.adamax(2e-3)),
    "NAdam": Port("NAdam", optax.nadam(2e-3), "The momentum does not warm up"),
    "RAdam": Port("RAdam", optax.radam(1e-3), "Adds eps after the bias correction, not before"),
    "RMSprop": Port("RMSprop", optax.rmsprop(1e-2, decay=0.99), "Adds eps under the root"),
    "Adagrad": Port(
        "Adagrad",
        optax.adagrad(1e-2, initial_accumulator_value=0.0, eps=1e-10),
        "Adds eps under the root",
    ),
    "Adadelta": Port("Adadelta", optax.adadelta(1.0)),
    "Adafactor": Port(
        "Adafactor", optax.adafactor(1e-2), "Factors only a leaf with two axes of 128 or more"
    ),
    "Muon": Port(
        "Muon",
        optax.contrib.muon(1e-3, weight_decay=0.1, eps=1e-7),
        "Reads rows as inputs, corrects the momentum's bias, and does not iterate in bfloat16",
        leaves={"tall": (24, 17), "wide": (16, 21), "square": (16, 16)},
    ),
    "SGD, OneCycleLR": Port(
        "SGD",
        optax.sgd(optax.cosine_onecycle_schedule(200, 0.01), momentum=0.95),
        "Each phase ends one step later, and the momentum is not cycled",
        scheduler=lambda torch, optimizer: torch.optim.lr_scheduler.OneCycleLR(
            optimizer, 0.01, total_steps=200
        ),
        twin=torch_optim.sgd(
            torch_optim.one_cycle_lr(0.01, 200), momentum=torch_optim.one_cycle_momentum(200)
        ),
    ),
    "SGD, `clip_grad_norm_`": Port(
        "SGD",
        optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(1e-3)),
        "Does not add 1e-6 to the norm",
        scheduler=_clip_before_each_step,
        twin=optax.chain(torch_optim.clip_grad_norm(1.0), torch_optim.sgd()),
    ),
}


def errors(port: Port, steps: int = 200) -> list[float]:
    """The worst error of stock Optax and of the twin, in float64."""
    import torch

    def make_torch(params: Any) -> Any:
        optimizer = getattr(torch.optim, port.kind)(params, **port.options)
        return optimizer, port.scheduler(torch, optimizer) if port.scheduler else None

    twin = port.twin or getattr(torch_optim, port.kind.lower())(**port.options)
    return [
        compare(make_torch, tx, steps=steps, leaves=port.leaves, diagnose=False).max_error
        for tx in (port.stock, twin)
    ]


def _share(error: float) -> str:
    return f"{error:.0%}" if error >= 0.01 else f"{error:.0e}"


def main() -> None:
    """Print the table of docs/figures/stock-optax.md."""
    argparse.ArgumentParser(description=__doc__).parse_args()
    require("parity_tests", "torch")
    rows = []
    for name, port in PORTS.items():
        stock, twin = map(_share, errors(port))
        rows.append([name, stock, port.cause, twin])
    print(table(["PyTorch", "Stock Optax", "What stock Optax does differently", "Twin"], rows))


if __name__ == "__main__":
    main()
