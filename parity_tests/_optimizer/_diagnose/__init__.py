"""Name the cause of a mismatch, from how each side responds to small probes."""

from ._causes import find_causes, find_clipping
from ._quantization import storage as find_storage

__all__ = ["find_causes", "find_clipping", "find_storage"]
