"""PyTorch's run of a trial as plain data. Its activations are numbered in the order of the run."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .._runs import (
    Average,
    Dropout,
    Operation,
    RoundingErrors,
    TorchRun,
    TorchTrial,
    Value,
    WeightSet,
)

QUANTILES, SKETCH_LENGTH = 8, 257  # Fewer than in a live check, to keep the file small.
_FLAGS = ("uses_params", "is_weight", "is_discrete")
_DROPOUT = ("rate", "line", "module", "size", "effect", "needs_gradient")


def is_kept_whole(name: str) -> bool:
    """Whether it is a recurrent cell's bias, which a port may hold in parts. It is not sketched."""
    return name.rpartition(".")[2].startswith(("bias_ih", "bias_hh"))


def key_of(weights: WeightSet, batch_index: int) -> list[float]:
    """Return what tells a trial from the others."""
    return [batch_index, weights.noise, weights.vector_scale, weights.matrix_scale]


def _graph(run: TorchRun) -> list[dict[str, Any]]:
    numbers = {value: number for number, value in enumerate(run.activations.values())}
    return [
        {
            "module": operation.module,
            "name": operation.name,
            "line": operation.line,
            # An activation's number, a parameter's name, or None for a part of the batch.
            "inputs": [numbers.get(x, x.key) for x in operation.inputs],
            "outputs": [[x.shape, *(getattr(x, y) for y in _FLAGS)] for x in operation.outputs],
        }
        for operation in run.operations
    ]


def _operations(graph: Sequence[Mapping[str, Any]], shapes: Mapping[str, Any]) -> list[Operation]:
    known: dict[Any, Value] = {name: Value(name, shape) for name, shape in shapes.items()}
    known[None] = Value(None, (), uses_params=False, is_weight=False)
    operations: list[Operation] = []
    counts, number = collections.Counter[tuple[str, str]](), 0
    for position, each in enumerate(graph):
        call = each["module"], each["name"]
        inputs = [known[x] for x in each["inputs"]]
        operation = Operation((*call, counts[call]), position, each["line"], None, (), {}, inputs)
        for index, (shape, *flags) in enumerate(each["outputs"]):
            known[number] = Value((operation.key, index), tuple(shape), operation, *flags)
            operation.outputs.append(known[number])
            number += 1
        counts[call] += 1
        operations.append(operation)
    return operations


def _table(run: TorchRun, field: str, errors: Mapping[Any, float]) -> dict[str, np.ndarray]:
    """Return one kind of fingerprint, with its rounding error, for each activation that has it."""
    found = {i: x for i, x in enumerate(run.activations.values()) if getattr(x, field) is not None}
    return {
        "activations": np.array(list(found), np.int32),
        "fingerprints": np.array([getattr(x, field) for x in found.values()]),
        "errors": np.array([errors.get(x.key, 0.0) for x in found.values()]),
    }


def trial_data(
    trial: TorchTrial, run: TorchRun, errors: Sequence[RoundingErrors], graphs: list[Any]
) -> dict[str, Any]:
    """Return the tree of a run, and add its graph to `graphs` if that is new.

    `errors` are those of float32, and of one and two bits fewer.
    """
    if (graph := _graph(run)) not in graphs:
        graphs.append(graph)
    return {
        "key": key_of(trial.weights, trial.batch_index),
        "graph": graphs.index(graph),
        "loss": {
            "activation": list(run.activations.values()).index(run.loss_value),  # type: ignore[arg-type]
            "value": run.loss,
            "errors": [x.loss for x in errors],
        },
        "gradients": {
            name: {"sketch": sketch, "errors": [x.gradients.get(name, 0.0) for x in errors]}
            for name, sketch in run.gradients.items()
        },
        "statistics": {
            name: {"values": x, "error": errors[0].statistics[name], "steps": run.averages[name]}
            for name, x in run.statistics.items()
        },
        "forward": _table(run, "fingerprint", errors[0].fingerprint),
        "trimmed": _table(run, "trimmed_fingerprint", errors[0].fingerprint),
        "backward": _table(run, "gradient_fingerprint", errors[0].gradient_fingerprint),
        "dropouts": [{key: getattr(x, key) for key in _DROPOUT} for x in run.dropouts],
        "changed_buffers": run.changed,
        "half_precision": run.half_precision,
        "float32_constants": run.has_float32_constants,
    }


def run_from(
    data: Mapping[str, Any], graphs: Sequence[Any], shapes: Mapping[str, Any], *, is_trimmed: bool
) -> tuple[TorchRun, list[RoundingErrors]]:
    """The inverse of `trial_data`. `shapes` are those of the parameters."""
    run = TorchRun(operations=_operations(graphs[data["graph"]], shapes))
    values = list(run.activations.values())
    run.loss, run.loss_value = data["loss"]["value"], values[data["loss"]["activation"]]
    run.gradients = {name: x["sketch"] for name, x in data["gradients"].items()}
    for name, x in data["statistics"].items():
        run.statistics[name], run.averages[name] = x["values"], [Average(*y) for y in x["steps"]]
    run.dropouts = [Dropout(*(x[key] for key in _DROPOUT)) for x in data["dropouts"]]
    run.changed, run.half_precision = data["changed_buffers"], data["half_precision"]
    run.has_float32_constants = data["float32_constants"]

    def filled(field: str, table: Mapping[str, np.ndarray]) -> dict[Any, float]:
        chosen = [values[number] for number in table["activations"]]
        for value, fingerprint in zip(chosen, table["fingerprints"], strict=True):
            setattr(value, field, fingerprint)
        return dict(zip((x.key for x in chosen), table["errors"].tolist(), strict=True))

    forward = filled("fingerprint", data["trimmed" if is_trimmed else "forward"])
    backward = filled("gradient_fingerprint", data["backward"])
    statistics = {name: x["error"] for name, x in data["statistics"].items()}
    errors = []
    for i, loss in enumerate(data["loss"]["errors"]):
        gradients = {name: x["errors"][i] for name, x in data["gradients"].items()}
        errors.append(RoundingErrors(loss, gradients, statistics, forward, backward))
    return run, errors
