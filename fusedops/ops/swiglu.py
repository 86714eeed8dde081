"""SwiGLU, alone or with FP8 quantisation. In the schemas, a result that was not asked for is an empty tensor."""

from typing import Any

import torch
from torch import Tensor

from fusedops.checker import Checker
from fusedops.dtypes import FLOAT_DTYPES
from fusedops.ops import autocast
from fusedops.ops.autograd import is_under_torch_func, refuse_gradients, with_gradient
from fusedops.ops.fp8 import FP8_OPTIONS, Fp8Options, Fp8Quantized
from fusedops.ops.registry import define
from fusedops.ops.swiglu_backward import backward_op
from fusedops.ops.swiglu_formula import SWIGLU_OPTIONS, SwigluOptions, gate_and_up, swiglu_options


def swiglu(
    x: Tensor,
    *,
    up: Tensor | None = None,
    activation: str = "silu",
    clamp: float | None = None,
    clamp_counts: Tensor | None = None,
    weights: Tensor | None = None,
    routed_scale: float | None = None,
    expert_ends: Tensor | None = None,
    expert_alignment: int = 1,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`silu(gate) * up`, times the row's weight.

    Args:
        x: `[..., 2H]`, the gate and then up; with `up`, the gate alone.
        activation: `"gelu_tanh"` gives GeGLU, with GELU's tanh approximation in place of `silu`. `"gpt_oss"` gives
            `gate * sigmoid(1.702 * gate) * (up + 1)`.
        clamp: limits the gate from above, and up from both sides.
        clamp_counts: int64 `[4]`, added to: the gates above `clamp`, the ups above it, the ups below `-clamp`,
            and all outputs, over the rows that are not padding.
        weights, routed_scale: a row is multiplied by `weights[row] * routed_scale`. `weights` is fp32 `[...]`.
        expert_ends, expert_alignment: int32 `[E]`. Expert `e` owns the rows from `expert_ends[e - 1]`, rounded
            up to the alignment, to `expert_ends[e]`. Other rows may hold anything, and give zeros.
        out_dtype: by default that of `x`.
    """
    (x, up), weights = autocast.promoted(x, up), autocast.in_fp32(weights)
    options = swiglu_options("swiglu", weights, expert_ends, clamp, routed_scale, expert_alignment, activation)
    y, counts = _swiglu(x, up, _wants_counts("swiglu", x, clamp, clamp_counts), out_dtype, *options)
    if clamp_counts is not None:
        clamp_counts += counts
    return y


def swiglu_fp8_quant(
    x: Tensor,
    group_size: int = 128,
    *,
    up: Tensor | None = None,
    activation: str = "silu",
    clamp: float | None = None,
    clamp_counts: Tensor | None = None,
    weights: Tensor | None = None,
    routed_scale: float | None = None,
    expert_ends: Tensor | None = None,
    expert_alignment: int = 1,
    round_scale: bool = False,
    column_major_scales: bool = False,
    packed_ue8m0: bool = False,
) -> Fp8Quantized:
    """`fp8_quant` of the fp32 result of `swiglu`, in one pass. Padding rows get zero codes and zero scales."""
    refuse_gradients("swiglu_fp8_quant", x, up, weights)
    (x, up), weights = autocast.promoted(x, up), autocast.in_fp32(weights)
    y_fp8, scales, counts = _swiglu_fp8_quant(
        x,
        up,
        _wants_counts("swiglu_fp8_quant", x, clamp, clamp_counts),
        *(group_size, round_scale, column_major_scales, packed_ue8m0),
        *swiglu_options("swiglu_fp8_quant", weights, expert_ends, clamp, routed_scale, expert_alignment, activation),
    )
    if clamp_counts is not None:
        clamp_counts += counts
    return Fp8Quantized(y_fp8, scales)


def _wants_counts(op: str, x: Tensor, clamp: float | None, clamp_counts: Tensor | None) -> bool:
    """The ops return their counts rather than add them, since an op that writes cannot have a gradient."""
    if clamp_counts is None:
        return False
    check = Checker(op)
    check.that(clamp is not None, "clamp must be given with clamp_counts, got None")
    check.tensor("clamp_counts", clamp_counts, [4], "three kinds of clamping, and the total", [torch.int64])
    check.that(clamp_counts.device == x.device, "clamp_counts must be on ", x.device, ", got ", clamp_counts.device)
    if not torch.compiler.is_compiling() and not is_under_torch_func():
        check.storage("clamp_counts", clamp_counts)
    return True


def _forward(
    check: Checker, x: Tensor, up: Tensor | None, counts: Tensor, options: SwigluOptions
) -> tuple[Tensor, Tensor]:
    """Fills in the counts, and returns fp32 y and the padding."""
    inputs = (*gate_and_up(x, up), options.padding(check, x))
    if counts.numel():
        counts.copy_(options.clamp_counts(*inputs))
    return options.forward(*inputs), inputs[2]


def _empty_counts(x: Tensor, count_clamps: bool) -> Tensor:
    return x.new_empty(4 if count_clamps else 0, dtype=torch.int64)


def _fake(
    x: Tensor, up: Tensor | None, count_clamps: bool, out_dtype: torch.dtype | None, *options: Any
) -> tuple[Tensor, Tensor]:
    check = Checker("swiglu")
    shape = SwigluOptions(*options).check(check, x, up, FLOAT_DTYPES)
    return x.new_empty(shape, dtype=check.out_dtype(out_dtype, x.dtype)), _empty_counts(x, count_clamps)


def _reference(
    x: Tensor, up: Tensor | None, count_clamps: bool, out_dtype: torch.dtype | None, *options: Any
) -> tuple[Tensor, Tensor]:
    y, counts = _fake(x, up, count_clamps, out_dtype, *options)
    return y.copy_(_forward(Checker("swiglu"), x, up, counts, SwigluOptions(*options))[0]), counts


def _quant_fake(x: Tensor, up: Tensor | None, count_clamps: bool, *options: Any) -> tuple[Tensor, Tensor, Tensor]:
    check = Checker("swiglu_fp8_quant")
    shape = SwigluOptions(*options[4:]).check(check, x, up, FLOAT_DTYPES)
    return *Fp8Options(*options[:4]).empty(check, x, shape[-1]), _empty_counts(x, count_clamps)


def _quant_reference(x: Tensor, up: Tensor | None, count_clamps: bool, *options: Any) -> tuple[Tensor, Tensor, Tensor]:
    codes, scales, counts = _quant_fake(x, up, count_clamps, *options)
    y, padding = _forward(Checker("swiglu_fp8_quant"), x, up, counts, SwigluOptions(*options[4:]))
    Fp8Options(*options[:4]).fill(codes, scales, y, padding)
    return codes, scales, counts


_swiglu = define(
    f"swiglu(Tensor x, Tensor? up, bool count_clamps, ScalarType? out_dtype, {SWIGLU_OPTIONS}) -> (Tensor, Tensor)",
    _fake,
    _reference,
)
_swiglu_fp8_quant = define(
    f"swiglu_fp8_quant(Tensor x, Tensor? up, bool count_clamps, {FP8_OPTIONS}, {SWIGLU_OPTIONS})"
    " -> (Tensor, Tensor, Tensor)",
    _quant_fake,
    _quant_reference,
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, up, _, _, weights, expert_ends, *ctx.scalars = inputs
    ctx.save_for_backward(x, up, weights, expert_ends)


def _backward(ctx: Any, grad: Tensor, _: Tensor | None) -> tuple[Tensor | None, ...]:
    x, up, weights, expert_ends = ctx.saved_tensors
    x_grad, weights_grad, _ = backward_op(x, up, grad, False, weights, expert_ends, *ctx.scalars)
    halves = (x_grad, None) if up is None else (x_grad[..., : x.shape[-1]], x_grad[..., x.shape[-1] :])
    return *halves, None, None, None if weights is None else weights_grad, *[None] * 5


_swiglu = with_gradient(_swiglu, _backward, _save)
