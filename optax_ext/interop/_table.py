"""The text that a `Run` prints as."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from torch import nn

from _optax_ext_common import some
from optax_ext._mapping import Stacks
from optax_ext._runs._call import Call
from optax_ext._runs._parts import FROZEN
from optax_ext.torch_optim import reduce_lr_on_plateau

from ._links import Link, ModelMapping
from ._optax_side._merging import MergedGroup, MergedOptimizer
from ._optax_side._transformation import optimizer_label

_HEADINGS = ("PyTorch", "shape", "leaf", "shape", "layout", "optimizer")


def table(
    mapping: ModelMapping, optimizers: Sequence[MergedOptimizer], whole: Stacks, notes: list[str]
) -> str:
    """One row for each leaf, then one line for each transformation, then the notes."""
    roles, lines = {link.name: "buffer" for link in mapping.buffers}, []
    for number, optimizer in enumerate(optimizers):
        for merged in optimizer.groups:
            label = f"{optimizer_label(number)}." * (len(optimizers) > 1) + merged.label
            lines.append(f"{label}: {_describe(optimizer, merged, mapping.stacks, whole)}")
            for link in merged.links:
                decay = merged.decays.get(link.name)
                note = (
                    ", no decay" if not decay else f", decay {decay:.6g}" * merged.has_uneven_decay
                )
                roles[link.name] = label + note * bool(merged.decays)
        if (sam := optimizer.plan.sam) is not None:
            lines.append(f"All inside sam(rho={sam['rho']}, adaptive={sam['adaptive']})")
        if optimizer.plan.adapter.rounds_at_random():
            lines.append("All inside stochastic_rounding, whose random bits are not PyTorch's")
    if unused := [x.name for each in optimizers for merged in each.groups for x in merged.unused]:
        lines.append(f"Skipped while their gradient is zero, as in PyTorch: {some(unused)}.")
    if not optimizers:
        lines.append("Only the weights were moved.")
    if summed := [link.name for link in mapping.summed()]:
        lines.append(
            f"The leaves of {some(summed)} hold its sum with bias_hh. Trained as one, they would "
            "move half as far as PyTorch's two."
        )
    if left_out := mapping.left_out():
        lines.append(f"Left out: {some(left_out)}.")
    rows = [_HEADINGS, *_rows(mapping, roles, FROZEN if optimizers else "none")]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    text = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "\n".join([*text, "", *lines, *_remarks(mapping), *notes])


def _remarks(mapping: ModelMapping) -> Iterator[str]:
    """What the weights do not show, and the JAX model must do itself."""
    trained = {id(link.tensor) for link in mapping.params if link.tensor.requires_grad}
    padded, factors = [], set[str]()
    for name, module in mapping.model.named_modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.padding_idx is not None:
            padded += [name or "the model"] * (id(module.weight) in trained)
        if hasattr(module, "lora_A") and isinstance(
            by_adapter := vars(module).get("scaling"), dict
        ):
            factors.update(f"{factor:g}" for factor in by_adapter.values())
    if padded:
        yield f"PyTorch gives no gradient to the row at padding_idx of {some(padded)}."
    if factors:
        yield f"PEFT multiplies its adapters' output by {some(sorted(factors))}."


def _rows(mapping: ModelMapping, roles: Mapping[str, str], usual: str) -> Iterator[tuple[str, ...]]:
    """The layers of a stacked leaf share a row."""
    stacks, layers = mapping.stacks, defaultdict[tuple[str, ...], list[Link]](list)
    for link in (*mapping.params, *mapping.buffers):
        layers[tuple(map(stacks.whole, link.leaves))].append(link)
    for paths, links in layers.items():
        link = links[0]
        name, layout = " = ".join(link.names), str(link.layout) + ", split" * (len(paths) > 1)
        if stacked := stacks.get(paths[0]):
            name, layout = _starred(links), f"{layout}, stacked on axis {stacked.axis}"
        own = list(dict.fromkeys(roles.get(x.name, usual) for x in links))
        left, right = (
            (name, str(link.shape)),
            (layout, " / ".join(own[:3]) + " / …" * (len(own) > 3)),
        )
        for path, shape in zip(paths, link.leaves.values(), strict=True):
            if stacked := stacks.get(path):
                shape = (*shape[: stacked.axis], stacked.count, *shape[stacked.axis :])
            yield (*left, path, str(shape), *right)
            left = right = "", ""


def _starred(links: Sequence[Link]) -> str:
    """Their common name, with a star for the layer's number."""
    pairs = zip(links[0].name.split("."), links[-1].name.split("."), strict=False)
    return ".".join(first if first == last else "*" for first, last in pairs)


def _describe(
    optimizer: MergedOptimizer, merged: MergedGroup, stacks: Stacks, whole: Stacks
) -> str:
    adapter, timing, options = optimizer.plan.adapter, optimizer.timing, dict(merged.options)
    if merged.has_uneven_decay:
        del options["weight_decay"]
    rate = merged.curves.rate if adapter.reads_rate(options) else None
    notes = [str(Call(adapter.factory_for(options), (rate,), options))]
    notes += ["decay as above"] * merged.has_uneven_decay
    if adapter.counts_steps():
        notes.append(f"step {merged.count}")
    if timing.position is not None:
        notes.append(f"schedule at {timing.position // timing.period}{timing.cadence}")
    if plateau := merged.curves.plateau:
        notes.append(f"under {Call(reduce_lr_on_plateau, (), plateau)}, which needs report_metric")
    if merged.in_layout:
        notes.append("in PyTorch's layout")
    paths = {stacks.whole(path) for link in merged.links for path in link.leaves}
    if any(path in stacks and path not in whole for path in paths):
        notes.append("layer by layer")
    return ", ".join(notes)
