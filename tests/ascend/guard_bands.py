"""Gives a kernel copies of its buffers, with bands round each that show any access outside it."""

import ctypes
import mmap
from collections import defaultdict

_BAND = 1 << 26  # Wider than any tile's reach. It takes addresses, but no memory.
_LARGEST_COPY = 1 << 30  # Views that span more are mostly gaps, and are used where they lie.
_POISON = b"\xff"  # NaN in every float dtype.

_libc = ctypes.CDLL(None)
_libc.mprotect.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


class OverrunError(AssertionError):
    pass


def forbid_access(address, size):
    assert _libc.mprotect(address, size, 0) == 0


def _span(tensor):
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


class _GuardedCopy:
    """The bytes from `begin` to `end`, between two bands that fault when touched.

    The copy ends where the second band begins. The rest of its first page holds poison, which is checked.
    """

    def __init__(self, begin, end):
        self.begin, self.size = begin, end - begin
        self.slack = -self.size % mmap.PAGESIZE
        self.region = mmap.mmap(-1, 2 * _BAND + self.slack + self.size, flags=mmap.MAP_PRIVATE)
        start = ctypes.addressof(ctypes.c_char.from_buffer(self.region))
        self.address = start + _BAND + self.slack
        for band in (start, self.address + self.size):
            forbid_access(band, _BAND)
        self.region[_BAND : _BAND + self.slack] = _POISON * self.slack
        ctypes.memmove(self.address, begin, self.size)

    def write_back(self):
        if self.region[_BAND : _BAND + self.slack] != _POISON * self.slack:
            raise OverrunError("a kernel wrote before the start of a buffer")
        ctypes.memmove(self.begin, self.address, self.size)


class GuardedBuffers:
    """Views of one storage share a copy, so they still alias each other."""

    def __init__(self, tensors):
        spans = defaultdict(list)
        for tensor in tensors:
            if tensor.numel():
                spans[tensor.untyped_storage().data_ptr()] += _span(tensor)
        self._copies = {
            storage: _GuardedCopy(min(ends), max(ends))
            for storage, ends in spans.items()
            if max(ends) - min(ends) <= _LARGEST_COPY
        }

    def address(self, tensor):
        if not tensor.numel():
            return 0
        copy = self._copies.get(tensor.untyped_storage().data_ptr())
        return tensor.data_ptr() + (0 if copy is None else copy.address - copy.begin)

    def write_back(self):
        for copy in self._copies.values():
            copy.write_back()
