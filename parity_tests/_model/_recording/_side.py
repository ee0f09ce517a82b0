"""A recording in the place of the live PyTorch model."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from _optax_ext_common import some
from optax_ext._mapping import Fill, Match, TensorSpec, Trace, filled_arrays, trace_converter

from .._precision import NotRunnableError, PrecisionRecord
from .._runs import (
    FLOAT32_BITS,
    GIVEN,
    PERTURBED,
    Edits,
    JaxSide,
    Reference,
    RoundingErrors,
    TorchRun,
    TorchTrial,
    WeightSet,
    link_part,
    sketch,
)
from ._batches import batch_from
from ._trials import QUANTILES, SKETCH_LENGTH, is_kept_whole, key_of, run_from
from ._weights import Weights

_SPEC = (
    *("name", "first_name", "shape", "dtype", "is_buffer", "requires_grad"),
    *("classes", "kind", "options", "lists"),
)


def tensor_data(spec: TensorSpec) -> dict[str, Any]:
    """Return a tensor's description as plain data."""
    return {key: getattr(spec, key) for key in _SPEC}


class RecordedSide(Reference):
    """PyTorch's side, from the tree that a file holds."""

    quantiles, sketch_length = QUANTILES, SKETCH_LENGTH

    def __init__(self, data: Mapping[str, Any]) -> None:
        self.data, self.batches = data, list(map(batch_from, data["batches"]))
        self.version, self.device = data["torch"]["version"], data["torch"]["device"]
        self.tf32, self.drop_path = data["torch"]["tf32"], set(data["torch"]["drop_path"])
        self.tensors = [TensorSpec(**{key: x[key] for key in _SPEC}) for x in data["tensors"]]
        self.specs = {x.name: x for x in self.tensors}
        self._weights, self._loaded = Weights(data["seed"], data["weights"]), GIVEN
        self._known = [x for x in self.tensors if x.first_name in self._weights.entries]
        self.constants = dict.fromkeys(data["constants"])
        self.constants |= {x.name: x.shape for x in self._known if x.is_buffer}
        self._errors: dict[int, tuple[TorchRun, list[RoundingErrors]]] = {}

    def load(self, weights: WeightSet, state: Any = None) -> None:
        self._loaded = weights

    def values(self, name: str) -> np.ndarray:
        if self.specs[name].first_name not in self._weights.entries:
            raise ValueError(
                f"the recording holds no values for {name}. Name it in ignore, or record with "
                "own_weights=True"
            )
        return self._weights.values(self.specs[name], self._loaded)

    def root_mean_square(self, link: Match) -> float:
        entry = self._weights.entries[self.specs[link.name].first_name]
        if "std" in entry:  # That of the user's weights, and not of those that are drawn.
            return math.hypot(entry["mean"], entry["std"])
        return super().root_mean_square(link)

    def run_converter(self, convert: Any, split: Callable[[Any], Any]) -> tuple[Any, Trace]:
        def filled(fill: Fill) -> dict[str, np.ndarray]:
            def or_given(x: TensorSpec) -> Any:
                return self.values(x.name) if (new := fill(x)) is None else new

            return filled_arrays(self._known, {}, or_given)

        try:
            return trace_converter(convert, self._known, filled, split)
        except Exception as error:
            if isinstance(error, AttributeError | KeyError | TypeError):
                error.add_note("From a recording it gets a dict of NumPy arrays by name.")
            lacking = (x.name for x in self.tensors if x not in self._known)
            if names := [name for name in lacking if name in str(error)]:
                error.add_note(f"Only with own_weights=True would that hold {some(names)}.")
            raise

    def precision_record(self, weights: WeightSet, index: int, *_: Any) -> PrecisionRecord:
        """Return the runs as trained on a set of weights and a batch."""
        key = list(weights), index
        entry = next(x for x in self.data["precision"] if (x["weights"], x["batch"]) == key)
        if "error" in entry:
            raise NotRunnableError(entry["error"])
        return PrecisionRecord.from_data(entry["record"])

    def use_order(self, batch: Any) -> list[str]:
        if not self.data["trials"]:
            return list(filter(None, self.precision_record(GIVEN, 0).first_uses))
        inputs = (x for operation in self.data["graphs"][0] for x in operation["inputs"])
        return list(dict.fromkeys(x for x in inputs if isinstance(x, str)))

    def _run(self, weights: WeightSet, index: int, is_trimmed: bool) -> tuple[TorchRun, Any]:
        data = next(x for x in self.data["trials"] if x["key"] == key_of(weights, index))
        shapes = {x.name: x.shape for x in self.tensors}
        return run_from(data, self.data["graphs"], shapes, is_trimmed=is_trimmed)

    def linked_sketch(self, link: Match, kept: Mapping[str, np.ndarray], *, adds: bool) -> Any:
        """Return a link's sketch, from what was kept of each tensor. `adds` is for weights."""
        if not is_kept_whole(link.name):
            return kept[self.specs[link.name].first_name]

        def read(name: str) -> np.ndarray:
            return kept[self.specs[name].first_name]

        whole = self.linked(link, read) if adds else link_part(link, read(link.name))
        return sketch(whole, self.sketch_length)

    def run(
        self, trial: TorchTrial, edits: Edits, window: range | None, backward: bool, **options: int
    ) -> TorchRun:
        run, errors = self._run(trial.weights, trial.batch_index, bool(trial.torch_trim))
        self._errors[id(run)] = run, errors
        trained = [x for x in self.params if self.specs[x.name].requires_grad]
        names = {x.name: self.specs[x.name].first_name for x in (*trained, *self.buffers)}
        kept, linked = run.gradients, set(names.values())
        run.gradients = {x.name: self.linked_sketch(x, kept, adds=False) for x in trained}
        run.other_gradients = {name: x for name, x in kept.items() if name not in linked}
        for each in errors:
            each.gradients.update({x.name: each.gradients[names[x.name]] for x in trained})
        for name in (x.name for x in self.buffers):
            is_kept = names[name] in run.statistics  # If not, it is a constant.
            run.statistics[name] = run.statistics[names[name]] if is_kept else self.values(name)
            run.averages[name] = run.averages.get(names[name], [])
            errors[0].statistics[name] = errors[0].statistics.get(names[name], 0.0)
        return run

    def rounding_errors(self, trial: TorchTrial, run: TorchRun, bits: int) -> RoundingErrors:
        return self._errors[id(run)][1][FLOAT32_BITS - bits]

    def unshared(self, port: JaxSide) -> list[str]:
        """Return the varied tensors that the loss depends on, and the port does not get.

        Raises:
            ValueError: If the port cannot have their given values either, since those were drawn.
        """
        links = (*self.params, *self.buffers)
        names = (name for link in links for name in (link.name, link.second_name) if name)
        entries, linked = self._weights.entries, {self.specs[x].first_name for x in names}
        run: Any
        if self.data["trials"]:
            run = self._run(PERTURBED, 0, False)[0]
            counts = {name for name, steps in run.averages.items() if not steps}
        else:
            first = next(x["record"] for x in self.data["precision"] if "record" in x)
            run, counts = PrecisionRecord.from_data(first), set()
        counts.update(run.bear_on_loss(list(run.gradients)))
        counts |= set(self.use_order(None)) - run.gradients.keys()
        found = [x for x in entries if entries[x].get("varied") and x in counts - linked]
        held = {*(x.name for x in port.mapping.placed), *port.mapping.not_held}
        held |= {x for path in port.filled for x in (path, path.partition(".")[2])}
        if lost := [x for x in found if "values" not in entries[x] and x not in held]:
            raise ValueError(
                f"the loss depends on {some(lost)}, which the recording drew from its seed and no "
                "leaf of the JAX model stands for. If the port has its own copy of PyTorch's "
                "values, name the tensor in the ignore of record_model too"
            )
        return found
