"""Chooses how an op's operands reach the cube unit, and lays them out as `gemm_tile.product` takes them."""

from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from fusedops.checker import Checker
from fusedops.dtypes import FP8
from fusedops.ops.gemm_operands import Operands
from fusedops.weights import layout
from fusedops.weights.formats import FORMATS, WeightFormat

from . import tiling
from .device import dense, has_whole_rows, matrix, strided
from .gemm_tile import GGUF_FORMAT

_CUBE_DTYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32, torch.int8: tl.int8}
_DEEPEST_INT8_SUM = 2**31 // 128**2 - 1


class Plan(NamedTuple):
    tile: tiling.GemmTile
    arguments: tuple[Any, ...]
    constants: dict[str, Any]
    matrix_strides: tuple[int, int]  # From one of a grouped weight's matrices to the next, and the same for scales.


class _Weight(NamedTuple):
    values: Tensor
    stride: int  # From one output to the next; transposed, from one input to the next.
    # A plain row can be read as packed words that lie end to end.
    word_stride: int = layout.CUBE_WORD_INPUTS
    transposed: bool = False


def plan(operands: Operands, rows: int, columns: int, widest: int = tiling.GEMM_COLUMNS[1]) -> Plan:
    """For a result of `rows` by `columns`, in tiles of at most `widest` columns."""
    x, k, x_group = operands.x, operands.x.shape[-1], operands._x_group(Checker("gemm"))
    x_scales = operands.x_scale if x_group else dense(operands.x_scale)
    weight = _plain(operands.weight) if operands.format == WeightFormat.PLAIN else _packed(operands)
    scale_bits, dtype = dense(operands.weight_scale), weight.values.dtype
    has_lines = scale_bits is not None and FORMATS[operands.format].lines
    scales = scale_bits if scale_bits is None or has_lines else layout.scales_of(scale_bits)

    cube_dtype = torch.float32 if x_group or operands.group else _exact_dtype(x.dtype, dtype, k)
    decodes_x = x.element_size() == 1 and x.dtype != cube_dtype
    tile = tiling.gemm_tile(rows, columns, cube_dtype.itemsize, decodes_x, widens_weight=dtype != cube_dtype)
    tile = tile._replace(COLUMNS=min(tile.COLUMNS, widest))
    arguments = (*matrix(x if k else None), *matrix(x_scales), weight.values, weight.stride, weight.word_stride, scales)
    constants = {
        **tile._asdict(),
        "CUBE_DTYPE": _CUBE_DTYPES[cube_dtype],
        "X_FP8": x.dtype == FP8,
        "X_GROUP": x_group,
        "FORMAT": _format_constant(operands.format) if dtype.itemsize == 1 else 0,  # Others differ only in strides.
        "WEIGHT_GROUP": operands.group,
        "TRANSPOSED": weight.transposed,
    }
    return Plan(tile, arguments, constants, (weight.values.stride(0), 0 if scales is None else scales.stride(0)))


def _format_constant(weight_format: int) -> int:
    row = FORMATS[weight_format]
    if row.lines is not None:
        return GGUF_FORMAT.value + sum(is_set << bit for bit, is_set in enumerate(row.lines))
    return int(WeightFormat.INT8) if row.has_planes else weight_format


def _plain(weight: Tensor) -> _Weight:
    transposed = not has_whole_rows(weight) and has_whole_rows(weight.mT)
    values, *_, stride = strided(weight.mT if transposed else weight)
    return _Weight(values, stride, transposed=transposed)


def _packed(operands: Operands) -> _Weight:
    """`preshuffle` stores the words first, so nothing is copied here."""
    row = FORMATS[operands.format]
    words = operands.weight.transpose(-3, -2).contiguous().view(torch.int8 if row.bits < 8 else row.dtype)
    return _Weight(words, words.shape[-1] // layout.PANEL_WIDTH, words.stride(-3))


def _exact_dtype(x: torch.dtype, weight: torch.dtype, k: int) -> torch.dtype:
    """A dtype that the cube unit takes, and that holds every value of both operands exactly."""
    if x == weight == torch.int8 and k <= _DEEPEST_INT8_SUM:
        return torch.int8
    return next((dtype for dtype in (x, weight) if dtype.itemsize > 1), torch.float16)
