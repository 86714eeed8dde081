"""The gradient of SwiGLU, alone or with FP8 on both sides. In the schemas, a result not asked for is empty."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedops.checker import Checker
from fusedops.dtypes import FLOAT_DTYPES, FP8
from fusedops.ops.autograd import refuse_gradients, without_second_derivative
from fusedops.ops.fp8 import FP8_OPTIONS, Fp8Options
from fusedops.ops.registry import define
from fusedops.ops.swiglu_formula import SWIGLU_OPTIONS, SwigluOptions, gate_and_up, swiglu_options
from fusedops.weights.formats import scaled


class SwigluGradients(NamedTuple):
    x_grad: Tensor
    weights_grad: Tensor | None
    y: Tensor | None


class SwigluFp8Gradients(NamedTuple):
    x_grad: Tensor
    x_grad_fp8: Tensor
    x_grad_scales: Tensor
    weights_grad: Tensor | None
    y: Tensor | None


def swiglu_backward(
    x: Tensor,
    grad: Tensor,
    *,
    recompute: bool = False,
    activation: str = "silu",
    clamp: float | None = None,
    weights: Tensor | None = None,
    routed_scale: float | None = None,
    expert_ends: Tensor | None = None,
    expert_alignment: int = 1,
) -> SwigluGradients:
    """The gradients of `swiglu(x, ...)`, given `grad` `[..., H]`, that of its result.

    An input strictly beyond the clamp gets zero. `weights_grad` is None without `weights`. With `recompute`,
    the same pass also gives the forward result `y`.
    """
    refuse_gradients("swiglu_backward", x, grad, weights)
    options = swiglu_options("swiglu_backward", weights, expert_ends, clamp, routed_scale, expert_alignment, activation)
    x_grad, weights_grad, y = backward_op(x, None, grad, recompute, *options)
    return SwigluGradients(x_grad, None if weights is None else weights_grad, y if recompute else None)


def swiglu_fp8_quant_backward(
    x_fp8: Tensor,
    x_scales: Tensor,
    grad: Tensor,
    group_size: int = 128,
    *,
    recompute: bool = False,
    activation: str = "silu",
    clamp: float | None = None,
    weights: Tensor | None = None,
    routed_scale: float | None = None,
    expert_ends: Tensor | None = None,
    expert_alignment: int = 1,
    round_scale: bool = False,
    column_major_scales: bool = False,
    packed_ue8m0: bool = False,
) -> SwigluFp8Gradients:
    """`swiglu_backward` on an `x` that `fp8_quant` made, with fp32 scales. `H` is a multiple of `group_size`.

    `x_grad` and `y` are bf16. `x_grad` is also returned quantised from fp32, with the options of `fp8_quant`.
    """
    refuse_gradients(_QUANT_NAME, x_fp8, x_scales, grad, weights)
    x_grad, codes, scales, weights_grad, y = _quant_backward_op(
        *(x_fp8, x_scales, grad, recompute),
        *(group_size, round_scale, column_major_scales, packed_ue8m0),
        *swiglu_options(_QUANT_NAME, weights, expert_ends, clamp, routed_scale, expert_alignment, activation),
    )
    return SwigluFp8Gradients(
        x_grad, codes, scales, None if weights is None else weights_grad, y if recompute else None
    )


_QUANT_NAME = "swiglu_fp8_quant_backward"
_Results = tuple[Tensor, Tensor, Tensor]


def _empty_results(
    check: Checker, y_shape: list[int], grad: Tensor, dtype: torch.dtype, options: SwigluOptions, recompute: bool
) -> _Results:
    check.tensor("grad", grad, y_shape, "that of y", FLOAT_DTYPES)
    *rows, width = y_shape
    return (
        grad.new_empty([*rows, 2 * width], dtype=dtype),
        grad.new_empty([0] if options.weights is None else rows, dtype=torch.float32),
        grad.new_empty(y_shape if recompute else [0], dtype=dtype),
    )


def _fill(results: _Results, gate: Tensor, up: Tensor, grad: Tensor, padding: Tensor, options: SwigluOptions) -> Tensor:
    """Returns x_grad unrounded."""
    x_grad, weights_grad = options.backward(gate, up, grad.float(), padding)
    for result, values in zip(results, (x_grad, weights_grad, options.forward(gate, up, padding)), strict=True):
        if result.numel():
            result.copy_(values)
    return x_grad


def _fake(x: Tensor, up: Tensor | None, grad: Tensor, recompute: bool, *args: Any) -> _Results:
    check, options = Checker("swiglu_backward"), SwigluOptions(*args)
    return _empty_results(check, options.check(check, x, up, FLOAT_DTYPES), grad, x.dtype, options, recompute)


def _reference(x: Tensor, up: Tensor | None, grad: Tensor, recompute: bool, *args: Any) -> _Results:
    results, options = _fake(x, up, grad, recompute, *args), SwigluOptions(*args)
    _fill(results, *gate_and_up(x, up), grad, options.padding(Checker("swiglu_backward"), x), options)
    return results


def _quant_fake(x: Tensor, x_scales: Tensor, grad: Tensor, recompute: bool, *args: Any) -> tuple[Tensor, ...]:
    check, fp8, options = Checker(_QUANT_NAME), Fp8Options(*args[:4]), SwigluOptions(*args[4:])
    *rows, width = y_shape = options.check(check, x, None, [FP8])
    codes, scales = fp8.empty(check, x, 2 * width)
    check.that(width % fp8.group_size == 0, "x must have H a multiple of group_size ", fp8.group_size, ", got ", width)
    check.tensor("x_scales", x_scales, [*rows, 2 * width // fp8.group_size], "one for each group of x", [torch.float32])
    x_grad, weights_grad, y = _empty_results(check, y_shape, grad, torch.bfloat16, options, recompute)
    return x_grad, codes, scales, weights_grad, y


def _quant_reference(x: Tensor, x_scales: Tensor, grad: Tensor, recompute: bool, *args: Any) -> tuple[Tensor, ...]:
    fp8, options = Fp8Options(*args[:4]), SwigluOptions(*args[4:])
    x_grad, codes, scales, weights_grad, y = results = _quant_fake(x, x_scales, grad, recompute, *args)
    padding = options.padding(Checker(_QUANT_NAME), x)
    gate, up = gate_and_up(scaled(x, x_scales, fp8.group_size), None)
    fp8.fill(codes, scales, _fill((x_grad, weights_grad, y), gate, up, grad, padding, options), padding)
    return results


backward_op = define(
    f"swiglu_backward(Tensor x, Tensor? up, Tensor grad, bool recompute, {SWIGLU_OPTIONS}) -> (Tensor, Tensor, Tensor)",
    _fake,
    _reference,
)
_quant_backward_op = define(
    f"{_QUANT_NAME}(Tensor x, Tensor x_scales, Tensor grad, bool recompute, {FP8_OPTIONS}, {SWIGLU_OPTIONS})"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _quant_fake,
    _quant_reference,
)
backward_op = without_second_derivative(backward_op, of="swiglu")
