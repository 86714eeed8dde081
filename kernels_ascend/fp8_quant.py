"""fp8_quant, and the quantiser that the SwiGLU kernels end with."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedops.ops import fp8
from fusedops.ops.fp8 import Fp8Options
from fusedops.sizes import ceil_div

from . import e4m3, tiling
from .device import Unit, kernel, launch, matrix, row_count
from .e4m3 import FP8_MAX
from .releases import extract_slice, to_int8
from .tiles import at_least, const, i64, load_tile, row_max, store_tile

SMALLEST_PEAK = const(fp8.SMALLEST_PEAK)


@triton.jit
def _store_scales(scales, row_stride, word_stride, rows, group, groups, tile, COLUMN_MAJOR: const):
    """`scales` points to the tile's first row. If it points to bytes, they take the exponents, four to a word."""
    PER_WORD: const = 32 // scales.dtype.element_ty.primitive_bitwidth
    if PER_WORD == 4:
        tile = to_int8((tile.to(tl.int32, bitcast=True) << 1 >> 24).to(tl.float32))
    if COLUMN_MAJOR:
        for i in range(tl.minimum(groups, tile.shape[1]).to(tl.int32)):
            column = extract_slice(tile, (0, i), (tile.shape[0], 1), (1, 1))
            first = scales + (group + i) // PER_WORD * word_stride + (group + i) % PER_WORD
            store_tile(first, row_stride, rows, 1, column)
    else:
        store_tile(scales + group, row_stride, rows, groups, tile)


@triton.jit
def store_quantized(
    codes, width, scales, row_stride, word_stride, row, column, rows, columns, tile, owned,
    GROUP: const, ROUND_SCALE: const, COLUMN_MAJOR: const,
):  # fmt: skip
    """Quantises the fp32 tile at `row` and `column`, which is zero past `columns` and in rows that are not `owned`."""
    ROWS: const = tile.shape[0]
    GROUPS: const = tile.shape[1] // GROUP
    groups = tl.reshape(tile, (ROWS * GROUPS, GROUP))
    peak = at_least(row_max(tl.abs(groups)), SMALLEST_PEAK)
    scale = peak / FP8_MAX
    if ROUND_SCALE:
        power = ((scale.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)
        scale = tl.where(scale == scale, power, scale)
        factor = 1 / scale
    else:
        factor = FP8_MAX / peak
    encoded = tl.reshape(e4m3.encode(groups * factor[:, None]), tile.shape)
    store_tile(codes + row * width + column, width, rows, columns, encoded)
    scale = tl.reshape(scale, (ROWS, GROUPS))
    if owned is not None:
        scale *= owned[:, None]
    first = scales + row * row_stride
    _store_scales(first, row_stride, word_stride, rows, column // GROUP, tl.cdiv(columns, GROUP), scale, COLUMN_MAJOR)


def quantizer_arguments(codes: Tensor, scales: Tensor, options: Fp8Options) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The codes, the scales and their two strides; and the constants of `store_quantized`."""
    strides = scales.stride() if options.column_major_scales else (scales.shape[-1], 1)
    if options.packed_ue8m0:
        if ceil_div(codes.shape[-1], options.group_size) % 4:
            scales[..., -1] = 0  # The kernel writes a byte for each group, and these words have spare ones.
        scales, strides = scales.unsqueeze(-1).view(torch.int8), (4 * strides[0], 4 * strides[1])
    constants = {
        "GROUP": options.group_size,
        "ROUND_SCALE": options.round_scale,
        "COLUMN_MAJOR": options.column_major_scales,
    }
    return (codes, scales, *strides), constants


@kernel
def _fp8_quant(
    tasks: i64, codes, scales, row_stride: i64, word_stride: i64, x, x_stride: i64, rows: i64, width: i64,
    ROWS: const, COLUMNS: const, GROUP: const, ROUND_SCALE: const, COLUMN_MAJOR: const,
):  # fmt: skip
    across = tl.cdiv(width, COLUMNS)
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        row, column = task // across * ROWS, task % across * COLUMNS
        tile = load_tile(x + row * x_stride + column, x_stride, rows - row, width - column, ROWS, COLUMNS)
        store_quantized(
            codes, width, scales, row_stride, word_stride, row, column, rows - row, width - column,
            tile.to(tl.float32), None, GROUP, ROUND_SCALE, COLUMN_MAJOR,
        )  # fmt: skip


def fp8_quant(results: tuple[Tensor, Tensor], x: Tensor, *options: Any) -> None:
    rows, width = row_count(x), x.shape[-1]
    tile = tiling.swiglu_tile(width)
    outputs, constants = quantizer_arguments(*results, Fp8Options(*options))
    tasks = tile.tasks(rows, width)
    launch(_fp8_quant, Unit.VECTOR, tasks, *outputs, *matrix(x), rows, width, **tile._asdict(), **constants)
