"""Facts read from the text of an HLO module."""

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

_HEADER = re.compile(r"(ENTRY )?%?([\w.-]+) .*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%?([\w.-]+) = (.*?) ([a-z][\w-]*)\((.*?)\)(.*)")
_COLLECTIVE = re.compile(r"all-(gather|reduce|to-all)|collective-|reduce-scatter")
_MOVES = {"convert", "bitcast", "copy", "reshape", "transpose", "slice", "broadcast"}


class Instruction(NamedTuple):
    name: str
    shape: str
    op: str
    operands: list[str]
    rest: str

    @property
    def callee(self) -> str:
        return re.findall(r"(?:calls|to_apply)=%?([\w.-]+)", self.rest)[0]


class Value(NamedTuple):
    """A result that depends on the gradients."""

    roundings: int  # The fewest on any path from them.
    rounded: bool  # Whether it has low precision already, so that another rounding is no change.


class Module:
    """The computations of a module, before or after optimization."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.computations: dict[str, list[Instruction]] = {}
        for line in text.splitlines():
            if header := _HEADER.match(line):
                body = self.computations[header[2]] = []
                if header[1]:
                    self.entry = header[2]
            elif found := _INSTRUCTION.match(line):
                name, shape, op, operands, rest = found.groups()
                names = re.findall(r"[\w.-]+", re.sub(r"/\*.*?\*/", "", operands))
                body.append(Instruction(name, shape, op, names, rest))

    def instructions(self) -> Iterator[Instruction]:
        for body in self.computations.values():
            yield from body

    def aliased(self) -> int:
        """How many arguments hand their buffer to a result."""
        return len(re.findall(r"(?:may|must)-alias", self.text.partition("\n")[0]))

    def host_calls(self) -> int:
        """How many instructions call Python or wait for the host."""
        host = re.compile(r'is_host_transfer=true|custom_call_target="[^"]*callback')
        return sum(
            x.op in ("infeed", "outfeed") or bool(host.search(x.rest)) for x in self.instructions()
        )

    def fusions(self) -> int:
        """How many fusions there are, apart from those inside others."""
        fused = {x.callee for x in self.instructions() if x.op == "fusion"}
        outer = (body for name, body in self.computations.items() if name not in fused)
        return sum(x.op == "fusion" for body in outer for x in body)

    def largest_exchange(self) -> int:
        """The number of entries in the largest array that a collective gives one chip."""
        shapes = " ".join(x.shape for x in self.instructions() if _COLLECTIVE.match(x.op))
        arrays = re.findall(r"\[([\d,]+)\]", shapes)
        return max((math.prod(map(int, dims.split(","))) for dims in arrays), default=0)

    def roundings(self, leaves: int) -> int:
        """The fewest roundings to 16 bits on any path from a gradient to a new parameter.

        A rounding is a `reduce-precision`, or a 16-bit array in memory. A cast inside a fusion is
        not one, since XLA is free to keep more precision there. A loop counts as one operation.
        The gradients are the last `leaves` arguments, and the parameters the first results.
        """
        count = sum(x.op == "parameter" for x in self.computations[self.entry])
        arguments = [None] * (count - leaves) + [Value(0, True)] * leaves
        least = _least(self._follow(self.entry, arguments)[:leaves])
        if least is None:
            raise ValueError("the new parameters do not depend on the gradients")
        return least.roundings

    def _follow(self, computation: str, arguments: list[Any], fused: bool = False) -> Any:
        """The `Value` of a computation's result: None for a constant, a list for a tuple."""
        values: dict[str, Any] = {}
        for x in self.computations[computation]:
            inputs = [values.get(name) for name in x.operands]
            stored = not fused and x.shape.startswith(("bf16", "f16"))
            if x.op == "parameter":
                value = arguments[int(x.operands[0])]
                if computation == self.entry and value:
                    value = Value(0, stored)
            elif x.op in ("fusion", "call"):
                value = self._follow(x.callee, inputs, fused or x.op == "fusion")
            elif x.op == "tuple":
                value = inputs
            elif x.op == "opt-barrier":
                value = inputs[0]
            elif x.op == "get-tuple-element" and isinstance(inputs[0], list):
                value = inputs[0][int(re.findall(r"index=(\d+)", x.rest)[0])]
            elif (value := _least(inputs)) and x.op not in _MOVES and not stored:
                value = Value(value.roundings, value.rounded and x.op == "reduce-precision")
            if isinstance(value, Value) and (stored or x.op == "reduce-precision"):
                value = Value(value.roundings + (not value.rounded), True)
            values[x.name] = value
        return value


def _least(values: Any) -> Value | None:
    if not isinstance(values, list):
        return values
    found = filter(None, map(_least, values))
    return min(found, key=lambda value: (value.roundings, not value.rounded), default=None)
