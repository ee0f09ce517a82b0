"""Making a recording: everything that a check would ask of PyTorch, asked in advance."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import torch
from torch import nn

from optax_ext._mapping import Ignore, Ignored, Match
from optax_ext._runs import unchanged
from parity_tests._float64 import Lifting
from parity_tests._optimizer import shortened, steps_alone
from parity_tests._torch_objects import optimizers_and_schedulers

from ._as_trained import record_precision
from ._explain import backward_causes, forward_causes
from ._precision import NotRunnableError, trials_as_trained
from ._recording import (
    QUANTILES,
    SKETCH_LENGTH,
    StandIns,
    Weights,
    batch_data,
    description_of,
    is_kept_whole,
    tensor_data,
    trial_data,
)
from ._runs import (
    FLOAT32_BITS,
    GIVEN,
    LARGE_WEIGHT,
    PERTURBED,
    Edits,
    TorchRun,
    TorchTrial,
    WeightSet,
    sequence_length,
)
from ._torch import Loop, TorchSide, TorchSource, train, unused_params

_FEW = 64


def weights_of(source: TorchSource, seed: int, ignore: Ignore, *, own: bool) -> Weights:
    """Decide for each tensor whether it is stored, drawn from the seed or left out."""
    is_ignored, entries = Ignored(ignore), dict[str, dict[str, Any]]()
    ignored = {x.name for x in source.tensors if is_ignored(x.name)}
    if is_ignored.unused:
        raise ValueError(f"ignore has {is_ignored.unused[0]!r}, which names no tensor or module")
    # A tied tensor stays while it has one name left.
    kept = {x.first_name for x in source.tensors if x.name not in ignored}
    for x in source.tensors:
        if x.name != x.first_name or source.constants.get(x.name, ()) is None:
            continue
        owner, _, attribute = x.name.rpartition(".")
        module = source.model.get_submodule(owner)
        is_learned = not x.is_buffer or (x.is_statistic and "float" in x.dtype)
        # What no checkpoint holds has been computed by the model's code, like a table of positions.
        is_table = attribute in getattr(module, "_non_persistent_buffers_set", ())
        values = source.values(x.name)
        if values.dtype.kind == "c":
            continue
        if own or (is_table and not is_learned and x.size <= LARGE_WEIGHT and x.name in kept):
            is_half = "float" in x.dtype and values.itemsize < 4
            entries[x.name] = {"values": values.astype(np.float32) if is_half else values}
        elif is_learned and x.name in kept:
            entries[x.name] = description_of(values)
        if x.name in kept and is_learned and (not x.is_buffer or attribute.startswith("running_")):
            entries[x.name]["varied"] = True
            # Training never moves the row for padding, and a port may rely on that.
            if isinstance(module, nn.Embedding) and module.padding_idx is not None:
                entries[x.name]["padding_row"] = module.padding_idx
    return Weights(seed, entries)


class SeededSide(TorchSide):
    """The copy of the model, with a recording's weights. All of its tensors are compared."""

    quantiles, sketch_length = QUANTILES, SKETCH_LENGTH

    def __init__(self, weights: Weights, *args: Any) -> None:
        super().__init__(*args)
        if not any(x.requires_grad and not x.is_buffer for x in self.tensors):
            raise ValueError("no parameter of torch_model requires a gradient")
        self.weights, self.params, self.buffers = weights, [], []
        for x in self.tensors:
            if x.name == x.first_name and (x.is_statistic or not x.is_buffer):
                link = Match((x.name,), x.shape, unchanged(x.ndim), {x.name: x.shape})
                (self.buffers if x.is_buffer else self.params).append(link)

    @torch.no_grad()
    def _set(self, weights: WeightSet) -> None:
        specs, given = {x.name: x for x in self.tensors}, dict(self.original.named_parameters())
        for name in (link.name for link in (*self.params, *self.buffers)):
            x = self.named[name]
            if name in self.weights.entries:
                x.copy_(torch.from_numpy(self.weights.values(specs[name], weights)))
            else:
                x.copy_(given[name] if name in given else self._given[x])
            if name not in given:
                self.state.start[x] = x.clone()

    def sketch(self, name: str, values: np.ndarray) -> np.ndarray:
        return values.copy() if is_kept_whole(name) else super().sketch(name, values)

    def run(
        self, trial: TorchTrial, edits: Edits, window: range | None, backward: bool, **options: int
    ) -> TorchRun:
        also_trim = 0 if "round_to" in options else sequence_length(trial.batch)
        return super().run(trial, edits, window, backward, also_trim=also_trim, **options)


def description(source: TorchSource, weights: Weights, batches: Sequence[Any]) -> dict[str, Any]:
    """Return the part of the tree that takes no run."""
    return {
        "tensors": list(map(tensor_data, source.tensors)),
        "constants": list(source.constants),
        "seed": weights.seed,
        "weights": weights.entries,
        "batches": list(map(batch_data, batches)),
    }


def runs(
    side: SeededSide, batches: Sequence[Any], progress: Callable[[str], Any]
) -> dict[str, Any]:
    """Return the part of the tree that holds the trials and the causes."""
    given: list[TorchTrial] = []
    for index, batch in enumerate(batches):
        given.append(TorchTrial(side, GIVEN, batch, index, before=given[-1] if given else None))
        progress(f"recording on {given[-1].name}")
        if not given[-1].torch_run.is_finite:
            is_drawn = any("std" in x for x in side.weights.entries.values())
            remedy = ". Those are drawn from a seed, so try own_weights=True" if is_drawn else ""
            raise ValueError(
                f"PyTorch's own loss or gradient is not finite on {given[-1].name}{remedy}"
            )
    side.refuse_random_loss(given[0])
    trials, graphs, data = given[0].on_all_weights(given[1:]), list[Any](), []
    for trial in trials:
        progress(f"recording on {trial.name}")
        run = trial.torch_run
        # Rounding errors cancel by chance only among few numbers, such as the loss.
        has_few = any(x.size < _FEW for x in run.gradients.values())
        again = run if has_few else dataclasses.replace(run, gradients={})
        errors = [side.rounding_errors(trial, run, FLOAT32_BITS)]
        errors += [side.rounding_errors(trial, again, FLOAT32_BITS - fewer) for fewer in (1, 2)]
        data.append(trial_data(trial, run, errors, graphs))
    progress("recording causes")
    causes = {"backward": backward_causes([trials[0], given[0]]), **forward_causes(trials)}
    return {"graphs": graphs, "trials": data, "causes": causes}


def machine(side: SeededSide) -> dict[str, Any]:
    """Return the part of the tree on where and how PyTorch ran."""
    rates = [x for x in side.drop_path if isinstance(x, int | float | None)]
    return {"version": side.version, "device": side.device, "tf32": side.tf32, "drop_path": rates}


def precision(
    side: SeededSide, batches: Sequence[Any], progress: Callable[[str], Any], *, float64: bool
) -> list[dict[str, Any]]:
    """Return the runs as trained. Beside those in float64, they are only on the first batch."""
    found = []
    for weights, index in trials_as_trained(1 if float64 else len(batches)):
        progress(f"recording as trained on {weights.name}, batch {index + 1}")
        side.load(weights)
        entry: dict[str, Any] = {"weights": list(weights), "batch": index}
        try:
            entry["record"] = record_precision(side, batches[index]).to_data()
        except NotRunnableError as error:
            if weights == GIVEN and not float64:
                raise
            entry["error"] = str(error)
        found.append(entry)
    return found


def training(
    side: SeededSide, loop: Loop, batches: list[Any], horizon: int | None
) -> dict[str, Any]:
    """Return the part of the tree for the update stage, given the batch of each step."""
    made: list[Any] = []

    def make_torch(params: Any) -> Any:
        made[:] = [loop.make_torch(params)]
        return made[0]

    weights, errors = train(
        side, dataclasses.replace(loop, make_torch=make_torch), batches, Lifting()
    )
    states = [list(x.state.values()) for x in optimizers_and_schedulers(made.pop())[0]]
    arrays = [x for x in jax.tree.leaves(states) if torch.is_tensor(x)]
    if any(type(x) is not torch.Tensor or x.dtype in (torch.int8, torch.uint8) for x in arrays):
        raise ValueError(
            "a recording cannot hold an optimizer whose state is quantised. Record its form with "
            "plain state, and check that against the port with parity_tests.compare"
        )

    unused, run = unused_params(side, batches), TorchTrial(side, PERTURBED, batches[0], 0).torch_run
    shapes = {name: tuple(p.shape) for name, p in side.model.named_parameters() if p.requires_grad}
    varied = [x for x in shapes if side.weights.entries.get(x, {}).get("varied")]
    # A port may lack a tensor that has no gradient, or sum a recurrent cell's two biases.
    moving = [x for x in run.bear_on_loss(varied) if x not in unused and not is_kept_whole(x)]
    stand_ins, whole = StandIns(shortened(shapes), moving), dataclasses.replace(loop, accumulate=1)
    arguments = stand_ins.start, stand_ins.gradient, stand_ins.kept, horizon, side.torch_device
    found, not_reached = steps_alone(whole, loop.torch_hook, *arguments) if moving else ({}, [])
    return {
        "steps": len(batches),
        "accumulate": loop.accumulate,
        "max_grad_norm": loop.max_grad_norm,
        "unused": sorted(unused),
        "weights": {
            name: {
                "sketches": np.array([x[name] for x in weights]),
                "errors": [x[name] for x in errors],
            }
            for name in weights[0]
        },
        "shapes": stand_ins.shapes,
        "is_shortened": stand_ins.shapes != shapes,
        "moving": moving,
        "runs": {
            name: {"steps": steps, "norms": norms, "updates": np.array(updates)}
            for name, run in found.items()
            for steps, norms, updates in [zip(*run, strict=True)]
        },
        "not_reached": not_reached,
    }
