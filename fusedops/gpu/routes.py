"""The ops whose GPU kernel is a table. Our C++ binding for each is the op of the same name in `fusedops_gpu`."""

from collections.abc import Callable
from typing import Any, NamedTuple

from fusedops.gpu import gemm, paged_attention


class Route(NamedTuple):
    # Whether the call is so small that it goes straight to the binding, which checks it. This sees unchecked arguments.
    is_small: Callable[..., bool]
    # Takes the op's empty results and its checked arguments, and returns its results.
    launch: Callable[..., Any]


ROUTES = {
    "preshuffle_gemm": Route(gemm.has_few_rows, gemm.preshuffle_gemm),
    "swiglu_gemm": Route(gemm.has_few_rows, gemm.swiglu_gemm),
    "out_proj_residual": Route(gemm.has_few_rows, gemm.out_proj_residual),
    "down_proj_writeback": Route(gemm.has_few_rows, gemm.down_proj_writeback),
    "grouped_gemm": Route(gemm.has_few_rows_in_groups, gemm.grouped_gemm),
    "flash_varlen_attention": Route(paged_attention.has_few_queries, paged_attention.flash_varlen_attention),
}
