"""The tables of the dense and the grouped GEMM, and how each op's arguments become a call of one."""

from typing import Any

from torch import Tensor

from fusedops import native
from fusedops.gpu import hopper, kernels, vendor_gemm
from fusedops.gpu.contests import contest_of
from fusedops.gpu.kernels import Gemm
from fusedops.gpu.table import Entry, Table, always
from fusedops.gpu.vendor_gemm import LEAN_ROWS
from fusedops.native.first_use import LIBRARY
from fusedops.weights.formats import WHOLE_ROW, WeightFormat
from fusedops.weights.frozen_rows import FrozenRows, FrozenWeight


def _launch_general(call: Gemm) -> Tensor:
    kernels.general_gemm(*call)
    return call.out


_GENERAL = Entry("general", always, _launch_general)

dense = Table(
    "gemm",
    hopper.ENTRY,
    vendor_gemm.FP8_BY_ROWS,
    vendor_gemm.FP8_BY_BLOCKS,
    vendor_gemm.WITH_RESIDUAL,
    vendor_gemm.IN_16_BITS,
    _GENERAL,
    suite=LIBRARY,
    contest=contest_of,
)
grouped = Table("grouped_gemm", hopper.ENTRY, vendor_gemm.GROUPED, _GENERAL, suite=LIBRARY, contest=contest_of)


def fp8_group(x: Tensor, weight: FrozenWeight) -> int | None:
    """If x is best rounded to FP8 for the vendor's GEMM, the inputs that should share a scale."""
    if not x.is_cuda or weight.quant != "fp8" or x.element_size() != 2 or len(x) <= LEAN_ROWS:
        return None
    _, n, k, group = weight._description
    is_many = len(x) >= vendor_gemm.least_rows(has_rows=isinstance(weight, FrozenRows), is_quantized=True)
    if not is_many or not vendor_gemm.fp8_library(n, k, group, x.device) or native.why_no_kernels("cuda"):
        return None
    entry = vendor_gemm.FP8_BY_ROWS if group == WHOLE_ROW else vendor_gemm.FP8_BY_BLOCKS
    return group if dense.may_run(entry.name) else None


# Every GEMM op's arguments end with x, x_scale, bias, weight, weight_scale, format, n, k, group and frozen.
_X, _WEIGHT = -10, -7


def _is_trivial(x: Tensor, weight: Tensor) -> bool:
    return x.dim() == 0 or x.numel() == 0 or weight.numel() == 0


def has_few_rows(*args: Any) -> bool:
    x = args[_X]
    return (dense.forced is None and x.dim() > 0 and x.numel() <= LEAN_ROWS * x.shape[-1]) or _is_trivial(
        x, args[_WEIGHT]
    )


def has_few_rows_in_groups(group_sizes: Tensor, *args: Any) -> bool:
    x = args[_X]
    return _is_trivial(x, args[_WEIGHT]) or (grouped.forced is None and len(x) <= LEAN_ROWS * group_sizes.numel())


def _rows(tensor: Tensor) -> Tensor:
    matrix = tensor if tensor.dim() == 2 else tensor.reshape(-1, tensor.shape[-1])
    return matrix if matrix.stride(1) == 1 else matrix.contiguous()


def _call(out: Tensor, operands: tuple[Any, ...], residual: Tensor | None = None, **others: Any) -> Gemm:
    x, x_scale, bias, weight, weight_scale, weight_format, n, k, group, frozen = operands
    if weight_format == WeightFormat.PLAIN:
        n, k = weight.shape[-2:]
    target = _rows(out)
    return Gemm(
        target, target if residual is out else None if residual is None else _rows(residual),
        others.get("activation"), others.get("clamp"), others.get("group_sizes"), others.get("group_offset", 0),
        _rows(x), None if x_scale is None else _rows(x_scale), bias, weight, weight_scale, weight_format, n, k,
        group, frozen,
    )  # fmt: skip


# Each of these takes the op's empty result, and then its arguments.


def preshuffle_gemm(out: Tensor, _: Any, *operands: Any) -> Tensor:
    dense(_call(out, operands))
    return out


def swiglu_gemm(out: Tensor, activation: int, clamp: float | None, _: Any, *operands: Any) -> Tensor:
    dense(_call(out, operands, activation=activation, clamp=clamp))
    return out


def out_proj_residual(out: Tensor, residual: Tensor, _: Any, *operands: Any) -> Tensor:
    dense(_call(out, operands, residual))
    return out


def down_proj_writeback(_: None, out: Tensor, residual: Tensor | None, *operands: Any) -> None:
    """A kernel may overwrite the very residual element that it has just read, but no other input."""
    has_rows = out.is_contiguous() or (out.dim() == 2 and out.stride(1) == 1 and out.stride(0) >= out.shape[1])
    x_scale, bias = operands[1:3]
    inputs = (residual, x_scale, bias)
    memory = out.untyped_storage().data_ptr()
    is_apart = not any(each is not None and each.untyped_storage().data_ptr() == memory for each in inputs)
    target = out if has_rows and is_apart else out.new_empty(out.shape)
    dense(_call(target, operands, out if residual is None else residual))
    if target is not out:
        out.copy_(target)


def grouped_gemm(out: Tensor, group_sizes: Tensor, group_offset: int, _: Any, *operands: Any) -> Tensor:
    return grouped(_call(out, operands, group_sizes=group_sizes, group_offset=group_offset))
