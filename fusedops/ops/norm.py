"""RMS normalisation."""

from typing import Any

import torch
from torch import Tensor

from fusedops.checker import Checker
from fusedops.dtypes import FLOAT_DTYPES
from fusedops.ops.autograd import with_gradient
from fusedops.ops.registry import define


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


def _inverse_rms(x: Tensor, eps: float) -> Tensor:
    return (x.square().mean(-1, keepdim=True) + eps).rsqrt()


def normalized(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    """The formula, in fp32."""
    y = x.float() * _inverse_rms(x.float(), eps)
    return y if weight is None else y * weight.float()


def _fake(
    x: Tensor, weight: Tensor | None, residual: Tensor | None, eps: float, out_dtype: torch.dtype | None
) -> Tensor:
    check = Checker("rms_norm")
    check.that(x.dim() >= 1, "x must have shape [..., H], got []")
    check.dtype("x", x.dtype, FLOAT_DTYPES)
    check.tensor("weight", weight, x.shape[-1:], "the features of x", FLOAT_DTYPES)
    check.tensor("residual", residual, x.shape, "that of x", FLOAT_DTYPES)
    check.that(eps >= 0, "eps must be at least 0, got ", eps)
    return x.new_empty(x.shape, dtype=check.out_dtype(out_dtype, (x if residual is None else residual).dtype))


def _reference(
    x: Tensor, weight: Tensor | None, residual: Tensor | None, eps: float, out_dtype: torch.dtype | None
) -> Tensor:
    y = normalized(x, weight, eps)
    return _fake(x, weight, residual, eps, out_dtype).copy_(y if residual is None else y + residual)


_rms_norm = define(
    "rms_norm(Tensor x, Tensor? weight, Tensor? residual, float eps, ScalarType? out_dtype) -> Tensor",
    _fake,
    _reference,
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, _, ctx.eps, _ = inputs
    ctx.save_for_backward(x, weight)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight = ctx.saved_tensors
    residual_grad = grad if ctx.needs_input_grad[2] else None
    grad, inverse = grad.float(), _inverse_rms(x.float(), ctx.eps)
    unit = x.float() * inverse
    weight_grad = (grad * unit).sum_to_size(weight.shape) if ctx.needs_input_grad[1] else None
    if weight is not None:
        grad = grad * weight.float()
    return (grad - unit * (grad * unit).mean(-1, keepdim=True)) * inverse, weight_grad, residual_grad, None, None


_rms_norm = with_gradient(_rms_norm, _backward, _save, by_rows=["x", "residual"])
