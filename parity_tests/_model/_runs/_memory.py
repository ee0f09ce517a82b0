"""Keeping the peak of one run from adding to that of the next."""

import ctypes
import gc
import platform

_LARGE_MODEL = 10**7


def free_memory(parameters: int) -> None:
    """Give back what earlier runs of a large model have left."""
    if parameters > _LARGE_MODEL:
        gc.collect()  # A cycle of references can hold a whole tree of weights.
        if platform.libc_ver()[0] == "glibc":  # It keeps what PyTorch frees, and may not reuse it.
            ctypes.CDLL(None).malloc_trim(0)
