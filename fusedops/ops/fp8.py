"""Quantisation of activations to e4m3fn, with a scale for each group of a row."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from fusedops.checker import Checker
from fusedops.dtypes import FLOAT_DTYPES, FP8, FP8_MAX
from fusedops.ops.autograd import refuse_gradients
from fusedops.ops.registry import define
from fusedops.sizes import ceil_div, round_up

SMALLEST_PEAK = 1e-4


class Fp8Quantized(NamedTuple):
    y_fp8: Tensor
    scales: Tensor


def fp8_quant(
    x: Tensor,
    group_size: int = 128,
    *,
    round_scale: bool = False,
    column_major_scales: bool = False,
    packed_ue8m0: bool = False,
) -> Fp8Quantized:
    """Quantises `[..., H]` to e4m3fn in groups of 32 or 128, the last of which may be short.

    A group has `a = max(max|x|, 1e-4)`, the scale `a / 448` and the codes `e4m3fn(x * (448 / a))`. The scales
    are fp32 `[..., ceil(H / group_size)]`.

    Args:
        round_scale: round each scale up to a power of two, and multiply by its exact inverse.
        column_major_scales: for 2-D `x`, give the scales the strides `(1, rows rounded up to 4)`.
        packed_ue8m0: with `round_scale`, give the scales as int32 words of four biased exponents, lowest first.
    """
    refuse_gradients("fp8_quant", x)
    return Fp8Quantized(*_fp8_quant(x, group_size, round_scale, column_major_scales, packed_ue8m0))


def to_fp8(values: Tensor) -> Tensor:
    """Rounds to nearest even, saturates and keeps NaN."""
    return values.clamp(-FP8_MAX, FP8_MAX).to(FP8)


FP8_OPTIONS = "int group_size, bool round_scale, bool column_major_scales, bool packed_ue8m0"


class Fp8Options(NamedTuple):
    group_size: int
    round_scale: bool
    column_major_scales: bool
    packed_ue8m0: bool

    def empty(self, check: Checker, x: Tensor, width: int) -> tuple[Tensor, Tensor]:
        """Checks the options, and returns empty codes and scales for the rows of `x`."""
        check.that(self.group_size in (32, 128), "group_size must be 32 or 128, got ", self.group_size)
        check.that(self.round_scale or not self.packed_ue8m0, "round_scale must be True with packed_ue8m0, got False")
        check.that(x.dim() == 2 or not self.column_major_scales, "x must be 2-D with column_major_scales, got ", x)
        rows, groups = x.shape[:-1], ceil_div(width, self.group_size)
        shape = (*rows, ceil_div(groups, 4) if self.packed_ue8m0 else groups)
        dtype = torch.int32 if self.packed_ue8m0 else torch.float32
        codes = x.new_empty((*rows, width), dtype=FP8)
        if self.column_major_scales:
            return codes, x.new_empty_strided(shape, (1, round_up(rows[0], 4)), dtype=dtype)
        return codes, x.new_empty(shape, dtype=dtype)

    def fill(self, codes: Tensor, scales: Tensor, y: Tensor, padding: Tensor | None = None) -> None:
        """Quantises fp32 `y`. Rows that `padding` marks, which are zero in `y`, get zero scales."""
        width = y.shape[-1]
        count = ceil_div(width, self.group_size)
        groups = pad(y, (0, count * self.group_size - width)).unflatten(-1, (count, self.group_size))
        peak = groups.abs().amax(-1).clamp_min(SMALLEST_PEAK)
        limit = torch.full_like(peak, FP8_MAX)  # With a Python number, torch multiplies by a rounded inverse.
        scale, factor = peak / limit, limit / peak
        if self.round_scale:
            power = ((scale.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)
            scale = torch.where(scale.isnan(), scale, power)
            factor = 1 / scale
        codes.copy_(to_fp8(groups * factor[..., None]).flatten(-2)[..., :width])
        if padding is not None:
            scale = scale.masked_fill(padding, 0)
        if self.packed_ue8m0:
            exponents = pad(scale.view(torch.int32) >> 23 & 0xFF, (0, -count % 4)).unflatten(
                -1, (ceil_div(count, 4), 4)
            )
            scale = (exponents << torch.arange(0, 32, 8, device=y.device)).sum(-1)
        scales.copy_(scale)


def _fake(x: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    check = Checker("fp8_quant")
    check.that(x.dim() >= 1, "x must have shape [..., H], got []")
    check.dtype("x", x.dtype, FLOAT_DTYPES)
    return Fp8Options(*options).empty(check, x, x.shape[-1])


def _reference(x: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    codes, scales = _fake(x, *options)
    Fp8Options(*options).fill(codes, scales, x.float())
    return codes, scales


_fp8_quant = define(f"fp8_quant(Tensor x, {FP8_OPTIONS}) -> (Tensor, Tensor)", _fake, _reference)
