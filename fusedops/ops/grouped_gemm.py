"""GEMMs in which each run of rows has a weight of its own, as the experts of a mixture do."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fusedops.checker import Checker
from fusedops.dtypes import FLOAT_DTYPES, INDEX_DTYPES
from fusedops.gpu import grouped_wgrad
from fusedops.ops import autocast, composition
from fusedops.ops.autograd import is_under_torch_func, with_gradient
from fusedops.ops.gemm_operands import WEIGHT_OPERANDS, Operands, Weight, weight_operands
from fusedops.ops.input_grad import input_grad, row_ranges
from fusedops.ops.registry import define


def grouped_gemm(
    x: Tensor,
    weight: Weight,
    group_sizes: Tensor,
    *,
    x_scale: Tensor | None = None,
    bias: Tensor | None = None,
    group_offset: int = 0,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`x[rows] @ weight[j].T + bias[j]` for the rows of each group, as `[M, N]`. Rows that no weight serves give zeros.

    Args:
        x: `[M, K]`.
        weight: `[G, N, K]`, plain or packed. That of an empty group is never read.
        group_sizes: int32 or int64. Group `i` is the next `group_sizes[i]` rows.
        bias: `[G, N]`, in any float dtype.
        group_offset: `weight[j]` serves group `group_offset + j`.
        x_scale, out_dtype: as in `preshuffle_gemm`.
    """
    x, weight, out_dtype = autocast.gemm_operands(x, weight, out_dtype)
    return _grouped_gemm(
        group_sizes, group_offset, out_dtype, x, x_scale, bias, *weight_operands("grouped_gemm", weight)
    )


def grouped_gemm_wgrad(x: Tensor, grad: Tensor, group_sizes: Tensor, *, out_dtype: torch.dtype | None = None) -> Tensor:
    """`grad[rows].T @ x[rows]` for the rows of each group: the gradient of `grouped_gemm`'s `[G, N, K]` weight.

    `x` is `[M, K]` and `grad` is `[M, N]`, in one float dtype, which is also the default `out_dtype`. An empty
    group gives zeros.
    """
    x, grad, out_dtype = autocast.gemm_operands(x, grad, out_dtype)
    return _wgrad_op(x)(x, grad, group_sizes, out_dtype)


def _wgrad_op(x: Tensor) -> Any:
    return _wgrad_on_gpu if x.is_cuda else _wgrad


def _check_group_sizes(check: Checker, group_sizes: Tensor) -> int:
    check.rank("group_sizes", group_sizes, 1, "[groups]")
    check.dtype("group_sizes", group_sizes.dtype, INDEX_DTYPES)
    return group_sizes.shape[0]


def _row_slices(check: Checker, group_sizes: Tensor, rows: int) -> Iterator[slice]:
    check.indices("group_sizes", group_sizes, 0, rows)
    sizes, begin = group_sizes.clamp_min(0).tolist(), 0
    check.that(
        not group_sizes.is_cpu or sum(sizes) <= rows, "group_sizes must sum to at most ", rows, ", got ", sum(sizes)
    )
    for size in sizes:
        yield slice(min(begin, rows), min(begin + size, rows))
        begin += size


def _fake(group_sizes: Tensor, group_offset: int, out_dtype: torch.dtype | None, *args: Any) -> Tensor:
    check, operands = Checker("grouped_gemm"), Operands(*args)
    check.rank("x", operands.x, 2, "[M, K]")
    shape = operands.check(check, grouped=True)
    groups, needed = _check_group_sizes(check, group_sizes), group_offset + operands.weight.shape[0]
    check.that(group_offset >= 0, "group_offset must be at least 0, got ", group_offset)
    check.that(groups >= needed, "group_sizes must have at least ", needed, " groups (group_offset + G), got ", groups)
    return operands.x.new_empty(shape, dtype=check.out_dtype(out_dtype, operands.default_out_dtype))


def _reference(group_sizes: Tensor, group_offset: int, out_dtype: torch.dtype | None, *args: Any) -> Tensor:
    out, operands = _fake(group_sizes, group_offset, out_dtype, *args).zero_(), Operands(*args)
    slices, x = list(_row_slices(Checker("grouped_gemm"), group_sizes, len(out))), operands.real_x()
    for index, rows in enumerate(slices[group_offset : group_offset + len(operands.weight)]):
        if rows.start < rows.stop:
            out[rows] = x[rows] @ operands.real_weight(index).T + (0 if operands.bias is None else operands.bias[index])
    return out


def _wgrad_fake(x: Tensor, grad: Tensor, group_sizes: Tensor, out_dtype: torch.dtype | None) -> Tensor:
    check = Checker("grouped_gemm_wgrad")
    check.rank("x", x, 2, "[M, K]")
    check.dtype("x", x.dtype, FLOAT_DTYPES)
    check.rank("grad", grad, 2, "[M, N]")
    check.tensor("grad", grad, [x.shape[0], grad.shape[1]], "the rows of x", [x.dtype])
    shape = _check_group_sizes(check, group_sizes), grad.shape[1], x.shape[1]
    return x.new_empty(shape, dtype=check.out_dtype(out_dtype, x.dtype))


def _wgrad_reference(x: Tensor, grad: Tensor, group_sizes: Tensor, out_dtype: torch.dtype | None) -> Tensor:
    out = _wgrad_fake(x, grad, group_sizes, out_dtype)
    for index, rows in enumerate(_row_slices(Checker("grouped_gemm_wgrad"), group_sizes, len(x))):
        out[index] = grad[rows].float().T @ x[rows].float()
    return out


_grouped_gemm = define(
    "grouped_gemm(Tensor group_sizes, int group_offset, ScalarType? out_dtype, Tensor x, Tensor? x_scale, Tensor? bias,"
    f" {WEIGHT_OPERANDS}) -> Tensor",
    _fake,
    _reference,
)
_WGRAD = "grouped_gemm_wgrad(Tensor x, Tensor grad, Tensor group_sizes, ScalarType? out_dtype) -> Tensor"
_wgrad = define(_WGRAD, _wgrad_fake, _wgrad_reference)
_wgrad_on_gpu = composition.define_with_table(_WGRAD, grouped_wgrad.table)


def _multiply_each_group(x: Tensor, grad: Tensor, group_sizes: Tensor, out_dtype: torch.dtype | None) -> Tensor:
    out, dtype = _wgrad_fake(x, grad, group_sizes, out_dtype), composition.fastest_dtype(x, x.dtype)
    for matrix, rows in zip(out, row_ranges(group_sizes), strict=True):
        operands = grad[rows].T.to(dtype), x[rows].to(dtype)
        torch.mm(*operands, out=matrix) if out.dtype == dtype else matrix.copy_(torch.mm(*operands))
    return out


_wgrad_by_group = composition.define_composed(
    "weight_grad(Tensor x, Tensor grad, Tensor group_sizes, ScalarType? out_dtype) -> Tensor",
    _wgrad_fake,
    _multiply_each_group,
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    group_sizes, ctx.group_offset, _, *args = inputs
    operands = Operands(*args)
    operands.save(ctx, "grouped_gemm", group_sizes)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """`grad` is first rounded to the dtype of x.

    A CPU gives each group to PyTorch's GEMM, which needs no transposed copy. The grouped kernels serve an accelerator,
    which would have to wait for the sizes, and serve where the gradient is to be differentiated again.
    """
    operands, (group_sizes,) = Operands.saved(ctx)
    first, grad = ctx.group_offset, grad.to(ctx.dtype)
    x_grad = bias_grad = weight_grad = None
    loops = composition.takes_cpu_route(grad) and not torch.is_grad_enabled() and not is_under_torch_func()
    if ctx.needs_input_grad[3] and (operands.format or loops):
        x_grad = input_grad(grad, operands.of_weight, group_sizes, first)
    elif ctx.needs_input_grad[3]:
        x_grad = grouped_gemm(grad, operands.weight.mT, group_sizes, group_offset=first)
    served = group_sizes[first : first + operands.weight.shape[0]]
    if first:  # The groups before those become one, whose gradient is dropped.
        served = torch.cat([group_sizes[:first].sum(0, keepdim=True), served])
    if ctx.needs_input_grad[5]:  # A bias is the weight of an input that is always 1.
        bias_grad = _wgrad(grad.new_ones(len(grad), 1), grad, served, torch.float32)[min(first, 1) :, :, 0]
    if ctx.needs_input_grad[6]:
        x = operands.x if operands.x_scale is None else operands.real_x()
        op = _wgrad_by_group if loops else _wgrad_op(x)
        weight_grad = op(x, grad, served, operands.weight.dtype)[min(first, 1) :]
    return None, None, None, x_grad, None, bias_grad, weight_grad, *[None] * 6


def _save_wgrad(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])


def _wgrad_backward(ctx: Any, weight: Tensor) -> tuple[Tensor | None, ...]:
    x, grad, group_sizes = ctx.saved_tensors
    weight, (wants_x, wants_grad, *_) = weight.to(x.dtype), ctx.needs_input_grad
    x_grad = grouped_gemm(grad, weight.mT, group_sizes) if wants_x else None
    return x_grad, grouped_gemm(x, weight, group_sizes) if wants_grad else None, None, None


_grouped_gemm = with_gradient(_grouped_gemm, _backward, _save)
_wgrad = with_gradient(_wgrad, _wgrad_backward, _save_wgrad)
_wgrad_on_gpu = with_gradient(_wgrad_on_gpu, _wgrad_backward, _save_wgrad)
