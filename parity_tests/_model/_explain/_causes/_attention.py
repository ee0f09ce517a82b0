"""Variants of attention: its scale, its masks and its heads."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from parity_tests._report import Kind

from ..._locate import Region
from ..._runs import Edit, Operation
from ._variant import (
    Variant,
    changed,
    constants,
    first_shape,
    on_argument,
    on_result,
    rounding_advice,
)

_FUSED, _MODULE = "scaled_dot_product_attention", "multi_head_attention_forward"


def _scaled_queries(factor: float, name: str, options: dict[str, Any]) -> Tensor | None:
    if (packed := options[name]) is None:
        return None
    queries, rest = packed.tensor_split([len(packed) // 3])
    return torch.cat([factor * queries, rest])


def _scales(region: Region, operation: Operation) -> Iterator[Variant]:
    width = first_shape(operation)[-1] // operation.options.get("num_heads", 1)
    in_torch = operation.options.get("scale") or width**-0.5
    for scale in (1.0, *region.factors(in_torch, 1e-3, 0.999)):
        changes: dict[str, Any] = {"scale": scale}
        if operation.name == _MODULE:
            names = "in_proj_weight", "in_proj_bias"
            changes = {x: functools.partial(_scaled_queries, scale / in_torch, x) for x in names}
        text = f"with the attention scores scaled by {scale:.4g} in place of {in_torch:.4g}"
        advice = rounding_advice(in_torch, scale)
        yield Variant(Kind.SCALE, text, changed(operation, **changes), advice=advice)


def _visible(mask: Tensor) -> Tensor:
    """Return the entry that means "attend", which is the usual one on the diagonal."""
    return mask.diagonal(0, -2, -1).flatten().mode().values


def _window(mask: Tensor) -> int | None:
    """Return how many positions a square mask's sliding window holds, if it has one."""
    if mask.ndim < 2 or mask.shape[-1] != mask.shape[-2]:
        return None
    seen = (mask == _visible(mask)).reshape(-1, *mask.shape[-2:]).any(0)
    size = next((i for i in range(len(seen)) if not seen.diagonal(-i).all()), None)
    return size if size and not seen.tril(-size).any() else None


def _wider_window(mask: Tensor) -> Tensor:
    seen = _visible(mask)
    return torch.where((mask.roll(-1, -1) == seen).tril(-1), seen, mask)


def _other_masks(mask: Tensor) -> Iterator[tuple[str, Callable[[Tensor], Tensor]]]:
    """Yield changes to a mask, whichever of its two values means hidden."""
    if mask.numel() < 2 or mask.is_complex() or len(levels := mask.unique()) > 3:
        return
    if mask.is_floating_point() and levels[0] > -1e3 and levels.tolist() != [0, 1]:
        return  # It is neither additive nor a factor of 0 or 1.
    window = _window(mask)
    whole = f"this mask and its sliding window of {window}" if window else "this mask"
    for level in {levels[0].item(), levels[-1].item()}:
        yield f"without {whole}", functools.partial(torch.full_like, fill_value=level)
    yield "with this mask inverted", lambda x: torch.where(x == levels[-1], levels[0], levels[-1])
    if mask.ndim > 1 and mask.shape[-1] == mask.shape[-2]:

        def causal(x: Tensor, diagonal: int = 0) -> Tensor:
            seen = _visible(x)
            hidden = levels[0] if seen == levels[-1] else levels[-1]
            return torch.where(torch.ones_like(x, dtype=torch.bool).tril(diagonal), seen, hidden)

        lacks = "hides no padding or anything else"
        if window:
            lacks = f"has no sliding window of {window} positions and hides nothing else"
        yield f"with a mask that is causal, but {lacks},", causal
        yield "with each position seeing the next one too", functools.partial(causal, diagonal=1)
        yield "with a sliding window that reaches one position further back", _wider_window
        yield "with this mask transposed", lambda x: x.mT
        yield "with a mask that is not causal", lambda x: x[..., -1:, :].expand_as(x)


def _masks(region: Region) -> Iterator[Variant]:
    for operation in region.find(f"{_FUSED}|{_MODULE}|masked_fill|where|i?add|mul"):
        is_fused = operation.name in (_FUSED, _MODULE)
        for place, mask in constants(operation):
            for text, function in _other_masks(mask):
                edit = on_argument(place, function)
                if operation.name == _MODULE:  # Given is_causal, it would ignore the mask.
                    edit = functools.partial(_without_is_causal, edit)
                yield Variant(Kind.MASK, text, {operation: edit}, layers=int(not is_fused))


def _without_is_causal(edit: Any, call: Any, *args: Any, **kwargs: Any) -> Any:
    return edit(call, *args, **kwargs | {"is_causal": False})


def _tiled(name: str, options: dict[str, Any]) -> Tensor:
    return torch.cat([options[name]] * (options["query"].shape[-3] // options[name].shape[-3]), -3)


def _tiled_heads(repeated: Tensor, axis: int, heads: int, repeats: int) -> Tensor:
    """Reorder heads from (0, 0, 1, 1) to (0, 1, 0, 1)."""
    split = repeated.reshape(*repeated.shape[:axis], heads, repeats, -1)
    return split.transpose(axis, axis + 1).reshape(repeated.shape)


def _with_heads(heads: int, call: Any, *args: Any, **kwargs: Any) -> Tensor:
    def split(x: Tensor, count: int) -> Tensor:
        return x.transpose(1, 2).flatten(2).unflatten(2, (count, -1)).transpose(1, 2)

    result = call(*(split(x, heads) for x in args[:3]), *args[3:], **kwargs)
    return split(result, args[0].shape[1])


def _scales_and_heads(region: Region) -> Iterator[Variant]:
    text = "with the heads of the keys and values tiled (0, 1, 0, 1), not repeated (0, 0, 1, 1),"
    # transformers repeats the heads by an `expand` of a new axis, which follows theirs.
    repeats: dict[Operation, Edit] = {}
    for operation in region.find("repeat_interleave|expand", upstream=True):
        before, after = first_shape(operation), operation.outputs[0].shape
        grown = [i for i, (m, n) in enumerate(zip(before, after, strict=False)) if m and n > m]
        if len(grown) == 1 and operation.outputs[0].uses_params:
            axis = grown[0] - (operation.name == "expand")
            count = after[grown[0]] // before[grown[0]]
            repeats[operation] = on_result(_tiled_heads, axis, before[axis], count)
    if repeats:
        yield Variant(Kind.HEADS, text, repeats, advice="Use jnp.repeat.")
    for operation in region.find(f"{_FUSED}|{_MODULE}"):
        shape, options = first_shape(operation), operation.options
        if not shape:
            continue
        yield from _scales(region, operation)
        if options.get("enable_gqa"):
            tiled = {name: functools.partial(_tiled, name) for name in ("key", "value")}
            yield Variant(Kind.HEADS, text, changed(operation, **tiled), advice="Use jnp.repeat.")
        in_torch = options.get("num_heads") or shape[1]
        for heads in {1, 2, 4, 8, 12, 16, shape[-1]} - {in_torch}:
            edits = changed(operation, num_heads=heads)
            if operation.name == _FUSED:
                edits = {operation: functools.partial(_with_heads, heads)}
            yield Variant(Kind.HEADS, f"with {heads} heads in place of {in_torch}", edits)


CAUSES = (_scales_and_heads, _masks)
