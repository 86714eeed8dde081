"""Undoes the shuffles of AMD's aiter and FlyDSL, for `PackedWeight.from_aiter`."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fusedops.checker import Checker
from fusedops.dtypes import FLOAT_DTYPES, FP8
from fusedops.sizes import ceil_div, round_up

_WORD_BYTES = 16
_LAYOUTS = ((16, 16), (16, 32), (32, 16), (32, 32))
_FP4_DTYPES = (torch.uint8, torch.float4_e2m1fn_x2)


def unshuffled(tensor: Tensor, scale: Tensor | None, layout: Sequence[int]) -> tuple[Tensor, Tensor | None, str | None]:
    """The weight, scale and quant that `preshuffle` takes."""
    check = Checker("PackedWeight.from_aiter")
    is_known = isinstance(layout, Sequence) and tuple(layout) in _LAYOUTS
    check.that(is_known, f"layout must be one of {', '.join(map(str, _LAYOUTS))}, got {layout!r}")
    check.that(tensor.dim() in (2, 3), "tensor must have shape [N, K] or [G, N, K], got ", tensor)
    check.dtype("tensor", tensor.dtype, (*FLOAT_DTYPES, FP8, torch.float8_e4m3fnuz, torch.int8, *_FP4_DTYPES))
    check.that(scale is not None or tensor.element_size() > 1, "scale must be given for ", tensor.dtype, ", got None")
    is_fp4 = tensor.dtype in _FP4_DTYPES
    tensor = tensor.view(torch.uint8) if is_fp4 else tensor

    # A panel holds one word of each of its rows, then the next. The layout's second number does not change the order.
    (*leading, n, k), height, word = tensor.shape, layout[0], _WORD_BYTES // tensor.element_size()
    check.that(
        n % height == 0 and k % word == 0, f"tensor must have N and K multiples of {height} and {word}, got ", tensor
    )
    plain = tensor.reshape(*leading, n // height, k // word, height, word).transpose(-3, -2).reshape(tensor.shape)
    if scale is not None and is_fp4:
        return plain, _unshuffled_exponents(check, scale, (*leading, n), ceil_div(2 * k, 32)), "mxfp4"
    if scale is not None and plain.dtype == torch.float8_e4m3fnuz:
        return *_from_fnuz(check, plain, scale), None
    return plain, scale, None


def _unshuffled_exponents(check: Checker, scale: Tensor, rows: tuple[int, ...], groups: int) -> Tensor:
    """fp4's scales lie in tiles of 32 rows by 8 groups, padded to whole tiles or more."""
    check.dtype("scale", scale.dtype, [torch.uint8, torch.float8_e8m0fnu])
    count, width = math.prod(rows), round_up(groups, 8)
    least = round_up(count, 32) * width
    is_whole = scale.numel() >= least and scale.numel() % max(32 * width, 1) == 0
    check.that(is_whole, f"scale must hold whole tiles of 32 by 8 for {count} rows of {groups} groups, got ", scale)
    # Within a tile the order is: group % 4, row % 16, group // 4, row // 16.
    tiles = scale.view(torch.uint8).flatten()[:least].view(ceil_div(count, 32), width // 8, 4, 16, 2, 2)
    return tiles.permute(0, 5, 3, 1, 4, 2).reshape(round_up(count, 32), width)[:count, :groups].reshape(*rows, groups)


def _from_fnuz(check: Checker, values: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """gfx942's e4m3fnuz, as e4m3fn. There the same bits mean twice as much, except that those of ±240 mean NaN.

    So a weight that holds ±240 is converted by value, which moves some of its values below 2**-6 by 2**-10.
    """
    bits = values.view(torch.uint8)
    check.that(not (bits == 0x80).any(), "tensor must be finite, got NaN")
    if (bits & 0x7F == 0x7F).any():
        return values.half().to(FP8), scale
    return bits.view(FP8), scale.float() / 2
