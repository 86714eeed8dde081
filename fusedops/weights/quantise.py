"""Chooses the low-bit values and scales that stand for a float weight."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from fusedops.checker import FP8, FP8_MAX, Checker, ceil_div
from fusedops.weights.layout import WeightFormat

QUANT_FORMATS = {"fp8": WeightFormat.FP8, "int8": WeightFormat.INT8, "int4": WeightFormat.INT4}

_UNQUANTISED_FORMATS = {
    torch.bfloat16: WeightFormat.BFLOAT16,
    torch.float16: WeightFormat.FLOAT16,
    torch.float32: WeightFormat.FLOAT32,
}

# The codes to which int4's search tries mapping a group's largest weight. Those past -8 clip it.
_INT4_PEAK_CODES = (-8.0, -7.0, -7.5, -8.4, -8.9)

_TINY = torch.finfo(torch.float32).tiny


class WeightRows(NamedTuple):
    """Some rows of a weight, ready to be packed."""

    format: WeightFormat
    values: Tensor  # [rows, K]
    scales: Tensor | None = None  # [rows, groups]
    group: int = 0  # Inputs that share a scale; 0 for the whole row.


def check_quant(check: Checker, quant: str | None) -> None:
    check.that(
        quant is None or quant in QUANT_FORMATS, "quant must be None, 'fp8', 'int8' or 'int4', got ", repr(quant)
    )


def quantise(rows: Tensor, quant: str | None, group_size: int, check: Checker, name: str) -> WeightRows:
    if quant is None:
        return WeightRows(_UNQUANTISED_FORMATS[rows.dtype], rows)
    rows = rows.float()
    peak = rows.abs().amax(1, keepdim=True) if rows.shape[1] else rows.new_zeros(len(rows), 1)
    check.that(peak.is_meta or peak.isfinite().all(), name, " must be finite to be quantised, got NaN or infinity")
    if quant == "int4":
        return _quantise_int4(rows, group_size)
    scales = (peak / (FP8_MAX if quant == "fp8" else 127)).clamp_min(_TINY)
    units = rows / scales
    values = units.clamp_(-FP8_MAX, FP8_MAX).to(FP8) if quant == "fp8" else units.round_().to(torch.int8)
    return WeightRows(QUANT_FORMATS[quant], values, scales)


def _quantise_int4(rows: Tensor, group_size: int) -> WeightRows:
    """Tries a few roundings of each group, fits each one's scale by least squares, and keeps the best.

    A scale may be negative, so that the largest weight can take -8 whatever its sign. Scales are rounded to
    bf16, which saves a tenth of the bytes.
    """
    n, k = rows.shape
    count = ceil_div(k, group_size)
    groups = pad(rows, (0, count * group_size - k)).view(n, count, group_size)
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    peak = torch.where(high > -low, high, low)
    relative = groups / peak.masked_fill(peak == 0, 1)

    best_fit, best_gain = torch.zeros_like(peak), torch.zeros_like(peak)
    for peak_code in _INT4_PEAK_CODES:
        codes = (relative * peak_code).round_().clamp_(-8, 7)
        correlation = (codes * relative).sum(-1, keepdim=True)
        fit = correlation / codes.square_().sum(-1, keepdim=True).clamp_min_(1)
        gain = fit * correlation  # By how much the squared error falls.
        best_fit, best_gain = torch.where(gain > best_gain, fit, best_fit), torch.maximum(gain, best_gain)

    scales = (best_fit * peak).bfloat16()
    codes = (groups / scales.float().masked_fill(scales == 0, 1)).round_().clamp_(-8, 7)
    return WeightRows(WeightFormat.INT4, codes.to(torch.int8).flatten(1)[:, :k], scales.squeeze(-1), group_size)
