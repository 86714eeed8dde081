"""The gradient of a GEMM's input, on the best unit for its dtype. A packed weight is never expanded whole.

A CPU has an fp32 kernel for packed weights. Where PyTorch has a faster unit, it gets a bounded block of the weight at a
time.
"""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusedops import native
from fusedops.ops import composition
from fusedops.ops.autograd import with_gradient
from fusedops.ops.gemm_operands import WEIGHT_OPERANDS
from fusedops.weights import layout
from fusedops.weights.formats import FORMATS, WeightFormat

_BLOCK_ELEMENTS = 1 << 23
_LEAST_ROWS_TO_EXPAND = 32  # With fewer, writing the weight out again costs more than a faster unit saves.


def input_grad(
    grad: Tensor, weight: tuple[Any, ...], group_sizes: Tensor | None = None, group_offset: int = 0
) -> Tensor:
    """`grad @ weight` in fp32, for `[M, N]` and a weight's operands. A grouped one needs its group sizes."""
    return _input_grad(grad, group_sizes, group_offset, *weight)


def row_ranges(group_sizes: Tensor) -> list[slice]:
    """This waits for the device."""
    return list(itertools.starmap(slice, itertools.pairwise([0, *group_sizes.clamp_min(0).cumsum(0).tolist()])))


def _of_one_matrix(grad: Tensor, weight: Tensor, scale_bits: Tensor | None, *description: int) -> Tensor:
    (weight_format, n, k, group), dtype = description, composition.fastest_dtype(grad, grad.dtype)
    if weight_format == WeightFormat.PLAIN:
        return _in_blocks_of_outputs(grad, dtype, len(weight), weight.shape[1], lambda begin, end: weight[begin:end])
    if not composition.takes_cpu_route(grad) or native.why_no_kernels("cpu"):
        packed = layout.Packed(layout.for_device(weight_format, grad.device), weight, scale_bits, n, k, group)
        ids = torch.arange(n, device=grad.device)
        return _in_blocks_of_outputs(grad, dtype, n, k, lambda begin, end: packed.unpack(ids[begin:end]).real())
    if len(grad) < _LEAST_ROWS_TO_EXPAND:
        return torch.ops.fusedops_runtime.input_grad(grad, weight, scale_bits, *description)
    total, grad = grad.new_empty(len(grad), k, dtype=torch.float32), grad.to(dtype)
    step = max(_BLOCK_ELEMENTS // max(n, 1) // 128, 1) * 128
    for begin in range(0, k, step):
        end = min(begin + step, k)
        block = torch.ops.fusedops_runtime.expand_weight(weight, scale_bits, *description, begin, end, dtype)
        total[:, begin:end] = grad @ block.T
    return total


def _in_blocks_of_outputs(
    grad: Tensor, dtype: torch.dtype, n: int, k: int, real_rows: Callable[[int, int], Tensor]
) -> Tensor:
    total, step = grad.new_zeros(len(grad), k, dtype=torch.float32), max(_BLOCK_ELEMENTS // max(k, 1), 1)
    for begin in range(0, n, step):
        total += grad[:, begin : begin + step].to(dtype) @ real_rows(begin, begin + step).to(dtype)
    return total


def _compute(
    grad: Tensor, group_sizes: Tensor | None, group_offset: int, panels: Tensor, scale_bits: Tensor | None, *rest: Any
) -> Tensor:
    *description, _ = rest
    if group_sizes is None:
        return _of_one_matrix(grad, panels, scale_bits, *description)
    total = _fake(grad, group_sizes, group_offset, panels, scale_bits, *rest).zero_()
    for index, rows in enumerate(row_ranges(group_sizes)[group_offset : group_offset + len(panels)]):
        if rows.start < rows.stop:
            own_scales = None if scale_bits is None else scale_bits[index]
            total[rows] = _of_one_matrix(grad[rows], panels[index], own_scales, *description)
    return total


def _fake(grad: Tensor, group_sizes: Tensor | None, group_offset: int, weight: Tensor, *rest: Any) -> Tensor:
    _, weight_format, _, k, _, _ = rest
    return grad.new_empty(grad.shape[0], k if weight_format else weight.shape[-1], dtype=torch.float32)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, group_sizes, ctx.group_offset, panels, scale_bits, *ctx.description = inputs
    ctx.save_for_backward(group_sizes, panels, scale_bits)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """For a second derivative through a packed weight, which is the forward product again."""
    group_sizes, *weight = ctx.saved_tensors
    dtype = FORMATS[ctx.description[0]].dtype
    x = grad.to(dtype if dtype.itemsize > 1 else torch.float32)
    if group_sizes is None:
        result = torch.ops.fusedops.preshuffle_gemm(torch.float32, x, None, None, *weight, *ctx.description)
    else:
        arguments = group_sizes, ctx.group_offset, torch.float32, x, None, None
        result = torch.ops.fusedops.grouped_gemm(*arguments, *weight, *ctx.description)
    return result, *[None] * (len(ctx.needs_input_grad) - 1)


_input_grad = composition.define_composed(
    f"input_grad(Tensor grad, Tensor? group_sizes, int group_offset, {WEIGHT_OPERANDS}) -> Tensor", _fake, _compute
)
_input_grad = with_gradient(_input_grad, _backward, _save)
