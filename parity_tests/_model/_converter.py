"""What is wrong with a port's converter, and what is worth knowing about it."""

from collections import Counter
from collections.abc import Callable, Iterator

from _optax_ext_common import some
from optax_ext._mapping import Matched
from parity_tests._report import Finding, Kind

from ._runs import ModelPair


def converter_findings(
    mapping: Matched, bear_on_loss: Callable[[list[str]], list[str]]
) -> Iterator[Finding]:
    """Yield the leaves that it leaves unfilled, and the trained tensors that JAX cannot train."""
    if paths := mapping.unfilled:
        text = f"it leaves {some(paths)} unfilled. If that is meant, name the leaf in ignore."
        yield Finding(Kind.CONVERTER, text, leaves=paths, stage="forward", module="", modules=[""])
    used = bear_on_loss(list(mapping.not_held))
    if names := [name for name in used if not mapping.not_held[name]]:
        text = f"it puts {some(names)} in no leaf, though PyTorch's loss depends on that."
        yield _finding(Kind.CONVERTER, "forward", text, names)
    if names := [name for name in used if mapping.not_held[name]]:
        leaves = some([str(mapping.not_held[name]) for name in names])
        text = f"PyTorch trains {some(names)}, but in JAX {leaves} is no parameter."
        yield _finding(Kind.FROZEN, "backward", text, names)


def _finding(kind: Kind, stage: str, text: str, leaves: list[str]) -> Finding:
    modules = list(dict.fromkeys(name.rpartition(".")[0] for name in leaves))
    return Finding(kind, text, leaves=leaves, stage=stage, module=modules[0], modules=modules)


def converter_notes(models: ModelPair) -> Iterator[str]:
    """Yield the ways in which the JAX model is the same function, but may train differently."""
    mapping, pieces = models.jax.mapping, models.jax.mapping.pieces
    if paths := sorted(mapping.kept.keys() - {*mapping.unfilled, *(x.path for x in pieces)}):
        yield f"Left at JAX's own values: {some(paths)}. Keep the optimizer off it."
    sizes = Counter[str]()
    for piece in pieces:
        sizes[piece.name] += piece.size
    if names := [x.name for x in models.trained if sizes[x.name] > x.size]:
        yield f"The converter copies {some(names)} twice or more. In training the copies may part."
    if paths := list(dict.fromkeys(x.path for x in pieces if (x.scale, x.offset) != (1, 0))):
        yield f"The converter scales or offsets {some(paths)}. That may change how it trains."
