"""A pair of optimizers with the cases to check it on, as the command line takes it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from parity_tests._report import Report

from ._compare import compare


@dataclass(frozen=True)
class Case:
    """One choice of hyperparameters for a `Pair`.

    Attributes:
        description: What the case is for.
        options: Keyword arguments for both of the pair's factories.
        settings: Keyword arguments for `compare`, over those of the pair.
    """

    description: str
    options: Mapping[str, Any] = field(default_factory=dict)
    _: KW_ONLY
    settings: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Pair:
    """Two optimizers that should be equal, for `optax-parity check my_module:my_pair`.

    Attributes:
        make_torch: `(params, **options)` to an optimizer or (optimizer, scheduler).
        make_optax: `(**options)` to a transformation; or the transformation itself.
        cases: The options to try. By default there is one case, with none.
        settings: Keyword arguments for `compare`, in every case.
        bad_inputs: Options that both factories must refuse, each with a pattern that the error
            must match as its description. They are for tests; the command does not run them.

    Example:
        >>> import optax, torch
        >>> pair = Pair(
        ...     lambda params, rate: torch.optim.SGD(params, lr=rate),
        ...     lambda rate: optax.sgd(rate),
        ...     cases=[Case("slow", {"rate": 1e-3}), Case("fast", {"rate": 0.5})],
        ... )
        >>> all(pair.compare(case, steps=10) for case in pair.cases)
        True
    """

    make_torch: Callable[..., Any]
    make_optax: Any
    _: KW_ONLY
    cases: Sequence[Case] = (Case("defaults"),)
    settings: Mapping[str, Any] = field(default_factory=dict)
    bad_inputs: Sequence[Case] = ()

    def __post_init__(self) -> None:
        if not self.cases or not all(isinstance(case, Case) for case in self.cases):
            raise ValueError(f"cases must hold at least one Case, and nothing else: {self.cases!r}")

    def compare(self, case: Case, **settings: Any) -> Report:
        """Run `compare` on one case. `settings` go over those of the case and the pair."""
        is_built = hasattr(self.make_optax, "update")
        return compare(
            lambda params: self.make_torch(params, **case.options),
            self.make_optax if is_built else self.make_optax(**case.options),
            **{**self.settings, **case.settings, **settings},
        )
