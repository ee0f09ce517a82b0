"""Running the variants with no JAX model at hand, so that a recording can keep what they give.

Each is run at the first operation that comes from its line of the source, on two draws of the
weights. `_recording._causes` proves a cause from these results.
"""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from parity_tests._report import Kind

from .._locate import (
    Region,
    ancestors,
    call_site,
    edited_run,
    is_layer_result,
    repeated_at,
    routed_block,
    window_of,
)
from .._recording import draws_of, summary
from .._runs import (
    WHOLE_RUN,
    Operation,
    TorchRun,
    TorchTrial,
    Value,
    fingerprint,
    is_nontrivial,
    relative_error,
    sequence_length,
    with_edits,
    without_last,
)
from ._budget import alone, work
from ._causes import Variant, backward_variants, constants, eps_variants, forward_variants
from ._proof import ATTENTION, size_of_change

# Work, as `_budget` counts it, and with as much again for each call as takes the same time.
_FORWARD_WORK, _BACKWARD_WORK, _CALL_WORK = 6e9, 1e9, 5e4
_USUAL_EPS = [1e-12, 1e-8, 1e-6, 1e-5, 1e-3]
_CHANGED = 1e-12
_LAYERS_KEPT = 2  # A port may hold one of them only in parts, as it does a fused projection.


def _regions(run: TorchRun) -> Iterator[Region]:
    """Yield a region for the first operation of each call site that bears on the loss."""
    feeding, sites = set(ancestors([run.loss_value])), set[str]()
    for operation in run.operations:
        result = operation.outputs[0]
        is_checked = result in feeding and result.uses_params and result.fingerprint is not None
        if is_checked and (site := call_site(operation)) not in sites:
            sites.add(site)
            sources = dict.fromkeys(
                x.operation for x in ancestors(operation.inputs, is_layer_result)
            )
            upstream = sorted(filter(None, sources), key=lambda each: -each.position)
            block = routed_block(run.operations, operation.position)
            yield Region([operation], upstream, [], run.operations, block)


def _distinct(pairs: Iterable[tuple[Region, Variant]]) -> list[tuple[Region, Variant]]:
    found: dict[Any, tuple[Region, Variant]] = {}
    for region, variant in pairs:
        found.setdefault((variant.tried, *map(call_site, variant.edits)), (region, variant))
    return list(found.values())


def _is_kept(variant: Variant) -> bool:
    if variant.kind is not Kind.OPERATION:
        return True
    # A table of zeros in the port would pass for a missing term, and only a live check can tell.
    tables = (x for each in variant.edits if "add" in each.name for _, x in constants(each))
    # Any activation function might be added anywhere, which is too many guesses to keep.
    return not variant.adds_a_step and not any(x.numel() > 1 for x in tables)


def _vagueness(variant: Variant) -> tuple[bool, bool]:
    replaces_module = variant.kind is Kind.ACTIVATION and len(variant.edits) > 1
    return variant.layers > 0, variant.adds_a_step or replaces_module


def _forward_variants(run: TorchRun) -> list[tuple[Region, Variant]]:
    """Return the variants with their regions, the most specific first."""
    found = []
    for region in _regions(run):
        variants = *eps_variants(region._replace(jax_scalars=_USUAL_EPS)), *forward_variants(region)
        found += [(region, variant) for variant in variants if _is_kept(variant)]
    return sorted(_distinct(found), key=lambda pair: _vagueness(pair[1]))


def _cost(operations: list[Operation]) -> float:
    return work(operations) + _CALL_WORK * len(operations)


def _witnesses(
    plain: TorchRun, run: TorchRun, past: Sequence[Operation], layers: int
) -> tuple[list[Value], bool]:
    """Return the changed results that `_proof.witness` would take, and whether the loss is one."""
    keys, found = {x.key for x in past}, list[Value]()
    last = max((x.position for x in run.operations if x.key in keys), default=len(run.operations))
    for operation in run.operations[last:]:
        value, was = operation.outputs[0], plain.activations.get(operation.outputs[0].key)
        if not was or was.sketch is None or value.sketch is None or not value.uses_params:
            continue
        if was.shape == value.shape and relative_error(was.sketch, value.sketch) < _CHANGED:
            continue
        if operation.position > last:
            layers -= operation.applies_weights or operation.name in ATTENTION
        is_wanted = operation.applies_weights or not found
        if layers <= 0 and is_wanted and is_nontrivial(value.fingerprint):
            found.append(value)
        if sum(map(is_layer_result, found)) == _LAYERS_KEPT:
            return found, False
    return found, np.isfinite(run.loss) and relative_error(plain.loss, run.loss) > _CHANGED


@dataclasses.dataclass
class _Outcome:
    """What a variant gives. Each list has an entry for each draw on which it has run."""

    variant: Variant
    # By the witness's key: its fingerprint, and that without the last position.
    results: dict[Any, list[tuple[Any, ...]]] = dataclasses.field(default_factory=dict)
    sizes: list[float] = dataclasses.field(default_factory=list)
    losses: list[float] = dataclasses.field(default_factory=list)


def _affordable(run: TorchRun, variants: list[tuple[Region, Variant]]) -> list[tuple[Any, ...]]:
    """Return the variants that there is time for, each with its region and its window.

    In a large model, those are the specific ones that show early in the run.
    """
    is_routed = any(each.name in ("topk", "argmax", "nonzero") for each in run.operations)
    windows = []
    for region, variant in variants:
        window = window_of(region._replace(suspects=[*region.suspects, *variant.edits]))
        windows.append(WHOLE_RUN[window.start :] if is_routed else window)
    costs = list(itertools.accumulate(_cost([each]) for each in run.operations))
    ranked = sorted(
        (_vagueness(variant), costs[min(window.stop, len(costs)) - 1], i)
        for i, ((_, variant), window) in enumerate(zip(variants, windows, strict=True))
    )
    chosen, left = [], _FORWARD_WORK
    for *_, cost, i in ranked:
        if cost <= left:
            chosen.append(i)
            left -= cost
    return [(*variants[i], windows[i]) for i in sorted(chosen)]


def _run_variant(trial: TorchTrial, outcome: _Outcome, region: Region, window: range) -> None:
    plain, variant, is_first = trial.torch_run, outcome.variant, not outcome.sizes
    # A loop over the experts does each of their operations many times.
    edits = repeated_at(region.block, variant.edits) | dict(variant.edits)
    if not (run := edited_run(trial, with_edits({}, edits), window)):
        return
    has_loss = bool(outcome.losses)
    if is_first:
        is_inside = region.block and variant.layers  # As in `_forward`.
        past, layers = (region.block, 0) if is_inside else (list(edits), variant.layers)
        values, has_loss = _witnesses(plain, run, [*past, *region.suspects], layers)
        outcome.results = {value.key: [] for value in values}
    for key, results in outcome.results.items():
        if (value := run.activations.get(key)) and value.fingerprint is not None:
            results.append((value.fingerprint, value.trimmed_fingerprint))
    outcome.sizes.append(size_of_change(plain, run, window.start))
    if has_loss:
        outcome.losses.append(run.loss)


def _defaults(run: TorchRun, variants: Iterable[Variant]) -> list[_Outcome]:
    """Return the variants that a library's default may bring, such as an eps, for every layer."""
    return [
        _Outcome(variant._replace(edits={operation: edit}), {operation.outputs[0].key: []})
        for variant in variants
        if variant.kind in (Kind.EPS, Kind.ACTIVATION)
        if not variant.layers and len(variant.edits) == 1
        for operation, edit in repeated_at(run.operations, variant.edits).items()
    ]


def _run_defaults(trial: TorchTrial, outcomes: list[_Outcome]) -> None:
    """Their own results are witness enough, so all are computed on the side of one run."""
    by_operation = collections.defaultdict[Operation, list[_Outcome]](list)
    for outcome in outcomes:
        by_operation[next(iter(outcome.variant.edits))].append(outcome)

    def on_the_side(operation: Operation, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        own = by_operation[operation]
        results = [alone(x.variant.edits[operation], call, args, kwargs) for x in own]
        result = call(*args, **kwargs)
        for outcome, new in zip(own, results, strict=True):
            if new is not None and new.shape == result.shape:
                trimmed = new[without_last(new.shape, sequence_length(trial.batch))]
                both = tuple(fingerprint(x, trial.torch.quantiles) for x in (new, trimmed))
                outcome.results[operation.outputs[0].key].append(both)
                outcome.sizes.append(relative_error(result.numpy(force=True), new))
        return result

    edits = {operation: functools.partial(on_the_side, operation) for operation in by_operation}
    trial.run_torch(with_edits({}, edits), None, backward=False)


def _cause_data(variant: Variant, what: str, operations: Iterable[Operation]) -> dict[str, Any]:
    positions = [each.position for each in operations]
    return {
        "kind": variant.kind.name.lower(),
        "text": variant.sentence(what),
        "operations": positions,
    }


def forward_causes(trials: Sequence[TorchTrial]) -> dict[str, Any]:
    """Return the tree of the causes in the forward pass, with the tables of their witnesses."""
    draws, plain = draws_of(trials), trials[0].torch_run
    variants = _forward_variants(plain)
    defaults = _defaults(plain, (variant for _, variant in variants))
    planned = [(_Outcome(x), region, window) for region, x, window in _affordable(plain, variants)]

    def runs_of(outcome: _Outcome) -> int:  # A factor might be a count of one batch's tokens.
        return len(draws) if outcome.variant.kind is Kind.SCALE else 2

    for number, trial in enumerate(draws):  # Changing the weights is slow, so each has its turn.
        if number < 2:
            _run_defaults(trial, defaults)
        for each in (x for x in planned if number < runs_of(x[0])):
            _run_variant(trial, *each)
        planned = [each for each in planned if each[0].results or each[0].losses]

    numbers = {key: number for number, key in enumerate(plain.activations)}
    causes, whole, trimmed = [], list[Any](), list[Any]()
    for outcome in (x for x in (*defaults, *(y[0] for y in planned)) if len(x.sizes) == runs_of(x)):
        variant, witnesses = outcome.variant, []
        for key, results in outcome.results.items():
            if len(results) == runs_of(outcome) and all(x is not None for x, _ in results):
                witnesses.append([numbers[key], len(whole)])  # It has a row for each draw.
                whole += [x for x, _ in results]
                trimmed += [x if other is None else other for x, other in results]
        if witnesses or outcome.losses:
            data = _cause_data(variant, "result", variant.edits)
            data["place"] = [variant.place.position] if variant.place else []
            data |= {"sizes": outcome.sizes, "witnesses": witnesses, "losses": outcome.losses}
            causes.append(data)
    trimmed = trimmed if sequence_length(draws[0].batch) else []
    return {"forward": causes, "witnesses": np.array(whole), "trimmed": np.array(trimmed)}


def backward_causes(draws: Sequence[TorchTrial]) -> list[dict[str, Any]]:
    """Return the tree of each cause in the backward pass. It is taken to be in every layer."""
    plain = draws[0].torch_run
    detaches = [
        x for x in plain.operations if x.name in ("detach", "data") and x.outputs[0].uses_params
    ]
    regions = (region._replace(detaches=detaches) for region in _regions(plain))
    variants = [x for _, x in _distinct((y, x) for y in regions for x in backward_variants(y))]
    variants.sort(key=lambda variant: "stopped" in variant.tried)  # Those fit any operation.
    variants = variants[: int(_BACKWARD_WORK / (3 * _cost(plain.operations)))]
    edits = [repeated_at(plain.operations, variant.edits) for variant in variants]

    def summaries(run: TorchRun | None) -> np.ndarray | None:
        return np.array(list(map(summary, run.gradients.values()))) if run else None

    found = [
        [summaries(edited_run(x, with_edits({}, each), None, backward=True)) for each in edits]
        for x in draws
    ]
    own = np.array([summaries(x.torch_run) for x in draws])
    return [
        _cause_data(variant, "gradient", edited) | {"gradients": np.array(results)}
        for variant, edited, *results in zip(variants, edits, *found, strict=True)
        if all(x is not None for x in results) and relative_error(own, np.array(results)) > _CHANGED
    ]
