"""Chooses the low-bit values and scales that stand for a float weight.

csrc/cpu/packing/quantizers.h makes the same operations in the same order, and must change with this file.
"""

import functools
import itertools
from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.nn.functional import pad

from fusedops.checker import Checker
from fusedops.dtypes import FP8, FP8_MAX
from fusedops.sizes import ceil_div
from fusedops.weights import float8
from fusedops.weights.bit_fields import from_e8m0
from fusedops.weights.formats import E2M1_MAGNITUDES, FLOAT_FORMATS, FORMATS, QUANT_FORMATS, WeightFormat, WeightRows

# How far above the lowest code a symmetric format's search tries putting a group's largest weight. Below 0 clips it.
_PEAK_MARGINS = (0.0, 1.0, 0.5, -0.4, -0.9)
# The steps into which uint4's search tries cutting a group's range. More than 15 clip its ends.
_UINT4_STEPS = (15.0, 14.0, 14.5, 15.5, 16.0, 16.6)

_TINY = torch.finfo(torch.float32).tiny


def quantize(rows: Tensor, quant: str | None, group_size: int, check: Checker, name: str) -> WeightRows:
    if quant is None:
        return WeightRows(FLOAT_FORMATS[rows.dtype], rows)
    # The order in which a sum is added up would otherwise depend on the strides.
    rows, weight_format = rows.contiguous().float(), QUANT_FORMATS[quant]
    check.that(
        rows.is_meta or _peaks(rows).isfinite().all(), name, " must be finite to be quantised, got NaN or infinity"
    )
    if weight_format in _BY_ROW:
        return WeightRows(weight_format, *_BY_ROW[weight_format](rows))
    (n, k), count = rows.shape, ceil_div(rows.shape[1], group_size)
    codes, scales, zero_points = _BY_GROUP[weight_format](
        pad(rows, (0, count * group_size - k)).view(n, count, group_size)
    )
    codes = codes.to(FORMATS[weight_format].dtype).flatten(1)[:, :k]
    zero_points = None if zero_points is None else zero_points.squeeze(-1).to(torch.uint8)
    return WeightRows(weight_format, codes, scales.squeeze(-1), group_size, zero_points)


def _peaks(rows: Tensor) -> Tensor:
    return rows.abs().amax(-1, keepdim=True) if rows.shape[-1] else rows.new_zeros(len(rows), 1)


def _fp8(rows: Tensor) -> tuple[Tensor, Tensor]:
    scales = (_peaks(rows) / FP8_MAX).clamp_min(_TINY)
    return float8.converted((rows / scales).clamp_(-FP8_MAX, FP8_MAX), FP8), scales


def _int8(rows: Tensor) -> tuple[Tensor, Tensor]:
    scales = (_peaks(rows) / 127).clamp_min(_TINY)
    return (rows / scales).round_().to(torch.int8), scales


def _divided(groups: Tensor, divisors: Tensor) -> Tensor:
    """A divisor of 0 belongs to a group of zeros."""
    return groups / divisors.float().masked_fill(divisors == 0, 1)


def _best_scale(groups: Tensor, roundings: Iterable[Tensor]) -> Tensor:
    """Fits a scale to each rounding of a group by least squares, and returns the one that leaves the least error."""
    best_fit = best_gain = torch.zeros_like(groups[..., :1])
    for codes in roundings:
        correlation = (codes * groups).sum(-1, keepdim=True)
        fit = correlation / codes.square_().sum(-1, keepdim=True).clamp_min_(1)
        gain = fit * correlation  # By how much the squared error falls.
        best_fit, best_gain = torch.where(gain > best_gain, fit, best_fit), torch.maximum(gain, best_gain)
    return best_fit


def _symmetric(lowest: int, groups: Tensor) -> tuple[Tensor, Tensor, None]:
    """A scale may be negative, so that the largest weight can take the lowest code whatever its sign.

    Scales are rounded to bf16, which saves a tenth of the bytes.
    """
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    peak = torch.where(high > -low, high, low) + 0.0  # Among zeros, `amin` may pick either sign.
    relative = _divided(groups, peak)
    roundings = ((relative * (lowest + margin)).round_().clamp_(lowest, ~lowest) for margin in _PEAK_MARGINS)
    scales = (_best_scale(relative, roundings) * peak).bfloat16()
    return _divided(groups, scales).round_().clamp_(lowest, ~lowest), scales, None


def _uint4(groups: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Scales are rounded to bf16, which is how a saved model holds them."""
    peak = _peaks(groups)
    relative = _divided(groups, peak)  # So that no range or square overflows.
    low, high = relative.amin(-1, keepdim=True).clamp_max_(0), relative.amax(-1, keepdim=True).clamp_min_(0)
    width = (high - low).clamp_min_(1)
    zero_points = (-15 * low / width).round_()

    def rounded(units: Tensor) -> Tensor:
        return units.round_().clamp_(-zero_points, 15 - zero_points)

    roundings = (rounded(relative * (steps / width)) for steps in _UINT4_STEPS)
    scales = (_best_scale(relative, roundings) * peak).bfloat16()
    return rounded(_divided(groups, scales)) + zero_points, scales, zero_points


def _mxfp4(groups: Tensor) -> tuple[Tensor, Tensor, None]:
    """The standard scale puts a group's largest weight between 4 and 8, and so may clip it to 6. Twice that scale
    never clips, and each group takes whichever leaves less error."""
    magnitudes, (_, exponent) = groups.abs(), torch.frexp(_peaks(groups))
    midpoints = groups.new_tensor([(a + b) / 2 for a, b in itertools.pairwise(E2M1_MAGNITUDES)])

    def rounding(doublings: int) -> tuple[Tensor, Tensor, Tensor]:
        # The limits keep the scale normal, and 6 times it finite.
        scales = from_e8m0((exponent + (124 + doublings)).clamp_(1, 252).to(torch.uint8))
        units = magnitudes / scales
        codes = torch.bucketize(units, midpoints)
        error = (FORMATS[WeightFormat.MXFP4].widen(codes) - units).square_().sum(-1, keepdim=True) * 4**doublings
        return codes, scales, error

    (codes, scales, error), (coarse_codes, coarse_scales, coarse_error) = rounding(0), rounding(1)
    coarse = coarse_error < error
    return torch.where(coarse, coarse_codes, codes) + 8 * (groups < 0), torch.where(coarse, coarse_scales, scales), None


_BY_ROW = {WeightFormat.FP8: _fp8, WeightFormat.INT8: _int8}
# Each takes [rows, groups, group size], and returns the codes, scales and zero points.
_BY_GROUP: dict[WeightFormat, Callable[[Tensor], tuple[Tensor, Tensor, Tensor | None]]] = {
    **{
        each: functools.partial(_symmetric, FORMATS[each].lowest_value)
        for each in (WeightFormat.INT4, WeightFormat.INT5, WeightFormat.INT6)
    },
    WeightFormat.UINT4: _uint4,
    WeightFormat.MXFP4: _mxfp4,
}
