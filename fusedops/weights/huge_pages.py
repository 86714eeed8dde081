"""Memory for weights and KV caches, on huge pages where the system has them. Streaming misses the TLB at each page."""

import contextlib
import ctypes
import mmap
import sys

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20
_HAS_HUGE_PAGES = hasattr(mmap, "MADV_HUGEPAGE")


def allocate_bytes(size: int, device: torch.device) -> Tensor:
    if device.type != "cpu" or size < _HUGE_PAGE or not _HAS_HUGE_PAGES:
        return torch.empty(size, dtype=torch.int8, device=device)
    return _mapped(size, small_bytes=0)


def reserve_bytes(size: int, *, fills_in_order: bool) -> Tensor:
    """CPU memory that is committed only as it is written.

    Memory that fills from its start gets huge pages, which spare a prefill a fault for every 4 KiB. The start itself
    keeps small ones, so that a short request commits no more than it writes.
    """
    if not fills_in_order or size < 2 * _HUGE_PAGE or not _HAS_HUGE_PAGES:
        # Under `torch.use_deterministic_algorithms`, `torch.empty` fills its result, and so commits all of it.
        return torch.empty(0, dtype=torch.int8, device="cpu").set_(torch.UntypedStorage(size))
    return _mapped(size, small_bytes=_HUGE_PAGE)


def _mapped(size: int, small_bytes: int) -> Tensor:
    # The slack for alignment is never touched and the tail keeps small pages, so neither wastes memory.
    region = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    start = -torch.frombuffer(region, dtype=torch.int8).data_ptr() % _HUGE_PAGE
    with contextlib.suppress(OSError):  # The system may be built without them.
        region.madvise(mmap.MADV_HUGEPAGE, start + small_bytes, size // _HUGE_PAGE * _HUGE_PAGE - small_bytes)
    return torch.frombuffer(region, dtype=torch.int8, offset=start, count=size)


def release_freed_memory() -> None:
    """glibc keeps the holes that packing's temporaries leave between weights, which add up to tens of megabytes."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
