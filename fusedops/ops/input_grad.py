"""The gradient of a GEMM's input through a packed weight, which is never expanded whole.

The CPU has a kernel for it. An accelerator widens a bounded block of rows at a time, for its vendor's GEMM.
"""

import itertools
from typing import Any

import torch
from torch import Tensor

from fusedops import native
from fusedops.ops.autograd import with_gradient
from fusedops.ops.gemm_operands import WEIGHT_OPERANDS
from fusedops.weights import layout
from fusedops.weights.formats import FORMATS

_BLOCK_ELEMENTS = 1 << 23

# It is not among the ops that every backend has a kernel for.
_library = torch.library.Library("fusedops_packed", "DEF")
_library.define(
    f"input_grad(Tensor grad, Tensor? group_sizes, int group_offset, {WEIGHT_OPERANDS}) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag,),
)


def input_grad(
    grad: Tensor, weight: tuple[Any, ...], group_sizes: Tensor | None = None, group_offset: int = 0
) -> Tensor:
    """`grad @ weight` in fp32, for `[M, N]` and a packed weight's operands. A grouped one needs its group sizes."""
    return _input_grad(grad, group_sizes, group_offset, *weight)


def _has_kernel(device: torch.device) -> bool:
    return device.type == "cpu" and native.why_no_kernels("cpu") is None


def _of_one_matrix(grad: Tensor, panels: Tensor, scale_bits: Tensor | None, *description: int) -> Tensor:
    weight_format, n, k, group = description
    if _has_kernel(grad.device):
        return torch.ops.fusedops_runtime.input_grad(grad, panels, scale_bits, *description)
    packed = layout.Packed(layout.for_device(weight_format, grad.device), panels, scale_bits, n, k, group)
    total, step = grad.new_zeros(len(grad), k, dtype=torch.float32), max(_BLOCK_ELEMENTS // max(k, 1), 1)
    for begin in range(0, n, step):
        rows = torch.arange(begin, min(begin + step, n), device=grad.device)
        total.addmm_(grad[:, begin : begin + step].float(), packed.unpack(rows).real())
    return total


def _compute(
    grad: Tensor, group_sizes: Tensor | None, group_offset: int, panels: Tensor, scale_bits: Tensor | None, *rest: Any
) -> Tensor:
    *description, _ = rest
    if group_sizes is None:
        return _of_one_matrix(grad, panels, scale_bits, *description)
    total, ends = grad.new_zeros(len(grad), description[2], dtype=torch.float32), group_sizes.clamp_min(0).cumsum(0)
    groups = list(itertools.pairwise([0, *ends.tolist()]))[group_offset : group_offset + len(panels)]
    for index, (begin, end) in enumerate(groups):
        if begin < end:
            own_scales = None if scale_bits is None else scale_bits[index]
            total[begin:end] = _of_one_matrix(grad[begin:end], panels[index], own_scales, *description)
    return total


def _fake(grad: Tensor, *args: Any) -> Tensor:
    *_, k, _, _ = args
    return grad.new_empty(grad.shape[0], k, dtype=torch.float32)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, group_sizes, ctx.group_offset, panels, scale_bits, *ctx.description = inputs
    ctx.save_for_backward(group_sizes, panels, scale_bits)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """For a second derivative, which is the forward product again."""
    group_sizes, *weight = ctx.saved_tensors
    dtype = FORMATS[ctx.description[0]].dtype
    x = grad.to(dtype if dtype.itemsize > 1 else torch.float32)
    if group_sizes is None:
        result = torch.ops.fusedops.preshuffle_gemm(torch.float32, x, None, None, *weight, *ctx.description)
    else:
        arguments = group_sizes, ctx.group_offset, torch.float32, x, None, None
        result = torch.ops.fusedops.grouped_gemm(*arguments, *weight, *ctx.description)
    return result, *[None] * (len(ctx.needs_input_grad) - 1)


_library.impl("input_grad", _compute, "CompositeExplicitAutograd")
torch.library.register_fake("fusedops_packed::input_grad", _fake, lib=_library)
_input_grad = with_gradient(torch.ops.fusedops_packed.input_grad.default, _backward, _save)
