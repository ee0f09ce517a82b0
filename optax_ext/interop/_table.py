"""The text that a `Run` prints as."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from torch import nn

from _optax_ext_common import some
from optax_ext._mapping import Stacks
from optax_ext._runs import FROZEN, Call, optimizer_label
from optax_ext.torch_optim import reduce_lr_on_plateau

from ._links import Link, ModelMapping
from ._optax_side import MergedGroup, MergedOptimizer

_HEADINGS = ("PyTorch", "shape", "leaf", "shape", "layout", "optimizer")


def table(mapping: ModelMapping, optimizers: Sequence[MergedOptimizer], whole: Stacks) -> str:
    """One row for each leaf, then one line for each transformation, then remarks."""
    roles, lines = {link.name: "buffer" for link in mapping.buffers}, []
    for number, optimizer in enumerate(optimizers):
        prefix = f"{optimizer_label(number)}." if len(optimizers) > 1 else ""
        for merged in optimizer.groups:
            label = prefix + merged.label
            lines.append(f"{label}: {_describe(optimizer, merged, mapping.stacks, whole)}")
            for link in merged.links:
                decay = merged.decays.get(link.name)
                note = f", decay {decay:.6g}" if decay and merged.has_uneven_decay else ""
                roles[link.name] = label + (", no decay" if merged.decays and not decay else note)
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
    if paths := list(dict.fromkeys(piece.path for piece in mapping.pieces)):
        lines.append(f"The converter makes {some(paths)} of the tensors shown as converted.")
    if paths := sorted(mapping.kept.keys() - set(paths)):
        lines.append(f"Frozen at JAX's own values: {some(paths)}.")
    if left_out := mapping.left_out():
        lines.append(f"Left out: {some(left_out)}.")
    rows = [_HEADINGS, *_rows(mapping, roles, FROZEN if optimizers else "none")]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    text = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "\n".join([*text, "", *lines, *_remarks(mapping)])


def accumulation_remark(batches: int) -> Iterator[str]:
    if batches > 1:
        yield (
            f"Each step took {batches} batches. tx takes a whole step at each call, so accumulate "
            "in your loop."
        )


def _remarks(mapping: ModelMapping) -> Iterator[str]:
    """What the weights do not show, and the JAX model must do itself."""
    trained = {id(link.tensor) for link in mapping.params if link.tensor.requires_grad}
    padded, factors = [], set[str]()
    for name, module in mapping.model.named_modules():
        is_embedding = isinstance(module, nn.Embedding | nn.EmbeddingBag)
        if is_embedding and module.padding_idx is not None and id(module.weight) in trained:
            padded.append(name or "the model")
        by_adapter = vars(module).get("scaling")
        if hasattr(module, "lora_A") and isinstance(by_adapter, dict):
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
        name, layout = " = ".join(link.names), str(link.layout)
        if len(paths) > 1:
            layout += ", split"
        if stacked := stacks.get(paths[0]):
            name, layout = _starred(links), f"{layout}, stacked on axis {stacked.axis}"
        own = list(dict.fromkeys(roles.get(x.name, usual) for x in links))
        left = name, str(link.shape)
        right = layout, " / ".join(own if len(own) <= 3 else [*own[:3], "…"])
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
    rate = merged.schedules.rate if adapter.reads_rate(options) else None
    notes = [str(Call(adapter.factory_for(options), (rate,), options))]
    if merged.has_uneven_decay:
        notes.append("decay as above")
    if adapter.counts_steps():
        notes.append(f"step {merged.count}")
    if timing.position is not None:
        notes.append(f"schedule at {timing.position // timing.period}{timing.remark}")
    if plateau := merged.schedules.plateau:
        notes.append(f"under {Call(reduce_lr_on_plateau, (), plateau)}, which needs report_metric")
    if merged.in_layout:
        notes.append("in PyTorch's layout")
    paths = {stacks.whole(path) for link in merged.links for path in link.leaves}
    if any(path in stacks and path not in whole for path in paths):
        notes.append("layer by layer")
    return ", ".join(notes)
