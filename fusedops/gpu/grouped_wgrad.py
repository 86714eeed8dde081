"""The table of `grouped_gemm_wgrad`. It takes that op's arguments."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fusedops.gpu import vendor
from fusedops.gpu.table import Entry, Table, always

LEAST_GROUP_ROWS = 64  # On average.
_MOST_GROUPS = 1023  # One block prepares the library's arguments, with a thread for each group.


def has_library(device: torch.device, dtype: torch.dtype, groups: int, widths: Sequence[int]) -> bool:
    """It takes only bf16 and gives only bf16."""
    fits = dtype == torch.bfloat16 and 0 < groups <= _MOST_GROUPS and all(width and width % 8 == 0 for width in widths)
    return fits and vendor.Library.GROUPED_PRODUCT in vendor.libraries_of(device)


def _accepts(x: Tensor, grad: Tensor, group_sizes: Tensor, out_dtype: torch.dtype | None) -> bool:
    fits = out_dtype in (None, x.dtype) and 0 < len(x) < 2**31
    return fits and has_library(x.device, x.dtype, len(group_sizes), (x.shape[1], grad.shape[1]))


def _aligned(rows: Tensor) -> Tensor:
    is_aligned = rows.stride() == (rows.shape[1], 1) and rows.storage_offset() % 8 == 0
    return rows if is_aligned else rows.clone(memory_format=torch.contiguous_format)


def _with_library(x: Tensor, grad: Tensor, group_sizes: Tensor, _: torch.dtype | None) -> Tensor:
    """With the rows outermost in both operands, a group may have any size, and an empty one gives zeros."""
    ends = group_sizes.clamp(0, len(x)).cumsum(0).clamp_max(len(x)).int()
    return torch._grouped_mm(_aligned(grad).T, _aligned(x), ends)


table = Table(
    "grouped_gemm_wgrad",
    Entry("vendor", _accepts, _with_library, lambda x, _, sizes, *rest: len(x) >= LEAST_GROUP_ROWS * len(sizes)),
    Entry("general", always, lambda *args: torch.ops.fusedops.grouped_gemm_wgrad(*args)),
)
