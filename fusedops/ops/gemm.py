"""The dense GEMM ops: x times the transposed weight, with bias, residual or SwiGLU in the epilogue."""

from typing import Any

import torch
from torch import Tensor

from fusedops.checker import Checker
from fusedops.dtypes import FLOAT_DTYPES
from fusedops.ops import autocast
from fusedops.ops.activations import activation_index, check_gating
from fusedops.ops.autograd import refuse_gradients, with_gradient
from fusedops.ops.composition import fastest_dtype
from fusedops.ops.gemm_operands import WEIGHT_OPERANDS, Operands, Weight, weight_operands
from fusedops.ops.in_place import is_view_under_compile, mark_written
from fusedops.ops.input_grad import input_grad
from fusedops.ops.registry import define, with_shortcut
from fusedops.ops.swiglu_backward import backward_op
from fusedops.ops.swiglu_formula import gate_and_up, gating_alone


def preshuffle_gemm(
    x: Tensor,
    weight: Weight,
    *,
    x_scale: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`x @ weight.T + bias`, summed in fp32.

    Args:
        x: `[..., K]`, in bf16, fp16 or fp32, or with `x_scale` in e4m3fn or int8.
        weight: `[N, K]`, plain or packed. Unquantised, it has the dtype of `x`, unless `x` is 8-bit.
        x_scale: fp32 `[..., 1]`, or `[..., ceil(K/G)]` for groups of 32 or 128.
        bias: `[N]`, in any float dtype.
        out_dtype: by default that of `x`, or bf16 for 8-bit `x`. `torch.float32` gives the sums unrounded.
    """
    x, weight, out_dtype = autocast.gemm_operands(x, weight, out_dtype)
    return _preshuffle_gemm(out_dtype, x, x_scale, bias, *weight_operands("preshuffle_gemm", weight))


def swiglu_gemm(
    x: Tensor,
    weight: Weight,
    *,
    x_scale: Tensor | None = None,
    bias: Tensor | None = None,
    activation: str = "silu",
    clamp: float | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`swiglu(x @ weight.T + bias)`, as `[..., N/2]`. The gate and up are never written to memory.

    The first half of the rows of `weight` and `bias` is the gate's, and the second half is up's. `activation` and
    `clamp` are as in `swiglu`, and the other arguments as in `preshuffle_gemm`.
    """
    x, weight, out_dtype = autocast.gemm_operands(x, weight, out_dtype)
    index = activation_index("swiglu_gemm", activation)
    return _swiglu_gemm(index, clamp, out_dtype, x, x_scale, bias, *weight_operands("swiglu_gemm", weight))


def out_proj_residual(
    x: Tensor,
    weight: Weight,
    residual: Tensor,
    *,
    x_scale: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`x @ weight.T + bias + residual`, rounded once.

    `residual` is `[..., N]` in any float dtype, which is also the default `out_dtype`. The other arguments are
    those of `preshuffle_gemm`.
    """
    x, weight, _ = autocast.gemm_operands(x, weight, None)
    return _out_proj_residual(residual, out_dtype, x, x_scale, bias, *weight_operands("out_proj_residual", weight))


def down_proj_writeback(
    x: Tensor,
    weight: Weight,
    residual: Tensor,
    out: Tensor | None = None,
    *,
    x_scale: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """Writes `x @ weight.T + bias + residual` into `out`, or else into `residual`, and returns that tensor.

    `out` may be a view and may have its own float dtype. It must not overlap `x` or `weight`.
    """
    x, weight, _ = autocast.gemm_operands(x, weight, None)
    operands = weight_operands("down_proj_writeback", weight)
    refuse_gradients("down_proj_writeback", x, operands[0], residual, out, x_scale, bias)
    target = residual if out is None else out
    if is_view_under_compile(target):
        Checker("down_proj_writeback").shape("out", target, residual.shape, _OUTPUT_SHAPE)
        return target.copy_(_out_proj_residual(residual, target.dtype, x, x_scale, bias, *operands))
    _down_proj_writeback(target, None if target is residual else residual, x, x_scale, bias, *operands)
    mark_written(target)
    return target


_OUTPUT_SHAPE = "the rows of x, the outputs of weight"
_OPERANDS = f"Tensor x, Tensor? x_scale, Tensor? bias, {WEIGHT_OPERANDS}"


def _gemm_fake(out_dtype: torch.dtype | None, *args: Any) -> Tensor:
    check, operands = Checker("preshuffle_gemm"), Operands(*args)
    return operands.x.new_empty(operands.check(check), dtype=check.out_dtype(out_dtype, operands.default_out_dtype))


def _gemm_reference(out_dtype: torch.dtype | None, *args: Any) -> Tensor:
    return _gemm_fake(out_dtype, *args).copy_(Operands(*args).product())


def _swiglu_fake(activation: int, clamp: float | None, out_dtype: torch.dtype | None, *args: Any) -> Tensor:
    check, operands = Checker("swiglu_gemm"), Operands(*args)
    *rows, n = operands.check(check)
    check.that(n % 2 == 0, "weight must have an even N (the gate's rows, then up's), got ", n)
    check_gating(check, activation, clamp)
    return operands.x.new_empty((*rows, n // 2), dtype=check.out_dtype(out_dtype, operands.default_out_dtype))


def _swiglu_reference(activation: int, clamp: float | None, out_dtype: torch.dtype | None, *args: Any) -> Tensor:
    gate, up = gate_and_up(Operands(*args).product(), None)
    return _swiglu_fake(activation, clamp, out_dtype, *args).copy_(gating_alone(activation, clamp).activated(gate, up))


def _residual_fake(residual: Tensor, out_dtype: torch.dtype | None, *args: Any) -> Tensor:
    check = Checker("out_proj_residual")
    shape = Operands(*args).check(check)
    check.tensor("residual", residual, shape, _OUTPUT_SHAPE, FLOAT_DTYPES)
    return residual.new_empty(shape, dtype=check.out_dtype(out_dtype, residual.dtype))


def _residual_reference(residual: Tensor, out_dtype: torch.dtype | None, *args: Any) -> Tensor:
    return _residual_fake(residual, out_dtype, *args).copy_(Operands(*args).product() + residual.float())


def _writeback_fake(out: Tensor, residual: Tensor | None, *args: Any) -> None:
    """Without `residual`, `out` is the residual, and errors call it that."""
    check = Checker("down_proj_writeback")
    shape = Operands(*args).check(check)
    check.tensor("residual", residual, shape, _OUTPUT_SHAPE, FLOAT_DTYPES)
    check.tensor("residual" if residual is None else "out", out, shape, _OUTPUT_SHAPE, FLOAT_DTYPES)


def _check_writeback_memory(out: Tensor, residual: Tensor | None, *args: Any) -> None:
    check, operands = Checker("down_proj_writeback"), Operands(*args)
    name = "residual" if residual is None else "out"
    check.writable(name, out)
    check.apart(name, out, "x", operands.x)
    check.apart(name, out, "weight", operands.weight)


def _writeback_reference(out: Tensor, residual: Tensor | None, *args: Any) -> None:
    out.copy_(Operands(*args).product() + (out if residual is None else residual).float())


_preshuffle_gemm = define(f"preshuffle_gemm(ScalarType? out_dtype, {_OPERANDS}) -> Tensor", _gemm_fake, _gemm_reference)
_swiglu_gemm = define(
    f"swiglu_gemm(int activation, float? clamp, ScalarType? out_dtype, {_OPERANDS}) -> Tensor",
    _swiglu_fake,
    _swiglu_reference,
)
_out_proj_residual = define(
    f"out_proj_residual(Tensor residual, ScalarType? out_dtype, {_OPERANDS}) -> Tensor",
    _residual_fake,
    _residual_reference,
)
_down_proj_writeback = define(
    f"down_proj_writeback(Tensor(a!) out, Tensor? residual, {_OPERANDS}) -> ()",
    _writeback_fake,
    _writeback_reference,
    _check_writeback_memory,
)


def _save_operands(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    count = len(Operands._fields)
    Operands(*inputs[-count:]).save(ctx, "preshuffle_gemm" if len(inputs) == count + 1 else "out_proj_residual")


def _save_swiglu_operands(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.gating = gating_alone(*inputs[:2])
    Operands(*inputs[3:]).save(ctx, "swiglu_gemm", recomputes=True)


def _swiglu_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """The forward pass kept no gate or up, so they are computed again."""
    operands, _ = Operands.saved(ctx)
    gate_up = _preshuffle_gemm(torch.float32, *operands)
    gate_up_grad, _, _ = backward_op(gate_up, None, grad.float(), False, *ctx.gating)
    return None, None, None, *_operand_gradients(operands, ctx, gate_up_grad)


def _gemm_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return None, *_operand_gradients(Operands.saved(ctx)[0], ctx, grad)


def _operand_gradients(operands: Operands, ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """`grad` is rounded to the dtype of x only where that has a faster unit. Autograd rounds each result."""
    wants_x, _, wants_bias, wants_weight, *rest = ctx.needs_input_grad[-len(operands) :]
    dtype, grad_rows = fastest_dtype(grad, ctx.dtype), grad.unsqueeze(0).flatten(0, -2)
    bias_grad = grad_rows.sum(0, dtype=torch.float32) if wants_bias else None
    x_grad, weight_grad, grad_rows = None, None, grad_rows.to(dtype)
    if wants_x:
        x_grad = input_grad(grad_rows, operands.of_weight) if operands.format else grad_rows @ operands.weight.to(dtype)
        x_grad = x_grad.view(*grad.shape[:-1], x_grad.shape[1])
    if wants_weight:
        x = operands.x if operands.x_scale is None else operands.real_x()
        weight_grad = grad_rows.T @ x.unsqueeze(0).flatten(0, -2).to(dtype)
    return x_grad, None, bias_grad, weight_grad, *[None] * len(rest)


_ROWS = ("x", "x_scale", "residual")
_preshuffle_gemm = with_gradient(_preshuffle_gemm, _gemm_backward, _save_operands, by_rows=_ROWS)
_swiglu_gemm = with_gradient(_swiglu_gemm, _swiglu_backward, _save_swiglu_operands, by_rows=_ROWS)
_out_proj_residual = with_gradient(
    _out_proj_residual, lambda ctx, grad: (grad, *_gemm_backward(ctx, grad)), _save_operands, by_rows=_ROWS
)

_preshuffle_gemm = with_shortcut("preshuffle_gemm", _preshuffle_gemm)
_swiglu_gemm = with_shortcut("swiglu_gemm", _swiglu_gemm)
_out_proj_residual = with_shortcut("out_proj_residual", _out_proj_residual)
_down_proj_writeback = with_shortcut("down_proj_writeback", _down_proj_writeback)
