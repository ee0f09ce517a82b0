"""The trees in an Optax state, by field. A quantised field is two: `mu`, and `mu.scales`."""

from collections.abc import Iterable, Mapping
from typing import Any

from optax_ext._core import PyTree, is_quantized

SCALES = ".scales"


def read_fields(state: Any, fields: Iterable[str]) -> dict[str, PyTree]:
    """None for a field that the state lacks."""
    trees = {}
    for field in fields:
        slot: Any = getattr(state, field.removesuffix(SCALES), None)
        codes, scales = slot if is_quantized(slot) else (slot, None)
        trees[field] = scales if field.endswith(SCALES) else codes
    return trees


def with_fields(state: Any, trees: Mapping[str, PyTree]) -> Any:
    """The inverse of `read_fields`."""

    def slot(field: str) -> Any:
        old = getattr(state, field)
        if is_quantized(old):
            return old._replace(codes=trees[field], scales=trees[field + SCALES])
        return trees[field]

    return state._replace(**{field: slot(field) for field in trees if not field.endswith(SCALES)})
