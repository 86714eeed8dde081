"""Between a quantised weight's values and scales as the public API has them, and its WeightRows."""

import torch
from torch import Tensor

from fusedops.checker import Checker
from fusedops.dtypes import FLOAT_DTYPES, FP8
from fusedops.sizes import ceil_div
from fusedops.weights import float8
from fusedops.weights.bit_fields import from_e8m0, join_nibbles, split_nibbles, to_e8m0
from fusedops.weights.formats import FORMATS, QUANT_FORMATS, SCALE_BLOCK, WHOLE_ROW, WeightFormat, WeightRows

_ZERO_POINT_DTYPES = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def given_rows(
    check: Checker, values: Tensor, scale: Tensor, zero_point: Tensor | None, quant: str | None, group_size: int
) -> tuple[WeightRows, bool]:
    """Checks the shapes and dtypes. Also says whether each scale covers a square block."""
    weight_format = QUANT_FORMATS[quant or ("fp8" if values.dtype == FP8 else "int8")]
    row = FORMATS[weight_format]
    for name, tensor in (("scale", scale), ("zero_point", zero_point)):
        if tensor is not None and tensor.device != values.device:
            check.fail(f"{name} must be on {values.device} like weight, got {tensor.device}")
    if weight_format == WeightFormat.MXFP4:
        values = split_nibbles(_as_bytes(check, "weight, with a scale,", values, torch.float4_e2m1fn_x2))
        scale = from_e8m0(_as_bytes(check, "scale", scale, torch.float8_e8m0fnu))
    check.dtype("weight, with a scale,", values.dtype, [row.dtype] if quant else [FP8, torch.int8])
    check.dtype("scale", scale.dtype, FLOAT_DTYPES)
    if WHOLE_ROW in row.groups:
        return _8_bit_rows(check, weight_format, values, scale.float())

    shape = [*values.shape[:-1], ceil_div(values.shape[-1], group_size)]
    check.shape("scale", scale, shape, "one for each group of inputs")
    if row.has_zero_points:
        if zero_point is None:
            check.fail(f"zero_point must be given with a scale for {quant}, got None")
        check.tensor("zero_point", zero_point, shape, "that of scale", _ZERO_POINT_DTYPES)
    if (
        torch.bfloat16 in row.scale_dtypes
        and not scale.is_meta
        and torch.equal(scale.bfloat16().float(), scale.float())
    ):
        scale = scale.bfloat16()
    return WeightRows(weight_format, values, scale, group_size, zero_point), False


def given_lines(
    check: Checker, weight_format: WeightFormat, values: Tensor, lines: Tensor | None, group_size: int
) -> WeightRows:
    """The same for one of GGUF's formats."""
    row = FORMATS[weight_format]
    check.that(lines is not None and group_size in row.groups, f"a weight in {row.quant} needs its scales and group")
    check.dtype("weight", values.dtype, [row.dtype])
    shape = [*values.shape[:-1], row.scale_count(values.shape[-1], group_size)]
    check.tensor("scale", lines, shape, "the lines of each group", row.scale_dtypes)
    return WeightRows(weight_format, values, lines, group_size)


def _as_bytes(check: Checker, name: str, tensor: Tensor, own_dtype: torch.dtype) -> Tensor:
    check.dtype(name, tensor.dtype, [torch.uint8, own_dtype])
    return tensor.view(torch.uint8)


def _8_bit_rows(check: Checker, weight_format: WeightFormat, values: Tensor, scale: Tensor) -> tuple[WeightRows, bool]:
    *leading, n, k = values.shape
    rows, blocks = (*leading, n), (*leading, ceil_div(n, SCALE_BLOCK), ceil_div(k, SCALE_BLOCK))
    if scale.shape in (rows, (*rows, 1)):
        return WeightRows(weight_format, values, scale.reshape(*rows, 1)), False
    if scale.shape == blocks:
        return WeightRows(
            weight_format, values, scale.repeat_interleave(SCALE_BLOCK, -2)[..., :n, :], SCALE_BLOCK
        ), True
    if scale.shape != (*rows, blocks[-1]):
        check.fail("scale must have shape ", rows, ", ", blocks, " or ", [*rows, blocks[-1]], ", got ", scale)
    return WeightRows(weight_format, values, scale, SCALE_BLOCK), False


def as_given(rows: WeightRows, block_scales: bool) -> tuple[Tensor, Tensor | None]:
    """The values and scale that `given_rows` takes back, as new tensors."""
    values, scales = rows.values, rows.scales
    if rows.format == WeightFormat.MXFP4 and scales is not None:
        return join_nibbles(values), to_e8m0(scales).contiguous()
    if FORMATS[rows.format].lines and scales is not None:
        scales = scales.clone(memory_format=torch.contiguous_format)
    elif scales is not None:
        scales = scales[..., :: SCALE_BLOCK if block_scales else 1, :] if rows.group else scales[..., 0]
        scales = scales.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    return float8.cloned(values), scales
