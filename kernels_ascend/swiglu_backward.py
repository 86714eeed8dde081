"""swiglu_backward and swiglu_fp8_quant_backward."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from fusedops.ops.fp8 import Fp8Options
from fusedops.ops.swiglu_formula import SwigluOptions
from fusedops.sizes import ceil_div

from . import e4m3, tiling
from .device import Unit, kernel, launch, matrix, row_count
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
from .tiles import const, i64, load_tile, scaled_in_groups, store_run, store_tile


@triton.jit
def _dequantized(codes, scales, stride, rows, columns, GROUP: const):
    factors = load_tile(scales, stride, rows, columns // GROUP, codes.shape[0], codes.shape[1] // GROUP)
    return scaled_in_groups(e4m3.decode(codes), factors)


@triton.jit
def _gradients(gate, up, grad, clamp, LINEAR: const, CUBIC: const, UP_OFFSET: const):
    """From the gradient of the gated product, returns the gradients of the gate and of up, and that product itself."""
    g, u = clamped(gate, up, clamp)
    u, denominator = offset_up(u, UP_OFFSET), sigmoid_denominator(g, LINEAR, CUBIC)
    sigmoid = 1 / denominator
    t = grad * sigmoid
    logit_slope = LINEAR + 3 * CUBIC * g * g if CUBIC != 0 else LINEAR
    gate_grad, up_grad = t * u * (1 + g * (1 - sigmoid) * logit_slope), t * g
    if clamp is not None:
        gate_grad, up_grad = tl.where(gate > clamp, 0, gate_grad), tl.where(tl.abs(up) > clamp, 0, up_grad)
    return gate_grad, up_grad, g / denominator * u


@kernel
def _swiglu_backward(
    tasks: i64, x_grad, weights_grad, y, codes, scales, row_stride: i64, word_stride: i64,
    gates, gate_stride: i64, ups, up_stride: i64, x_scales, x_scale_stride: i64, grads, grad_stride: i64,
    rows: i64, width: i64, spans: i64, weights, routed_scale, clamp, expert_ends, experts: i64, alignment: i64,
    LINEAR: const, CUBIC: const, UP_OFFSET: const,
    ROWS: const, COLUMNS: const, GROUP: const = 0, ROUND_SCALE: const = False, COLUMN_MAJOR: const = False,
):  # fmt: skip
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        row = task // spans * ROWS
        rows_left = rows - row
        owned = None if expert_ends is None else owned_rows(expert_ends, experts, alignment, row, ROWS)
        factors = row_weights(weights, routed_scale, row, rows, owned, ROWS)
        weight_sums = tl.zeros((ROWS,), tl.float32)
        for column in range(task % spans * COLUMNS, width, spans * COLUMNS):
            columns_left = width - column
            gate = load_tile(gates + row * gate_stride + column, gate_stride, rows_left, columns_left, ROWS, COLUMNS)
            up = load_tile(ups + row * up_stride + column, up_stride, rows_left, columns_left, ROWS, COLUMNS)
            grad = load_tile(grads + row * grad_stride + column, grad_stride, rows_left, columns_left, ROWS, COLUMNS)
            if x_scales is not None:
                gate_scales = x_scales + row * x_scale_stride + column // GROUP
                gate = _dequantized(gate, gate_scales, x_scale_stride, rows_left, columns_left, GROUP)
                up = _dequantized(up, gate_scales + width // GROUP, x_scale_stride, rows_left, columns_left, GROUP)
            gate, up, grad = without_padding(gate, owned), without_padding(up, owned), without_padding(grad, owned)

            gate_grad, up_grad, product = _gradients(gate, up, grad * factors, clamp, LINEAR, CUBIC, UP_OFFSET)
            if weights is not None:
                weight_sums += tl.sum(grad * product, 1)
            if y is not None:
                store_tile(y + row * width + column, width, rows_left, columns_left, product * factors)
            for half in tl.static_range(2):
                tile, place = up_grad if half else gate_grad, half * width + column
                store_tile(x_grad + row * 2 * width + place, 2 * width, rows_left, columns_left, tile)
                if codes is not None:
                    store_quantized(
                        codes, 2 * width, scales, row_stride, word_stride, row, place, rows_left, columns_left,
                        tile, owned, GROUP, ROUND_SCALE, COLUMN_MAJOR,
                    )  # fmt: skip
        if weights is not None:
            store_run(weights_grad + row, rows_left, weight_sums * routed_scale)


def _backward(
    results: tuple[Tensor, ...], quantized: tuple[Any, ...], inputs: tuple[Any, ...], grad: Tensor, recompute: bool,
    options: SwigluOptions, **constants: Any,
) -> None:  # fmt: skip
    (x_grad, weights_grad, y), rows, width = results, row_count(grad), grad.shape[-1]
    tile = tiling.swiglu_tile(width, tiling.SWIGLU_BACKWARD_ELEMENTS)
    # A weight's gradient is a sum over its row, which one task must then take whole.
    spans = ceil_div(width, tile.COLUMNS) if options.weights is None else 1
    launch(
        _swiglu_backward, Unit.VECTOR, ceil_div(rows, tile.ROWS) * spans, x_grad, weights_grad,
        y if recompute else None, *quantized, *inputs, *matrix(grad), rows, width, spans, *option_arguments(options),
        **activation_constants(options.activation), **tile._asdict(), **constants,
    )  # fmt: skip


def swiglu_backward(
    results: tuple[Tensor, ...], x: Tensor, up: Tensor | None, grad: Tensor, recompute: bool, *options: Any
) -> None:
    _backward(results, (None, None, 0, 0), (*gate_and_up(x, up), None, 0), grad, recompute, SwigluOptions(*options))


def swiglu_fp8_quant_backward(
    results: tuple[Tensor, ...], x: Tensor, x_scales: Tensor, grad: Tensor, recompute: bool, *options: Any
) -> None:
    x_grad, codes, scales, weights_grad, y = results
    quantized, constants = quantizer_arguments(codes, scales, Fp8Options(*options[:4]))
    inputs = (*gate_and_up(x, None), *matrix(x_scales))
    _backward((x_grad, weights_grad, y), quantized, inputs, grad, recompute, SwigluOptions(*options[4:]), **constants)
