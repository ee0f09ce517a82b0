"""A call that is not made yet, so that it can be compared, printed and saved."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import optax


@dataclass(frozen=True, repr=False)
class Call:
    function: Callable[..., Any]
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)

    def build(self) -> Any:
        return self.function(*map(built, self.args), **built(dict(self.kwargs)))

    def __repr__(self) -> str:
        """The call as it would be written, without the arguments that are at their defaults."""
        usual = {k: p.default for k, p in inspect.signature(self.function).parameters.items()}
        named = [f"{k}={_text(v)}" for k, v in self.kwargs.items() if v != usual.get(k)]
        return f"{self.function.__name__}({', '.join([*map(_text, self.args), *named])})"


def built(value: Any) -> Any:
    """The value, with any calls in it made."""
    if isinstance(value, list):
        return [built(item) for item in value]
    if isinstance(value, dict):
        return {key: built(item) for key, item in value.items()}
    return value.build() if isinstance(value, Call) else value


class DescribedTransformation(optax.GradientTransformationExtraArgs):
    description: Call


def build_transformation(description: Call | None) -> DescribedTransformation | None:
    """The transformation, which keeps its description so that it can be saved."""
    if description is None:
        return None
    tx = DescribedTransformation(*description.build())
    tx.description = description
    return tx


def _text(value: Any) -> str:
    return getattr(value, "__name__", "schedule") if callable(value) else repr(value)
