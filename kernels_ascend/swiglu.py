"""swiglu and swiglu_fp8_quant."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedops.ops.fp8 import Fp8Options
from fusedops.ops.swiglu_formula import SwigluOptions

from . import tiling
from .device import Unit, kernel, launch, row_count
from .fp8_quant import quantizer_arguments, store_quantized
from .swiglu_formula import (
    activation_constants,
    clamped,
    gate_and_up,
    offset_up,
    option_arguments,
    owned_rows,
    row_weights,
    sigmoid_denominator,
    without_padding,
)
from .tiles import const, counting, i64, load_tile, store_tile


@triton.jit
def _how_many(flags):
    return tl.sum(tl.sum(tl.where(flags, 1.0, 0.0), 1), 0).to(tl.int32)


@triton.jit
def _count_clamps(counts, gate, up, clamp, rows, columns, owned):
    tl.store(counts, _how_many(gate > clamp))
    tl.store(counts + 1, _how_many(up > clamp))
    tl.store(counts + 2, _how_many(up < -clamp))
    counted = tl.where(counting(gate.shape[0]) < rows.to(tl.float32), 1.0, 0.0)
    if owned is not None:
        counted *= owned
    tl.store(counts + 3, tl.sum(counted, 0).to(tl.int32) * tl.minimum(columns, gate.shape[1]))


@kernel
def _swiglu(
    tasks: i64, y, scales, row_stride: i64, word_stride: i64, task_counts,
    gates, gate_stride: i64, ups, up_stride: i64, rows: i64, width: i64,
    weights, routed_scale, clamp, expert_ends, experts: i64, alignment: i64,
    LINEAR: const, CUBIC: const, UP_OFFSET: const,
    ROWS: const, COLUMNS: const, GROUP: const = 0, ROUND_SCALE: const = False, COLUMN_MAJOR: const = False,
):  # fmt: skip
    across = tl.cdiv(width, COLUMNS)
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        row, column = task // across * ROWS, task % across * COLUMNS
        rows_left, columns_left = rows - row, width - column
        owned = None if expert_ends is None else owned_rows(expert_ends, experts, alignment, row, ROWS)
        gate = load_tile(gates + row * gate_stride + column, gate_stride, rows_left, columns_left, ROWS, COLUMNS)
        up = load_tile(ups + row * up_stride + column, up_stride, rows_left, columns_left, ROWS, COLUMNS)
        gate, up = without_padding(gate, owned), without_padding(up, owned)
        if task_counts is not None:
            _count_clamps(task_counts + 4 * task, gate, up, clamp, rows_left, columns_left, owned)
        gate, up = clamped(gate, up, clamp)
        result = gate / sigmoid_denominator(gate, LINEAR, CUBIC) * offset_up(up, UP_OFFSET)
        result *= row_weights(weights, routed_scale, row, rows, owned, ROWS)
        if scales is None:
            store_tile(y + row * width + column, width, rows_left, columns_left, result)
        else:
            store_quantized(
                y, width, scales, row_stride, word_stride, row, column, rows_left, columns_left, result, owned,
                GROUP, ROUND_SCALE, COLUMN_MAJOR,
            )  # fmt: skip


def _forward(
    outputs: tuple[Any, ...], counts: Tensor, x: Tensor, up: Tensor | None, options: SwigluOptions, **constants: Any
) -> None:
    rows, width = row_count(x), outputs[0].shape[-1]
    tile = tiling.swiglu_tile(width)
    tasks = tile.tasks(rows, width)
    # The 910B has no 64-bit atomic add, so each task reports its own counts.
    task_counts = x.new_empty(tasks, 4, dtype=torch.int32) if counts.numel() else None
    launch(
        _swiglu, Unit.VECTOR, tasks, *outputs, task_counts, *gate_and_up(x, up), rows, width,
        *option_arguments(options), **activation_constants(options.activation), **tile._asdict(), **constants,
    )  # fmt: skip
    if task_counts is not None:
        torch.sum(task_counts, 0, dtype=torch.int64, out=counts)


def swiglu(
    results: tuple[Tensor, Tensor], x: Tensor, up: Tensor | None, count_clamps: bool, out_dtype: Any, *options: Any
) -> None:
    y, counts = results
    _forward((y, None, 0, 0), counts, x, up, SwigluOptions(*options))


def swiglu_fp8_quant(
    results: tuple[Tensor, Tensor, Tensor], x: Tensor, up: Tensor | None, count_clamps: bool, *options: Any
) -> None:
    codes, scales, counts = results
    outputs, constants = quantizer_arguments(codes, scales, Fp8Options(*options[:4]))
    _forward(outputs, counts, x, up, SwigluOptions(*options[4:]), **constants)
