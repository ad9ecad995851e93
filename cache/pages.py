"""Memory straight from the system, for the CPU kernels. MLX's own is written once over before it is handed out."""

import contextlib
import mmap
from typing import Any

import numpy as np

_HUGE_PAGE = 2 << 20
LINE = 64  # bytes in a cache line


def allocate(nbytes: int) -> Any:
    """Zeroed, page-aligned bytes that take no memory until they are touched; in huge pages where those pay."""
    memory = mmap.mmap(-1, max(nbytes, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if nbytes >= _HUGE_PAGE:
        with contextlib.suppress(OSError):  # a kernel built without them
            memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8, nbytes)


def carve(sizes: list[int]) -> list[Any]:
    """Pieces of one allocation, each starting on a cache line."""
    ends = np.cumsum([-(-size // LINE) * LINE for size in sizes], dtype=np.int64)
    return [piece[:size] for piece, size in zip(np.split(allocate(ends[-1] if sizes else 0), ends), sizes)]


def address(array: Any) -> int:
    return int(array.__array_interface__["data"][0])
