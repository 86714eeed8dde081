"""The packed layouts.

Rows are grouped into panels of 16 and cut into words, and a panel stores word 0 of all its rows, then word 1,
and so on. A kernel thus loads one word for each of 16 outputs as a vector. N and K are padded with zeros.
"""

from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from fusedops.ops.checker import FP8, ceil_div, round_up

PANEL_WIDTH = 16
DEPTH_ALIGNMENT = 32


class WeightFormat(IntEnum):
    """Mirrors WeightFormat in csrc/params.h."""

    PLAIN = 0
    BFLOAT16 = 1
    FLOAT16 = 2
    FLOAT32 = 3
    FP8 = 4
    INT8 = 5
    INT4 = 6


class Layout(NamedTuple):
    dtype: torch.dtype  # Of the plain values.
    bits: int
    word: torch.dtype

    def panel_bytes(self, k: int) -> int:
        return round_up(k, DEPTH_ALIGNMENT) * PANEL_WIDTH * self.bits // 8


LAYOUTS: dict[int, Layout] = {
    WeightFormat.BFLOAT16: Layout(torch.bfloat16, 16, torch.int32),  # A shift or a mask widens each of the two.
    WeightFormat.FLOAT16: Layout(torch.float16, 16, torch.int16),
    WeightFormat.FLOAT32: Layout(torch.float32, 32, torch.int32),
    WeightFormat.FP8: Layout(FP8, 8, torch.int8),
    WeightFormat.INT8: Layout(torch.int8, 8, torch.int32),
    WeightFormat.INT4: Layout(torch.int8, 4, torch.int32),
}


def by_row(panels: Tensor, word: torch.dtype) -> Tensor:
    """Views [panels, bytes] as [panels, 16 rows, words]. This is the whole permutation."""
    if panels.numel() == 0:
        return panels.new_empty(len(panels), PANEL_WIDTH, panels.shape[1] // PANEL_WIDTH // word.itemsize, dtype=word)
    return panels.view(word).unflatten(1, (-1, PANEL_WIDTH)).transpose(1, 2)


def to_panels(rows: Tensor) -> Tensor:
    """[n, width] as [panels, 16 rows, width], padded."""
    panels = ceil_div(len(rows), PANEL_WIDTH)
    if len(rows) % PANEL_WIDTH:
        rows = pad(rows, (0, 0, 0, panels * PANEL_WIDTH - len(rows)))
    return rows.unflatten(0, (panels, PANEL_WIDTH))


def to_words(values: Tensor, layout: Layout) -> Tensor:
    """Plain [n, k] values as [n, words]."""
    n, k = values.shape
    padded = values.new_zeros(n, round_up(k, DEPTH_ALIGNMENT))
    padded[:, :k] = values
    if layout.bits == 4:
        # Eight inputs to a word, each plus 8: the first four in the low nibbles of its bytes.
        low, high = (padded + 8).unflatten(1, (-1, 2, 4)).unbind(2)
        padded = (low | high << 4).flatten(1)
    elif layout.dtype == torch.int8:
        padded = _swap_middle_bytes(padded)
    return padded.view(layout.word)


def from_words(words: Tensor, layout: Layout, k: int) -> Tensor:
    """The inverse of to_words, with any leading dimensions."""
    if words.numel() == 0:
        return words.new_empty(*words.shape[:-1], k, dtype=layout.dtype)
    values = words.contiguous().view(layout.dtype)
    if layout.bits == 4:
        nibbles = values.unflatten(-1, (-1, 4))
        values = torch.stack([nibbles & 15, nibbles >> 4 & 15], -2).flatten(-3) - 8
    elif layout.dtype == torch.int8:
        values = _swap_middle_bytes(values)
    return values[..., :k]


def _swap_middle_bytes(values: Tensor) -> Tensor:
    """Four int8 inputs to a word, the first two in the low bytes of its halves. Its own inverse."""
    return torch.stack(values.unflatten(-1, (-1, 2, 2)).unbind(-2), -1).flatten(-3)


def scales_by_row(scale_bits: Tensor) -> Tensor:
    """Views the stored [panels, groups, 16] bits as [panels, 16 rows, groups] scales."""
    return scale_bits.view(torch.float32 if scale_bits.dtype == torch.int32 else torch.bfloat16).transpose(1, 2)


def scaled(values: Tensor, scales: Tensor | None, group: int) -> Tensor:
    """fp32 values times their scales, each of which covers `group` inputs, or with 0 the whole row."""
    if scales is None:
        return values.float()
    if group:
        scales = scales.repeat_interleave(group, -1)[..., : values.shape[-1]]
    return values.float() * scales.float()


def unpack_rows(
    panels: Tensor, scale_bits: Tensor | None, weight_format: int, n: int, k: int
) -> tuple[Tensor, Tensor | None]:
    """The plain [n, k] values, and a row of scales for each of their rows."""
    layout = LAYOUTS[weight_format]
    values = from_words(by_row(panels, layout.word).flatten(0, 1)[:n], layout, k)
    return values, None if scale_bits is None else scales_by_row(scale_bits).flatten(0, 1)[:n]
