"""The dense GEMM ops, each one launch: the cube unit multiplies, and the vector unit applies the epilogue."""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from fusedops.ops.gemm_operands import Operands
from fusedops.ops.swiglu_formula import gating_alone
from fusedops.weights.layout import PANEL_WIDTH

from . import tiling
from .device import Unit, dense, has_whole_rows, kernel, launch, matrix, row_count
from .gemm_plan import plan
from .gemm_tile import place, product
from .swiglu import swiglu
from .swiglu_formula import activation_constants, offset_up, sigmoid_denominator
from .tiles import at_least, at_most, const, i64, load_run, load_tile, store_tile


@kernel
def _gemm(
    tasks: i64, out, out_stride: i64, residual, residual_stride: i64, bias, m: i64, n: i64, k: i64,
    x, x_stride: i64, x_scales, x_scale_stride: i64, weight, weight_stride: i64, word_stride: i64, weight_scales,
    ROWS: const, COLUMNS: const, DEPTH: const, CUBE_DTYPE: const,
    X_FP8: const, X_GROUP: const, FORMAT: const, WEIGHT_GROUP: const, TRANSPOSED: const,
):  # fmt: skip
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        row, column = place(task, m, n, ROWS, COLUMNS)
        rows, columns = m - row, n - column
        if x is None:  # K is 0.
            sums = tl.zeros((ROWS, COLUMNS), tl.float32)
        else:
            sums = product(
                x, x_stride, x_scales, x_scale_stride, weight, weight_stride, word_stride, weight_scales,
                row, rows, column, columns, k,
                ROWS, COLUMNS, DEPTH, CUBE_DTYPE, X_FP8, X_GROUP, FORMAT, WEIGHT_GROUP, TRANSPOSED,
            )  # fmt: skip
        if bias is not None:
            sums += load_run(bias + column, columns, COLUMNS).to(tl.float32)[None, :]
        if residual is not None:
            first = residual + row * residual_stride + column
            sums += load_tile(first, residual_stride, rows, columns, ROWS, COLUMNS).to(tl.float32)
        store_tile(out + row * out_stride + column, out_stride, rows, columns, sums)


@kernel
def _swiglu_gemm(
    tasks: i64, out, bias, clamp, m: i64, width: i64, k: i64,
    x, x_stride: i64, x_scales, x_scale_stride: i64, weight, weight_stride: i64, word_stride: i64, weight_scales,
    LINEAR: const, CUBIC: const, UP_OFFSET: const,
    ROWS: const, COLUMNS: const, DEPTH: const, CUBE_DTYPE: const,
    X_FP8: const, X_GROUP: const, FORMAT: const, WEIGHT_GROUP: const, TRANSPOSED: const,
):  # fmt: skip
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        row, column = place(task, m, width, ROWS, COLUMNS)
        rows, columns = m - row, width - column
        result = tl.full((ROWS, COLUMNS), 1, tl.float32)
        for half in tl.static_range(2):  # The gates, and then their ups.
            sums = product(
                x, x_stride, x_scales, x_scale_stride, weight, weight_stride, word_stride, weight_scales,
                row, rows, half * width + column, columns, k,
                ROWS, COLUMNS, DEPTH, CUBE_DTYPE, X_FP8, X_GROUP, FORMAT, WEIGHT_GROUP, TRANSPOSED,
            )  # fmt: skip
            if bias is not None:
                sums += load_run(bias + half * width + column, columns, COLUMNS).to(tl.float32)[None, :]
            if clamp is not None:
                sums = at_most(sums if half == 0 else at_least(sums, -clamp), clamp)
            if half == 0:
                result = sums / sigmoid_denominator(sums, LINEAR, CUBIC)
            else:
                result *= offset_up(sums, UP_OFFSET)
        store_tile(out + row * width + column, width, rows, columns, result)


def _multiply(out: Tensor, residual: Tensor | None, operands: Operands) -> None:
    """`out` must be viewable as a matrix with whole rows."""
    m, n, k = row_count(out), out.shape[-1], operands.x.shape[-1]
    # With nothing to multiply, the kernel runs on one vector core, whose buffer cannot hold a tall tile.
    work = plan(operands, m if k else 1, n)
    launch(
        _gemm, Unit.CUBE, work.tile.tasks(m, n), *matrix(out), *matrix(residual), dense(operands.bias), m, n, k,
        *work.arguments, **work.constants,
    )  # fmt: skip


def preshuffle_gemm(out: Tensor, out_dtype: torch.dtype | None, *operands: Any) -> None:
    _multiply(out, None, Operands(*operands))


def swiglu_gemm(out: Tensor, activation: int, clamp: float | None, out_dtype: torch.dtype | None, *args: Any) -> None:
    operands = Operands(*args)
    m, width, k = row_count(out), out.shape[-1], operands.x.shape[-1]
    # Scales that change along K are loaded by whole panels, so the ups must start on one.
    if k == 0 or (operands.group and width % PANEL_WIDTH):
        gate_up = out.new_empty(m, 2 * width, dtype=torch.float32)
        _multiply(gate_up, None, operands)
        swiglu((out, out.new_empty(0)), gate_up, None, False, None, *gating_alone(activation, clamp))
        return
    work = plan(operands, m, width, tiling.SWIGLU_GEMM_COLUMNS)
    launch(
        _swiglu_gemm, Unit.CUBE, work.tile.tasks(m, width), out, dense(operands.bias), clamp and float(clamp),
        m, width, k, *work.arguments, **activation_constants(activation), **work.constants,
    )  # fmt: skip


def out_proj_residual(out: Tensor, residual: Tensor, out_dtype: torch.dtype | None, *operands: Any) -> None:
    _multiply(out, residual, Operands(*operands))


def down_proj_writeback(results: None, out: Tensor, residual: Tensor | None, *args: Any) -> None:
    operands, residual = Operands(*args), out if residual is None else residual
    # A task reads its own tile of the residual before it writes, so `out` may be the residual. Any other input that
    # `out` overlaps could be overwritten before it is read.
    same_place = (residual.data_ptr(), residual.stride(), residual.dtype) == (out.data_ptr(), out.stride(), out.dtype)
    inputs = (None if same_place else residual, operands.bias, operands.x_scale)
    if _is_matrix(out) and not any(_may_overlap(out, tensor) for tensor in inputs if tensor is not None):
        _multiply(out, residual, operands)
    else:
        result = out.new_empty(out.shape)
        _multiply(result, residual, operands)
        out.copy_(result)


def _is_matrix(tensor: Tensor) -> bool:
    try:
        return has_whole_rows(tensor.view(row_count(tensor), tensor.shape[-1]))
    except RuntimeError:
        return False


def _may_overlap(a: Tensor, b: Tensor) -> bool:
    def end(tensor: Tensor) -> int:
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        return tensor.data_ptr() + (last + 1) * tensor.element_size()

    return a.data_ptr() < end(b) and b.data_ptr() < end(a)
