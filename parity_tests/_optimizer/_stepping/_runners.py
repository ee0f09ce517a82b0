"""The two sides together."""

from typing import Any, NamedTuple

import jax
import numpy as np

from optax_ext._core import is_quantized

from .._flat import FlatLayout, Shapes, shortened
from . import _eight_bit
from ._optax_runner import OptaxRunner
from ._precision import HALF_DTYPES
from ._runner import Sides
from ._torch_runner import TorchRunner

SIDES = ("PyTorch", "Optax")  # Their names in a report, in the order of `Runners` and `Both`.


class Runners(NamedTuple):
    """A runner for each side, on the same leaves."""

    torch: TorchRunner
    optax: OptaxRunner

    @classmethod
    def create(cls, sides: Sides, shapes: Shapes, dtype: str, device: Any) -> "Runners":
        """Return runners that have yet to be reset."""
        arguments = sides, FlatLayout(shapes), dtype, device
        return cls(TorchRunner(*arguments), OptaxRunner(*arguments))

    @property
    def layout(self) -> FlatLayout:
        return self.torch.layout

    def reset(self, start: np.ndarray) -> None:
        for runner in self:
            runner.reset(start)

    def state_dtypes(self) -> tuple[str, str]:
        return self.torch.state_dtype(), self.optax.state_dtype()

    def precisions(self) -> tuple[str, str]:
        """Return the coarsest dtype that each side rounds to inside a step."""
        return self.torch.precision, self.optax.precision

    def round_alike(self) -> bool:
        """Whether the sides have one precision, and both or neither keep their state in it."""
        (torch, optax), states = self.precisions(), self.state_dtypes()
        return torch == optax and (torch not in HALF_DTYPES or states.count(torch) != 1)

    def need_lifting(self) -> bool:
        """Whether both sides round inside a step, or one does to half precision.

        8-bit codes cannot be lifted, and torchao's float32 has a tolerance of its own.
        """
        if self.has_eight_bits() or self.torch.torchao_error():
            return False
        precisions = self.precisions()
        return "float64" not in precisions or any(x in HALF_DTYPES for x in precisions)

    def has_eight_bits(self) -> bool:
        """Whether either side would quantise a leaf that is large enough."""
        nodes = jax.tree.leaves(self.optax.state, is_quantized)
        in_torch = _eight_bit.torchao_block_sizes(self.torch.optimizers)
        return bool(in_torch) or any(map(is_quantized, nodes))

    def settle_ties(self) -> None:
        if codes := _eight_bit.torch_codes(self.torch.optimizers, self.torch.params):
            _eight_bit.settle_ties(codes, _eight_bit.optax_codes(self.optax.state))

    def variant(
        self, shapes: Shapes, dtype: str = "float64", sides: Sides | None = None
    ) -> "Runners":
        """Return new runners to probe with, on leaves of these shapes."""
        new = Runners.create(sides or self.torch.sides, shapes, dtype, self.torch.device)
        new.torch.is_probing = new.optax.is_probing = True
        return new

    def for_probing(self) -> "Runners":
        """Return runners whose leaves are small enough to be quick, and to stay out of 8 bits.

        If these are, they are reused, which saves a compile. Their own run must have ended.
        """
        shapes = shortened(self.layout.shapes)
        if self.has_eight_bits():
            shapes = {name: _eight_bit.too_small_to_quantize(s) for name, s in shapes.items()}
        if shapes != self.layout.shapes:
            return self.variant(shapes)
        self.torch.is_probing = self.optax.is_probing = True
        return self
