"""Lifting a pair of optimizers: both sides step in float64, whatever dtypes they cast to."""

import contextlib
import functools
from collections.abc import Iterator

import torch

from parity_tests._lifting import OptaxLifting

from ._torch import InFloat64


class Lifting(OptaxLifting):
    """Lifts both sides."""

    @functools.cached_property
    def _torch_mode(self) -> InFloat64:
        return InFloat64()

    @contextlib.contextmanager
    def in_torch(self) -> Iterator[None]:
        """Return a context for building a PyTorch optimizer and for stepping it."""
        default = torch.get_default_dtype()
        torch.set_default_dtype(torch.float64)
        try:
            with torch.compiler.set_stance("force_eager"), self._torch_mode:
                yield
        finally:
            torch.set_default_dtype(default)
