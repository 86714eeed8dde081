"""The table of `grouped_gemm_wgrad`. It takes that op's arguments."""

import torch
from torch import Tensor

from fusedops.gpu import vendor
from fusedops.gpu.table import Entry, Table, always

_LEAST_GROUP_ROWS = 64  # On average.
_MOST_GROUPS = 1023  # One block prepares the library's arguments, with a thread for each group.


def _accepts(x: Tensor, grad: Tensor, group_sizes: Tensor, out_dtype: torch.dtype | None) -> bool:
    """The library takes only bf16 and gives only bf16."""
    if not x.dtype == (out_dtype or x.dtype) == torch.bfloat16 or not 0 < len(group_sizes) <= _MOST_GROUPS:
        return False
    fits = all(0 < len(each) < 2**31 and each.shape[1] > 0 and each.shape[1] % 8 == 0 for each in (x, grad))
    return fits and vendor.Library.GROUPED_PRODUCT in vendor.libraries_of(x.device)


def _aligned(rows: Tensor) -> Tensor:
    is_aligned = rows.stride() == (rows.shape[1], 1) and rows.storage_offset() % 8 == 0
    return rows if is_aligned else rows.clone(memory_format=torch.contiguous_format)


def _with_library(x: Tensor, grad: Tensor, group_sizes: Tensor, _: torch.dtype | None) -> Tensor:
    """With the rows outermost in both operands, a group may have any size, and an empty one gives zeros."""
    ends = group_sizes.clamp(0, len(x)).cumsum(0).clamp_max(len(x)).int()
    return torch._grouped_mm(_aligned(grad).T, _aligned(x), ends)


table = Table(
    "grouped_gemm_wgrad",
    Entry("vendor", _accepts, _with_library, lambda x, _, sizes, *rest: len(x) >= _LEAST_GROUP_ROWS * len(sizes)),
    Entry("general", always, lambda *args: torch.ops.fusedops.grouped_gemm_wgrad(*args)),
)
