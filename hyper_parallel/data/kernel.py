"""The decorator for compiled hot loops."""

from collections.abc import Callable
from typing import Any

from numba import njit


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile on first use, release the GIL, and cache on disk wherever numba finds a writable folder.

    numba's cache notices edits to a kernel's own file only, so kernels that call each other share a file.
    """
    try:
        return njit(nogil=True, cache=True)(function)
    except RuntimeError:  # a read-only install with no writable home
        return njit(nogil=True)(function)
