"""The entry for the GEMM in kernels_cuda/sm90/: which operands it takes, and its launch shape."""

import contextlib
import ctypes
import functools
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from fusedops.gpu import kernels
from fusedops.gpu.contests import contest_of
from fusedops.gpu.kernels import Gemm
from fusedops.gpu.table import Entry
from fusedops.native import first_use, gpu
from fusedops.sizes import ceil_div
from fusedops.weights.formats import FORMATS, WHOLE_ROW

# For each height of tile, the numbers of warpgroups that have registers enough.
WARPGROUPS = {32: (1, 2, 3, 4), 64: (1, 2, 3, 4), 128: (1, 2, 3), 256: (2,)}
_WARPGROUP_OUTPUTS = 64
_SHARED_BYTES = 220 << 10  # Of an SM.
_LEAST_SPLIT_INPUTS = 512


class Shape(NamedTuple):
    """A launch shape that suits any size of GEMM."""

    height: int  # The rows of x in a tile.
    warpgroups: int
    splits_k: int  # 1 if K is split until the blocks fill the GPU, or else 0.
    blocks_per_sm: int  # They share its shared memory.

    def tiles(self, m: int, n: int) -> int:
        return ceil_div(n, _WARPGROUP_OUTPUTS * self.warpgroups) * ceil_div(m, self.height)

    def splits(self, m: int, n: int, k: int, sms: int) -> int:
        return max(min(self.splits_k * self.blocks_per_sm * sms // self.tiles(m, n), k // _LEAST_SPLIT_INPUTS), 1)


_forced_shape: Shape | None = None


@contextlib.contextmanager
def forced_shape(shape: Shape) -> Iterator[None]:
    global _forced_shape
    original, _forced_shape = _forced_shape, shape
    try:
        yield
    finally:
        _forced_shape = original


@functools.lru_cache(maxsize=1024)
def candidates(m: int, n: int, k: int, sms: int) -> list[Shape]:
    """The shapes worth timing, first those whose busiest SM has the least to do. This only prunes the search."""

    def cost(shape: Shape) -> float:
        splits = shape.splits(m, n, k, sms)
        per_input = shape.warpgroups * max(shape.height / 32, 2.5) + 1 + shape.height / 64
        waves = ceil_div(shape.tiles(m, n) * splits, sms)
        return waves * (k / splits * per_input + 1500) + (splits > 1) * (3000 + splits * m * n / 200)

    heights = [height for height in WARPGROUPS if min(m / 2, 128) <= height < 2 * max(m, 32)]
    shapes = [
        Shape(height, warpgroups, splits_k, blocks)
        for height, splits_k, blocks in itertools.product(heights, (0, 1), (1, 2))
        for warpgroups in WARPGROUPS[height]
        if blocks == 1 or warpgroups <= (2 if height <= 64 else 1)
    ]
    return sorted((each for each in shapes if not each.splits_k or each.splits(m, n, k, sms) > 1), key=cost)


def _has_words(tensor: Tensor | None, dtypes: tuple[torch.dtype, ...], alignment: int) -> bool:
    """Whether the kernel, whose indices have 32 bits, can reach each row at a multiple of `alignment` bytes."""
    if tensor is None:
        return True
    stride = tensor.stride(0) * tensor.element_size()
    is_aligned = (tensor.data_ptr() | stride) % alignment == 0
    return tensor.dtype in dtypes and is_aligned and (len(tensor) + 256) * tensor.stride(0) < 1 << 31


def _accepts(call: Gemm) -> bool:
    if call.has_rows or call.x.dtype.itemsize != 2 or not gpu.is_hopper(call.x.device):
        return False
    row, floats = FORMATS[call.format], (call.x.dtype, torch.float32)
    return (
        not row.has_planes
        and (row.bits == 4 or call.group == WHOLE_ROW)
        and call.k % 64 == 0
        and call.n % (16 if call.activation is None else 32) == 0
        and call.k < 1 << 20
        and call.m * call.n < 1 << 31
        and _has_words(call.x, floats, 16)
        and _has_words(call.out, floats, 4)
        and _has_words(call.residual, floats, 2)
        and (call.bias is None or call.bias.dtype in floats)
        and (call.weight_scale is None or call.weight_scale.data_ptr() % 16 == 0)
        and isinstance(first_use.hopper_library(), Path)
    )


@functools.cache
def _launcher() -> int | None:
    return ctypes.cast(ctypes.CDLL(str(first_use.hopper_library())).fusedops_hopper_gemm, ctypes.c_void_p).value


def _launch(call: Gemm) -> Tensor:
    sms, verdict = (
        torch.cuda.get_device_properties(call.x.device).multi_processor_count,
        first_use.verdict(first_use.LIBRARY),
    )
    timed = verdict.shapes.get(contest_of(call) or "") if verdict else None
    rows = call.m if call.group_sizes is None else ceil_div(call.m, len(call.group_sizes))
    shape = _forced_shape or (Shape(*timed) if timed else candidates(rows, call.n, call.k, sms)[0])
    splits = shape.splits(call.m, call.n, call.k, sms) if call.group_sizes is None else 1
    shared_bytes, blocks = _SHARED_BYTES // shape.blocks_per_sm, sms * shape.blocks_per_sm
    kernels.hopper_gemm(*call, _launcher(), shape.height, shape.warpgroups, splits, shared_bytes, blocks)
    return call.out


# We have never timed it, so it serves only where the first-use check has found it fastest.
ENTRY = Entry("hopper", _accepts, _launch, pays=lambda call: False)
