"""RMS normalisation, with a residual added after it or before it."""

import math
from typing import Any

import torch
from torch import Tensor

from fusedops.checker import Checker
from fusedops.dtypes import FLOAT_DTYPES
from fusedops.ops.autograd import is_under_torch_func, with_gradient
from fusedops.ops.registry import define
from fusedops.sizes import ceil_div

_GRAD_ROWS = 64  # As kNormGradRows in csrc/params.h.


def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    *,
    residual: Tensor | None = None,
    eps: float = 1e-6,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`x / sqrt(mean(x ** 2) + eps) * weight` over the last dimension, rounded once.

    `weight` is `[H]` in any float dtype. A `residual`, of the shape of `x`, is added to the result. `out_dtype`
    defaults to its dtype, or else to that of `x`.
    """
    return _rms_norm(x, weight, residual, eps, out_dtype)


def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    *,
    eps: float = 1e-6,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns `rms_norm(x + residual, weight)` and `x + residual`, in one pass.

    The sum has the dtype of `residual`, and is rounded to it before the norm. `out_dtype` is the norm's, and defaults
    to the dtype of `x`.
    """
    return _add_rms_norm(x, weight, residual, eps, out_dtype)


def _inverse_rms(x: Tensor, eps: float) -> Tensor:
    return (x.square().mean(-1, keepdim=True) + eps).rsqrt()


def normalized(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    """The formula, in fp32."""
    y = x.float() * _inverse_rms(x.float(), eps)
    return y if weight is None else y * weight.float()


def _check(op: str, x: Tensor, weight: Tensor | None, residual: Tensor | None, eps: float) -> Checker:
    check = Checker(op)
    check.that(x.dim() >= 1, "x must have shape [..., H], got []")
    check.dtype("x", x.dtype, FLOAT_DTYPES)
    check.tensor("weight", weight, x.shape[-1:], "the features of x", FLOAT_DTYPES)
    check.tensor("residual", residual, x.shape, "that of x", FLOAT_DTYPES)
    check.that(eps >= 0, "eps must be at least 0, got ", eps)
    return check


def _fake(x: Tensor, weight: Tensor | None, residual: Tensor | None, eps: float, out_dtype: Any) -> Tensor:
    check = _check("rms_norm", x, weight, residual, eps)
    return x.new_empty(x.shape, dtype=check.out_dtype(out_dtype, (x if residual is None else residual).dtype))


def _reference(x: Tensor, weight: Tensor | None, residual: Tensor | None, eps: float, out_dtype: Any) -> Tensor:
    y = normalized(x, weight, eps)
    return _fake(x, weight, residual, eps, out_dtype).copy_(y if residual is None else y + residual)


def _add_fake(x: Tensor, weight: Tensor | None, residual: Tensor, eps: float, out_dtype: Any) -> tuple[Tensor, Tensor]:
    check = _check("add_rms_norm", x, weight, residual, eps)
    return x.new_empty(x.shape, dtype=check.out_dtype(out_dtype, x.dtype)), residual.new_empty(x.shape)


def _add_reference(
    x: Tensor, weight: Tensor | None, residual: Tensor, eps: float, out_dtype: Any
) -> tuple[Tensor, Tensor]:
    out, total = _add_fake(x, weight, residual, eps, out_dtype)
    total.copy_(x.float() + residual)
    return out.copy_(normalized(total, weight, eps)), total


def _gradients(
    x: Tensor, weight: Tensor | None, grad: Tensor, added_grad: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    """Returns the gradient of x, and each row's part of the weight's, in fp32."""
    inverse = _inverse_rms(x.float(), eps)
    unit, weighted = x.float() * inverse, grad.float() if weight is None else grad.float() * weight
    x_grad = (weighted - unit * (weighted * unit).mean(-1, keepdim=True)) * inverse
    return x_grad if added_grad is None else x_grad + added_grad, grad * unit


def _backward_fake(
    x: Tensor, weight: Tensor | None, grad: Tensor, added_grad: Tensor | None, eps: float, wants_weight_grad: bool
) -> tuple[Tensor, Tensor]:
    """The second result has rows whose sum is the weight's gradient."""
    _check("rms_norm_backward", x, weight, added_grad, eps).tensor("grad", grad, x.shape, "that of x", FLOAT_DTYPES)
    parts = ceil_div(math.prod(x.shape[:-1]), _GRAD_ROWS) if wants_weight_grad else 0
    return x.new_empty(x.shape), x.new_empty(parts, x.shape[-1], dtype=torch.float32)


def backward_with_torch(*args: Any) -> tuple[Tensor, Tensor]:
    (x_grad, weight_grads), (unrounded, by_row) = _backward_fake(*args), _gradients(*args[:-1])
    weight_grads.zero_()[:1] = by_row.sum_to_size(by_row.shape[-1])
    return x_grad.copy_(unrounded), weight_grads


_rms_norm = define(
    "rms_norm(Tensor x, Tensor? weight, Tensor? residual, float eps, ScalarType? out_dtype) -> Tensor",
    _fake,
    _reference,
)
_add_rms_norm = define(
    "add_rms_norm(Tensor x, Tensor? weight, Tensor residual, float eps, ScalarType? out_dtype) -> (Tensor, Tensor)",
    _add_fake,
    _add_reference,
)
_rms_norm_backward = define(
    "rms_norm_backward(Tensor x, Tensor? weight, Tensor grad, Tensor? added_grad, float eps, bool wants_weight_grad)"
    " -> (Tensor, Tensor)",
    _backward_fake,
    backward_with_torch,
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, _, ctx.eps, _ = inputs
    ctx.save_for_backward(x, weight)


def _save_sum(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    _, weight, _, ctx.eps, _ = inputs
    ctx.save_for_backward(output[1], weight)


def _saved_gradients(ctx: Any, grad: Tensor, added_grad: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Autograd can differentiate the formula again, and not the kernel."""
    (x, weight), wants_weight_grad = ctx.saved_tensors, ctx.needs_input_grad[1]
    if torch.is_grad_enabled() or is_under_torch_func():
        x_grad, parts = _gradients(x, weight, grad, added_grad, ctx.eps)
    else:
        x_grad, parts = _rms_norm_backward(x, weight, grad, added_grad, ctx.eps, wants_weight_grad)
    return x_grad, parts.unsqueeze(0).flatten(0, -2).sum(0) if wants_weight_grad else None


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return *_saved_gradients(ctx, grad, None), grad if ctx.needs_input_grad[2] else None, None, None


def _add_backward(ctx: Any, grad: Tensor, sum_grad: Tensor) -> tuple[Tensor | None, ...]:
    total_grad, weight_grad = _saved_gradients(ctx, grad, sum_grad)
    return total_grad, weight_grad, total_grad, None, None


_rms_norm = with_gradient(_rms_norm, _backward, _save, by_rows=["x", "residual"])
_add_rms_norm = with_gradient(_add_rms_norm, _add_backward, _save_sum)
