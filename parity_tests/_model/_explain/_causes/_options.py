"""Variants in which one option of a function has another value."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from parity_tests._report import Kind

from ..._locate import Region
from ._variant import Variant, changed, first_shape


def other_eps(region: Region) -> Iterator[Variant]:
    for operation in region.find("(layer|rms|batch|group|instance)_norm|normalize"):
        in_torch = operation.options.get("eps") or torch.finfo(torch.float32).eps
        for eps in region.alternatives(in_torch, 1e-30, 0.02, 1e-6, 1e-5):
            text = f"with eps={eps:g} in place of {in_torch:g}"
            yield Variant(Kind.EPS, text, changed(operation, eps=eps))


def _likely(region: Region, shape: tuple[int, ...]) -> list[tuple[str, Kind, str, Iterable[Any]]]:
    """Return functions, each with one of its options and the values that a port may give that."""
    flags, channels = (False, True), max(shape[1:2], default=0)
    divisors = [n for n in range(1, channels + 1) if channels % n == 0]
    return [
        ("leaky_relu", Kind.ACTIVATION, "negative_slope", region.alternatives(0, 1e-3, 0.99)),
        ("batch_norm", Kind.NORMALISATION, "training", flags),
        ("group_norm", Kind.NORMALISATION, "num_groups", divisors),
        ("var|std", Kind.NORMALISATION, "correction", (0, 1)),
        ("var|std", Kind.NORMALISATION, "unbiased", flags),
        ("(log_)?softmax|normalize", Kind.AXES, "dim", range(len(shape))),
        ("pad", Kind.PADDING, "mode", ("constant", "circular", "reflect", "replicate")),
        ("avg_pool.d", Kind.PADDING, "count_include_pad", flags),
        ("scaled_dot_product_attention", Kind.MASK, "is_causal", flags),
        ("huber_loss", Kind.LOSS, "delta", region.alternatives(0, 1e-3, 1e3, 1)),
        ("smooth_l1_loss", Kind.LOSS, "beta", region.alternatives(0, 1e-3, 1e3, 1)),
        ("linear|conv.*", Kind.OPERATION, "bias", [None]),
        ("conv.d", Kind.OPERATION, "dilation", [1]),
        ("interpolate", Kind.RESIZING, "align_corners", flags),
    ]


def _other_values(region: Region) -> Iterator[Variant]:
    for operation in region.suspects + [x for x in region.upstream if x.name == "pad"]:
        rows = _likely(region, first_shape(operation))
        for _, kind, name, values in (x for x in rows if re.fullmatch(x[0], operation.name)):
            in_torch = operation.options.get(name, "the default")
            for value in (each for each in values if each != in_torch):
                text = f"with {name}={value!r} in place of {in_torch}"
                text = "without this bias" if name == "bias" else text
                also = {"padding": "same"} if name == "dilation" else {}
                edits = changed(operation, **{name: value}, **also)
                yield Variant(kind, text, edits, layers=int(kind is Kind.OPERATION))


CAUSES = (other_eps, _other_values)
