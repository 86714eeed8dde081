"""Linear layers: one, or several that share their input."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fusedops import native
from fusedops.gpu.gemm import fp8_group
from fusedops.gpu.kernels import quantize_rows
from fusedops.ops.fp8 import fp8_quant
from fusedops.ops.gemm import down_proj_writeback, out_proj_residual, preshuffle_gemm, swiglu_gemm
from fusedops.weights.formats import WHOLE_ROW
from fusedops.weights.frozen_rows import FrozenWeight


@dataclass(frozen=True, slots=True)
class Projection:
    weight: FrozenWeight
    bias: Tensor | None = None
    # For each matrix and each of its inputs, the int32 column of x to take. See checkpoints/input_order.py.
    order: Tensor | None = None

    def inputs(self, x: Tensor, group_sizes: Tensor | None = None) -> Tensor:
        """Puts the columns of x in the weight's order. With experts, `group_sizes` says how many rows each has."""
        if self.order is None:
            return x
        if x.is_cpu and native.why_no_kernels("cpu") is None:
            return torch.ops.fusedops_recording.gather_inputs(x, self.order, group_sizes)
        if group_sizes is None:
            return x.index_select(1, self.order[0])
        experts = torch.searchsorted(group_sizes.cumsum(0), torch.arange(len(x), device=x.device), right=True)
        return x.gather(1, self.order[experts].long())

    def __call__(self, x: Tensor, x_scale: Tensor | None = None) -> Tensor:
        """Returns fp32."""
        inputs, scales = self._operands(x, x_scale)
        return preshuffle_gemm(inputs, self.weight, x_scale=scales, bias=self.bias, out_dtype=torch.float32)

    def swiglu(self, x: Tensor, activation: str) -> Tensor:
        inputs, scales = self._operands(x)
        return swiglu_gemm(
            inputs, self.weight, x_scale=scales, bias=self.bias, activation=activation, out_dtype=x.dtype
        )

    def added_to(self, residual: Tensor, x: Tensor) -> Tensor:
        inputs, scales = self._operands(x)
        return out_proj_residual(inputs, self.weight, residual, x_scale=scales, bias=self.bias)

    def write_back(self, residual: Tensor, x: Tensor, x_scale: Tensor | None) -> Tensor:
        """Adds the result to the residual in place."""
        inputs, scales = self._operands(x, x_scale)
        return down_proj_writeback(inputs, self.weight, residual, x_scale=scales, bias=self.bias)

    def _operands(self, x: Tensor, x_scale: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """A GPU's prefill rounds x to FP8 too, where the vendor's FP8 product can then take it at twice the speed."""
        x = self.inputs(x)
        if (group := fp8_group(x, self.weight)) is None:
            return x, x_scale
        return quantize_rows(x) if group == WHOLE_ROW else fp8_quant(x, group)


@dataclass(frozen=True, slots=True)
class Joined:
    """Projections of one input, whose outputs lie side by side. They are one weight, unless a checkpoint stores them in
    different formats. Each then has a bias, if only of zeros."""

    parts: tuple[Projection, ...]

    @property
    def nbytes(self) -> int:
        return sum(part.weight.nbytes for part in self.parts)

    def __call__(self, x: Tensor) -> Tensor:
        """Returns fp32."""
        if len(self.parts) == 1:
            return self.parts[0](x)
        widths = [part.weight.shape[0] for part in self.parts]
        out = x.new_empty(len(x), sum(widths), dtype=torch.float32)
        for part, columns in zip(self.parts, out.split_with_sizes(widths, 1), strict=True):
            assert part.bias is not None
            down_proj_writeback(part.inputs(x), part.weight, part.bias.expand_as(columns), columns)
        return out
