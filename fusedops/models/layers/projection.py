"""Linear layers: one, or several that share their input."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fusedops import native
from fusedops.models.devices import traits_of
from fusedops.ops.gemm import down_proj_writeback, preshuffle_gemm
from fusedops.weights.frozen_rows import FrozenRows
from fusedops.weights.packed_weight import PackedWeight

Matrix = PackedWeight | FrozenRows


@dataclass(frozen=True, slots=True)
class Projection:
    weight: Matrix
    bias: Tensor | None = None
    # int32 [matrices, K]: the input of x that each of the weight's takes. See checkpoints/input_order.py.
    order: Tensor | None = None

    def inputs(self, x: Tensor, group_sizes: Tensor | None = None) -> Tensor:
        """x as the weight takes it. With experts, `group_sizes` says how many rows each has."""
        if self.order is None:
            return x
        if x.is_cpu and not traits_of(x.device).is_gpu and native.why_no_kernels("cpu") is None:
            return torch.ops.fusedops_recording.gather_inputs(x, self.order, group_sizes)
        if group_sizes is None:
            return x.index_select(1, self.order[0])
        experts = torch.searchsorted(group_sizes.cumsum(0), torch.arange(len(x), device=x.device), right=True)
        return x.gather(1, self.order[experts].long())

    def __call__(self, x: Tensor) -> Tensor:
        """The fp32 result."""
        return preshuffle_gemm(self.inputs(x), self.weight, bias=self.bias, out_dtype=torch.float32)


@dataclass(frozen=True, slots=True)
class Joined:
    """Projections of one input, whose outputs lie side by side. They are one weight, unless a checkpoint stores them in
    different formats. Each then has a bias, if only of zeros."""

    parts: tuple[Projection, ...]

    @property
    def nbytes(self) -> int:
        return sum(part.weight.nbytes for part in self.parts)

    def __call__(self, x: Tensor) -> Tensor:
        """The fp32 result."""
        if len(self.parts) == 1:
            return self.parts[0](x)
        widths = [part.weight.shape[0] for part in self.parts]
        out = x.new_empty(len(x), sum(widths), dtype=torch.float32)
        for part, columns in zip(self.parts, out.split_with_sizes(widths, 1), strict=True):
            assert part.bias is not None
            down_proj_writeback(part.inputs(x), part.weight, part.bias.expand_as(columns), columns)
        return out
