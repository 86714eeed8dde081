"""Memory for weights: on huge pages where the system has them, since streaming misses the TLB at each page."""

import contextlib
import ctypes
import mmap
import sys

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20


def allocate_bytes(size: int, device: torch.device) -> Tensor:
    if device.type != "cpu" or size < _HUGE_PAGE or not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.empty(size, dtype=torch.int8, device=device)
    # The slack for alignment is never touched and the tail keeps small pages, so neither wastes memory.
    region = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    start = -torch.frombuffer(region, dtype=torch.int8).data_ptr() % _HUGE_PAGE
    with contextlib.suppress(OSError):  # The system may be built without them.
        region.madvise(mmap.MADV_HUGEPAGE, start, size // _HUGE_PAGE * _HUGE_PAGE)
    return torch.frombuffer(region, dtype=torch.int8, offset=start, count=size)


def release_freed_memory() -> None:
    """glibc keeps the holes that packing's temporaries leave between weights, which add up to tens of megabytes."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
