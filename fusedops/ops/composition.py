"""For ops that are made of other ops, ours and the vendor's, in a way that depends on the device."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusedops import native
from fusedops.gpu import Table
from fusedops.ops.autocast import without_autocast
from fusedops.ops.registry import OPS
from fusedops.weights import layout

_library = torch.library.Library("fusedops_composed", "DEF")
COMPOSED_OPS: list[Any] = []

# The instruction sets of the processors on which PyTorch has a fast GEMM for each 16-bit dtype.
_NATIVE_ARITHMETIC = {
    torch.bfloat16: {"avx512_bf16", "amx", "neon_i8mm_bf16"},
    torch.float16: {"amx", "neon_dot"},
}


def define_composed(schema: str, fake: Callable[..., Any], function: Callable[..., Any]) -> Any:
    """Returns the overload to call. A compiler sees only the op, and not the loops and choices within `function`."""
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, without_autocast(torch.no_grad()(function)), "CompositeExplicitAutograd")
    torch.library.register_fake(f"fusedops_composed::{name}", fake, lib=_library)
    COMPOSED_OPS.append(overload := getattr(torch.ops.fusedops_composed, name).default)
    return overload


def define_with_table(schema: str, table: Table) -> Any:
    """Defines a GPU's twin of the op that the table is named for. The table's last entry calls that op."""
    op = OPS[table.name]

    def launch(*args: Any) -> Any:
        op.check(*args)
        op.check_storage(*args)
        return table(*args)

    return define_composed(schema, op.check, launch)


def takes_cpu_route(tensor: Tensor) -> bool:
    """Compositions choose between the CPU's way and an accelerator's here, and nowhere else."""
    return tensor.is_cpu and layout.target_of(tensor.device) is layout.Target.CPU


@functools.cache
def torch_lacks_a_fast_gemm(dtype: torch.dtype) -> bool:
    """Whether PyTorch's GEMM for that dtype is, on this processor, slower than widening the operands to fp32."""
    if dtype == torch.float32 or native.why_no_kernels("cpu"):
        return False
    return not _NATIVE_ARITHMETIC[dtype] & set(native.cpu_isas())


@functools.cache
def has_matrix_unit(dtype: torch.dtype) -> bool:
    """Whether PyTorch multiplies that 16-bit dtype on AMX or on Arm's instructions, rather than on AVX-512's."""
    if torch_lacks_a_fast_gemm(dtype) or native.why_no_kernels("cpu"):
        return not torch_lacks_a_fast_gemm(dtype)
    return bool((_NATIVE_ARITHMETIC[dtype] - {"avx512_bf16"}) & set(native.cpu_isas()))


def fastest_dtype(like: Tensor, dtype: torch.dtype) -> torch.dtype:
    """The dtype in which PyTorch best multiplies operands of `dtype` on that tensor's device."""
    is_slow = dtype.itemsize == 1 or (takes_cpu_route(like) and torch_lacks_a_fast_gemm(dtype))
    return torch.float32 if is_slow else dtype
