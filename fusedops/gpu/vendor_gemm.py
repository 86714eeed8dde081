"""The GEMM entries that go through cuBLAS or hipBLASLt. Our kernels dequantise, and apply the epilogue."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from fusedops.dtypes import FP8
from fusedops.gpu import kernels, vendor
from fusedops.gpu.kernels import Gemm, is_aligned
from fusedops.gpu.table import Entry
from fusedops.gpu.vendor import Library
from fusedops.sizes import ceil_div, round_up
from fusedops.weights.formats import SCALE_BLOCK, WHOLE_ROW, WeightFormat

# The most that a GEMM takes for expanded weights, and again for accumulators that wait for their epilogue.
SCRATCH_BYTES = 128 << 20

LEAN_ROWS = 16  # Up to here our own kernels stream a weight at the speed of memory, and no table is asked.
# Expanding a weight writes it and reads it again. For one that has 16 bits already, that pays from about 128 rows on an
# H200. Unless it has been timed, a quantised one is expanded only past the largest batch that a graph decodes.
_LEAST_ROWS_TO_UNPACK, _LEAST_ROWS_TO_DEQUANTIZE = 128, 257
_LEAST_GROUP_ROWS = 64  # On average.


def least_rows(*, has_rows: bool, is_quantized: bool) -> int:
    return LEAN_ROWS + 1 if has_rows else _LEAST_ROWS_TO_DEQUANTIZE if is_quantized else _LEAST_ROWS_TO_UNPACK


def _pays(call: Gemm) -> bool:
    return call.m >= least_rows(has_rows=call.has_rows, is_quantized=call.weight_scale is not None)


def _operand_dtype(call: Gemm) -> torch.dtype | None:
    """The 16-bit dtype in which the library can multiply, if there is one."""
    dtype = call.weight_dtype
    if dtype.itemsize == 1:
        dtype = call.x.dtype if call.x_scale is None else torch.bfloat16
    # 8-bit x times its scales may lie outside the range of fp16.
    return None if dtype == torch.float32 or (dtype == torch.float16 and call.scales_x_along_k) else dtype


def _matrix(like: Tensor, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
    """Its rows start on 16-byte boundaries."""
    return like.new_empty(rows, round_up(columns, 16 // dtype.itemsize), dtype=dtype)[:, :columns]


def _parts(count: int, most: int) -> list[slice]:
    """Equal parts of `count`, each a multiple of 16 and at most `most`, as far as that allows."""
    size = min(count, round_up(ceil_div(count, ceil_div(count, max(most // 16, 1) * 16)), 16))
    return [slice(first, min(first + size, count)) for first in range(0, count, size)]


def _in_parts(
    call: Gemm,
    dtype: torch.dtype,
    multiply: Callable[[Tensor, slice, Tensor, slice], None],
    *,
    adds_residual: bool = False,
    padded_rows: int | None = None,
) -> Tensor:
    """`multiply(target, rows of x, some rows of the weight in dtype, which those are)` writes a part of the product."""
    out, is_swiglu, m = call.out, call.activation is not None, padded_rows or call.m
    # The FP8 library is only ever given a contiguous result.
    is_whole = not (call.has_row_scales or is_swiglu or call.bias is not None or dtype == FP8)
    writes_out = is_whole and (adds_residual or call.residual is None) and out.dtype in (torch.float32, dtype)
    # The gate and up are the largest sums in a model, so they are rounded here as they are in PyTorch.
    sums_dtype = dtype if is_swiglu and not call.has_row_scales and out.dtype == dtype else torch.float32

    if call.has_rows:
        column_parts, weights = [slice(0, call.n)], call.weight
    else:
        # For SwiGLU, eight gates alternate with their eight ups in an expanded weight.
        all_columns = 2 * round_up(call.n // 2, 8) if is_swiglu else call.n
        column_parts = _parts(all_columns, SCRATCH_BYTES // (call.k * dtype.itemsize))
        weights = _matrix(out, column_parts[0].stop, call.k, dtype)
    width = column_parts[0].stop
    row_parts = [slice(0, m)] if writes_out else _parts(m, SCRATCH_BYTES // (width * sums_dtype.itemsize))
    sums = out if writes_out else out.new_empty(row_parts[0].stop * width, dtype=sums_dtype)

    for columns in column_parts:
        count = columns.stop - columns.start
        if not call.has_rows:
            kernels.expand_weights(*call, weights[:count], columns.start)
        for rows in row_parts:
            target = sums[:, columns] if writes_out else sums[: (rows.stop - rows.start) * count].view(-1, count)
            multiply(target, rows, weights[:count], columns)
            if not writes_out:
                kernels.finish_gemm(*call, target[: call.m - rows.start], rows.start, columns.start)
    return out


def _accepts_16_bits(call: Gemm) -> bool:
    return _operand_dtype(call) is not None and (call.is_plain or not call.has_rows)


def _in_16_bits(call: Gemm, adds_residual: bool = False) -> Tensor:
    dtype, x = _operand_dtype(call), call.x
    assert dtype is not None
    if x.dtype != dtype:
        kernels.expand_inputs(*call, x := _matrix(x, call.m, call.k, dtype))

    def multiply(target: Tensor, rows: slice, weights: Tensor, columns: slice) -> None:
        residual = None
        if adds_residual and call.residual is not None:
            # Unless it gets the very same tensor for both, PyTorch first copies the residual to the result.
            residual = target if call.residual is call.out else call.residual[:, columns]
        vendor.product(target, x[rows], weights, residual)

    return _in_parts(call, dtype, multiply, adds_residual=adds_residual)


def _accepts_residual(call: Gemm) -> bool:
    if call.residual is None or call.bias is not None or call.has_row_scales or not _accepts_16_bits(call):
        return False
    dtype = call.out.dtype
    return call.residual.dtype == dtype and (
        vendor.ADDS_TO_FP32 if dtype == torch.float32 else dtype == _operand_dtype(call)
    )


def fp8_library(n: int, k: int, group: int, device: torch.device) -> Library | None:
    """The library that multiplies such an FP8 weight by an FP8 x whose scales cover the same inputs."""
    if group == WHOLE_ROW:
        library, fits = Library.FP8_PRODUCT, k % 16 == 0
    else:
        library, fits = Library.BLOCK_FP8_PRODUCT, k % SCALE_BLOCK == 0 and k > SCALE_BLOCK
    return library if fits and n % 16 == 0 and library in vendor.libraries_of(device) else None


def _fp8_library_of(call: Gemm) -> Library | None:
    if call.format != WeightFormat.FP8 or call.x.dtype != FP8 or call.x_scale is None or not is_aligned(call.x):
        return None
    has_like_scales = call.x_scale.shape[1] == ceil_div(call.k, call.group or call.k)
    return fp8_library(call.n, call.k, call.group, call.x.device) if has_like_scales else None


def _in_fp8(call: Gemm) -> Tensor:
    return _in_parts(call, FP8, lambda target, rows, weights, _: vendor.fp8_product(target, call.x[rows], weights))


def _in_block_fp8(call: Gemm) -> Tensor:
    assert call.x_scale is not None
    assert call.weight_scale is not None
    x, x_scales = call.x, call.x_scale.T
    if spare_rows := -call.m % 4:
        x, x_scales = pad(x.view(torch.uint8), (0, 0, 0, spare_rows)).view(FP8), pad(x_scales, (0, spare_rows))
    scales = call.weight_scale.view(torch.float32).transpose(0, 1).flatten(1)
    if call.activation is not None and not call.has_rows:
        scales = scales.unflatten(1, (2, -1, 8)).transpose(1, 2).flatten(1)

    def multiply(target: Tensor, rows: slice, weights: Tensor, columns: slice) -> None:
        vendor.block_fp8_product(target, x[rows], weights, x_scales[:, rows], scales[:, columns])

    return _in_parts(call, FP8, multiply, padded_rows=len(x))


def _accepts_groups(call: Gemm) -> bool:
    """The library takes only bf16, and gives only bf16. Expanding every expert would cost what it saves."""
    assert call.group_sizes is not None
    return (
        call.is_plain
        and call.bias is None
        and call.x.dtype == call.out.dtype == torch.bfloat16
        and len(call.weight) == len(call.group_sizes) < 1024
        and call.m < 1 << 31
        and call.n % 8 == call.k % 8 == 0
        and is_aligned(call.x)
        and (is_aligned(call.weight) or is_aligned(call.weight.mT))
        and Library.GROUPED_PRODUCT in vendor.libraries_of(call.x.device)
    )


def _in_groups(call: Gemm) -> Tensor:
    offsets = kernels.group_offsets(call.group_sizes, call.m)
    out = torch._grouped_mm(call.x, call.weight.mT, offsets[1:])
    kernels.zero_tail(out, offsets)
    return out


FP8_BY_ROWS = Entry("vendor_fp8", lambda call: _fp8_library_of(call) is Library.FP8_PRODUCT, _in_fp8, _pays)
FP8_BY_BLOCKS = Entry(
    "vendor_block_fp8", lambda call: _fp8_library_of(call) is Library.BLOCK_FP8_PRODUCT, _in_block_fp8, _pays
)
WITH_RESIDUAL = Entry("vendor_residual", _accepts_residual, lambda call: _in_16_bits(call, adds_residual=True), _pays)
IN_16_BITS = Entry("vendor", _accepts_16_bits, _in_16_bits, _pays)
GROUPED = Entry("vendor", _accepts_groups, _in_groups, lambda call: call.m >= _LEAST_GROUP_ROWS * len(call.weight))
