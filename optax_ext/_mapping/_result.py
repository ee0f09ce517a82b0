"""The result of matching a model."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from optax_ext._runs import Conversion, Piece

from ._matching import Match
from ._stacks import Stacks


@dataclass
class Matched:
    """What `match_model` found. The last five fields are filled only for a converter.

    Attributes:
        params: The matches in the tree of parameters.
        buffers: Those in the tree of buffers.
        stacks: The stacked leaves.
        ignored: The names of the tensors that the user has left out.
        names_fail: Whether matching by name has met a problem.
        kept: The JAX model's own values for each leaf that no match names.
        pieces: The parts of those leaves that tensors fill.
        placed: Where the converter puts every weight.
        unfilled: The leaves that the converter does not fill.
        not_held: The trained tensors that the parameters lack, each with the leaf outside them
            that the converter fills from it, if there is one.
        cut: The tensors of which it keeps only some entries.
    """

    params: Sequence[Match] = ()
    buffers: Sequence[Match] = ()
    stacks: Stacks = field(default_factory=Stacks)
    ignored: set[str] = field(default_factory=set)
    names_fail: bool = False
    kept: dict[str, Any] = field(default_factory=dict)
    pieces: list[Piece] = field(default_factory=list)
    placed: list[Piece] = field(default_factory=list)
    unfilled: list[str] = field(default_factory=list)
    not_held: dict[str, str | None] = field(default_factory=dict)
    cut: list[str] = field(default_factory=list)

    @property
    def conversion(self) -> Conversion:
        return Conversion(self.pieces, list(self.kept))
