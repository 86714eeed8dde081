"""rms_norm."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import tiling
from .device import Unit, dense, kernel, launch, matrix, row_count
from .tiles import const, i64, load_run, load_tile, store_tile


@triton.jit
def sum_of_squares(x, stride, rows, begin, width, ROWS: const, COLUMNS: const):
    """Sums the squares of each row's columns from `begin` on."""
    total = tl.zeros((ROWS,), tl.float32)
    for column in range(begin, width, COLUMNS):
        tile = load_tile(x + column, stride, rows, width - column, ROWS, COLUMNS).to(tl.float32)
        total += tl.sum(tile * tile, 1)
    return total


@triton.jit
def inverse_rms(squares, width, eps):
    return 1 / tl.sqrt(squares / width.to(tl.float32) + eps)  # The vector unit's rsqrt is only an estimate.


@triton.jit
def normalized(tile, inverse, weight, column, width):
    tile = tile.to(tl.float32) * inverse[:, None]
    if weight is not None:
        tile *= load_run(weight + column, width - column, tile.shape[1]).to(tl.float32)[None, :]
    return tile


@triton.jit
def _store_sum(target, residual, residual_stride, row, column, rows, width, tile):
    if residual is not None:
        first = residual + row * residual_stride + column
        tile += load_tile(first, residual_stride, rows - row, width - column, tile.shape[0], tile.shape[1]).to(
            tl.float32
        )
    store_tile(target + row * width + column, width, rows - row, width - column, tile)


@kernel
def _rms_norm(
    tasks: i64, y, x, x_stride: i64, weight, residual, residual_stride: i64, rows: i64, width: i64, eps,
    ROWS: const, COLUMNS: const,
):  # fmt: skip
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        row = task * ROWS
        source = x + row * x_stride
        # The first tile stays on chip, so a row that fits it is read once.
        head = load_tile(source, x_stride, rows - row, width, ROWS, COLUMNS).to(tl.float32)
        squares = tl.sum(head * head, 1) + sum_of_squares(source, x_stride, rows - row, COLUMNS, width, ROWS, COLUMNS)
        inverse = inverse_rms(squares, width, eps)
        _store_sum(y, residual, residual_stride, row, 0, rows, width, normalized(head, inverse, weight, 0, width))
        for column in range(COLUMNS, width, COLUMNS):
            tile = load_tile(source + column, x_stride, rows - row, width - column, ROWS, COLUMNS)
            result = normalized(tile, inverse, weight, column, width)
            _store_sum(y, residual, residual_stride, row, column, rows, width, result)


def rms_norm(
    y: Tensor, x: Tensor, weight: Tensor | None, residual: Tensor | None, eps: float, out_dtype: torch.dtype | None
) -> None:
    rows, width = row_count(x), x.shape[-1]
    tile = tiling.norm_tile(width)
    tasks = tile.tasks(rows, min(width, 1))
    launch(
        _rms_norm,
        Unit.VECTOR,
        tasks,
        y,
        *matrix(x),
        dense(weight),
        *matrix(residual),
        rows,
        width,
        eps,
        **tile._asdict(),
    )
