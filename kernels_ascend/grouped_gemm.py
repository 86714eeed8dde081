"""grouped_gemm and its weight gradient, each one launch.

Only the device knows the group sizes, so every program walks them, and takes its turn at each group's tiles.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedops.ops.gemm_operands import Operands, weight_operands
from fusedops.sizes import ceil_div

from . import tiling
from .device import Unit, dense, kernel, launch, matrix
from .gemm_plan import plan
from .gemm_tile import place, product
from .tiles import const, first_turn, i64, load_index, load_run, load_tile, store_tile

STRIP = const(tiling.FRACTAL)


@triton.jit
def _store_zeros(first, stride, rows, columns, ROWS: const, COLUMNS: const):
    """The vector unit stores the zeros in narrow strips, so that its buffer stays free for the products."""
    for row in range(0, tl.minimum(rows, ROWS), STRIP):
        store_tile(
            first + row * stride, stride, rows - row, columns, tl.zeros((STRIP, COLUMNS), first.dtype.element_ty)
        )


@kernel
def _grouped_gemm(
    tasks: i64, out, group_sizes, first_served: i64, end_served: i64, matrix_stride: i64, scale_matrix_stride: i64,
    bias, m: i64, n: i64, k: i64,
    x, x_stride: i64, x_scales, x_scale_stride: i64, weight, weight_stride: i64, word_stride: i64, weight_scales,
    ROWS: const, COLUMNS: const, DEPTH: const, CUBE_DTYPE: const,
    X_FP8: const, X_GROUP: const, FORMAT: const, WEIGHT_GROUP: const, TRANSPOSED: const,
):  # fmt: skip
    begin, dealt = tl.zeros((), i64), tl.zeros((), i64)
    # One extra group, the last, stands for all the rows that remain.
    for group in range(end_served + 1):
        size = m - begin
        if group < end_served:
            size = load_index(group_sizes + group, 0, size)
        which, tiles = group - first_served, tl.cdiv(size, ROWS) * tl.cdiv(n, COLUMNS)
        for task in range(first_turn(dealt), tiles, tl.num_programs(0)):
            row, column = place(task, size, n, ROWS, COLUMNS)
            rows, columns, target = size - row, n - column, out + (begin + row) * n + column
            if (group >= first_served) & (group < end_served):
                scales = None if weight_scales is None else weight_scales + which * scale_matrix_stride
                sums = product(
                    x, x_stride, x_scales, x_scale_stride, weight + which * matrix_stride, weight_stride, word_stride,
                    scales, begin + row, rows, column, columns, k,
                    ROWS, COLUMNS, DEPTH, CUBE_DTYPE, X_FP8, X_GROUP, FORMAT, WEIGHT_GROUP, TRANSPOSED,
                )  # fmt: skip
                if bias is not None:
                    sums += load_run(bias + which * n + column, columns, COLUMNS).to(tl.float32)[None, :]
                store_tile(target, n, rows, columns, sums)
            else:
                _store_zeros(target, n, rows, columns, ROWS, COLUMNS)
        begin, dealt = begin + size, dealt + tiles


@kernel
def _grouped_gemm_wgrad(
    tasks: i64, out, x, x_stride: i64, grad, grad_stride: i64, group_sizes, groups: i64, m: i64, n: i64, k: i64,
    ROWS: const, COLUMNS: const, DEPTH: const,
):  # fmt: skip
    begin, tiles = tl.zeros((), i64), tasks // groups
    for group in range(groups):
        end = begin + load_index(group_sizes + group, 0, m - begin)
        for task in range(first_turn(group * tiles), tiles, tl.num_programs(0)):
            row, column = place(task, n, k, ROWS, COLUMNS)
            target = out + (group * n + row) * k + column
            if begin < end:
                sums = tl.zeros((ROWS, COLUMNS), tl.float32)
                for step in range(begin, end, DEPTH):
                    left = load_tile(grad + step * grad_stride + row, grad_stride, end - step, n - row, DEPTH, ROWS)
                    right = load_tile(x + step * x_stride + column, x_stride, end - step, k - column, DEPTH, COLUMNS)
                    sums = tl.dot(tl.trans(left), right, sums)
                store_tile(target, k, n - row, k - column, sums)
            else:
                _store_zeros(target, k, n - row, k - column, ROWS, COLUMNS)
        begin = end


def grouped_gemm(
    out: Tensor, group_sizes: Tensor, group_offset: int, out_dtype: torch.dtype | None,
    x: Tensor, x_scale: Tensor | None, bias: Tensor | None, weight: Tensor, *description: Any,
) -> None:  # fmt: skip
    (m, n), k, served = out.shape, x.shape[1], len(weight)
    if k == 0 and bias is not None:
        # The cube unit needs something to multiply, so each bias becomes the weight of an input of 1.
        x, x_scale, weight, bias, k = bias.new_ones(m, 1), None, bias.unsqueeze(2), None, 1
        description = weight_operands("grouped_gemm", weight)[1:]
    if 0 in (m, n, k, served):
        out.zero_()
        return
    busy = min(len(group_sizes), m)  # The most groups that can have rows.
    work = plan(Operands(x, x_scale, None, weight, *description), ceil_div(m, busy), busy * n)
    most_tasks = work.tile.tasks(m + busy * work.tile.ROWS, n)
    launch(
        _grouped_gemm, Unit.CUBE, most_tasks, out, dense(group_sizes), group_offset, group_offset + served,
        *work.matrix_strides, dense(bias), m, n, k, *work.arguments, **work.constants,
    )  # fmt: skip


def grouped_gemm_wgrad(out: Tensor, x: Tensor, grad: Tensor, group_sizes: Tensor, out_dtype: Any) -> None:
    groups, n, k = out.shape
    tile = tiling.gemm_tile(n, groups * k, x.element_size())
    launch(
        _grouped_gemm_wgrad, Unit.CUBE, groups * tile.tasks(n, k), out, *matrix(x), *matrix(grad), dense(group_sizes),
        groups, len(x), n, k, **tile._asdict(),
    )  # fmt: skip
