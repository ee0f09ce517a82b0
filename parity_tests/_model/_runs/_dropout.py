"""Switching JAX's dropout off, while keeping a record of where it would have acted."""

import functools
import itertools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from ._fingerprints import norm
from ._jaxpr import Site
from ._operations import Dropout

_JAX_LAYERS = (
    ("flax.linen", "Dropout", "rate"),
    ("flax.linen", "MultiHeadDotProductAttention", "dropout_rate"),
    ("flax.nnx", "Dropout", "rate"),
    ("flax.nnx", "MultiHeadAttention", "dropout_rate"),
    ("equinox.nn", "Dropout", "p"),
)
_numbers = itertools.count()


class _Mark(NamedTuple):
    """The name that a JAX program gives to the input of a dropout, or to its mask's gradient."""

    number: int
    rate: float
    shared: tuple[int, ...] | None  # The axes along which the mask repeats. None in attention.
    is_gradient: bool = False


def _named(x: Any, mark: Any) -> Any:
    return checkpoint_name(x, mark)


def _name_gradient(mark: _Mark, x: Any, gradient: Any) -> tuple[Any]:
    named = _named((x * gradient).sum(mark.shared, keepdims=True), mark._replace(is_gradient=True))
    return (jnp.where(True, gradient, named),)  # JAX would drop a value that nothing uses.


_marked = jax.custom_vjp(_named, nondiff_argnums=(1,))
_marked.defvjp(lambda x, mark: (_named(x, mark), x), _name_gradient)


def _rate_name(module: Any) -> str | None:
    for library, kind, name in _JAX_LAYERS:
        if isinstance(module, getattr(sys.modules.get(library), kind, ())):
            return name if getattr(module, name) else None
    return None


def call_without_dropout(module: Any, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call a module of Flax or Equinox at a rate of 0, and mark its result if it would drop."""
    if not (name := _rate_name(module)):
        return call(*args, **kwargs)
    rate, is_attention = getattr(module, name), name == "dropout_rate"
    object.__setattr__(module, name, 0.0)
    try:
        result = call(*args, **kwargs)
    finally:
        object.__setattr__(module, name, rate)
    flags = [] if is_attention else list(args[1:2])  # Linen's Dropout takes it by position too.
    flags += [x.get(key) for x in (kwargs, vars(module)) for key in ("deterministic", "inference")]
    if next((flag for flag in flags if flag is not None), False):
        return result
    if is_attention:
        return _named(result, _Mark(next(_numbers), float(rate), None))
    shared = tuple(getattr(module, "broadcast_dims", ()))
    return _marked(result, _Mark(next(_numbers), float(rate), shared))


@functools.cache
def _subclass(kind: Any) -> Any:
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        return call_without_dropout(self, functools.partial(kind.__call__, self), args, kwargs)

    return type(kind)(kind.__name__, (kind,), {"__call__": call})


def switch_off(module: Any) -> None:
    """Have our copy of an NNX or Equinox module go through `call_without_dropout`."""
    if _rate_name(module):
        object.__setattr__(module, "__class__", _subclass(module.__class__))


class JaxDropouts(list[Dropout]):
    """The uses of dropout in a JAX run."""

    def __init__(self) -> None:
        self._waiting: dict[int, list[Dropout]] = {}  # For their gradients, which come in reverse.

    def add(self, array: np.ndarray, site: Site) -> None:
        """Take in a value that the program has named, if the name is one of ours."""
        if not isinstance(mark := site.label, _Mark):
            return
        waiting = self._waiting.setdefault(mark.number, [])
        if mark.is_gradient and waiting:
            waiting.pop().effect = norm(array)
        elif not mark.is_gradient and not site.is_backward:
            size = None if mark.shared is None else norm(array)
            waiting.append(Dropout(mark.rate, site.line, size=size))
            self.append(waiting[-1])
