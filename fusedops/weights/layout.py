"""The packed layouts.

Rows are grouped into panels of 16 and cut into words, and a panel stores word 0 of all its rows, then word 1,
and so on. A kernel thus loads one word for each of 16 outputs at once. N and K are padded with zeros.

Devices differ in the size of a word. The bytes are held as int8 `[panels, words, 16 * word bytes]`, so their
shape tells the layout. On Ascend the panels also interleave: word 0 of every panel comes first in memory.
"""

from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from fusedops.checker import FP8, ceil_div, round_up

PANEL_WIDTH = 16

# Ascend's cube unit takes a tile straight from memory only if its rows are evenly spaced, so a word is a
# tile's whole depth, and the panels interleave.
CUBE_WORD_INPUTS = 256
CUBE_NIBBLE_RUN = 64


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
    word_bytes: int

    @property
    def is_for_cube(self) -> bool:
        return self.word_bytes * 8 == CUBE_WORD_INPUTS * self.bits

    @property
    def nibble_run(self) -> int:
        """So many int4 bytes hold as many inputs, each plus 8, in their low nibbles, and the next in their high."""
        return CUBE_NIBBLE_RUN if self.is_for_cube else 4

    def depth(self, k: int) -> int:
        """K with its padding: whole runs of 32 inputs, and of four words or one of the cube unit's."""
        if self.is_for_cube:
            return round_up(k, CUBE_WORD_INPUTS)
        return round_up(k, max(32, 4 * self.word_bytes * 8 // self.bits))

    def shape(self, n: int, k: int) -> tuple[int, int, int]:
        words = self.depth(k) * self.bits // 8 // self.word_bytes
        return ceil_div(n, PANEL_WIDTH), words, PANEL_WIDTH * self.word_bytes

    def arrange(self, storage: Tensor, shape: tuple[int, ...]) -> Tensor:
        """Views flat bytes as `[..., panels, words, 16 * word bytes]`, in the device's order."""
        if not self.is_for_cube:
            return storage.view(shape)
        *leading, panels, words, width = shape
        return storage.view(*leading, words, panels, width).transpose(-3, -2)


CPU_LAYOUTS: dict[int, Layout] = {
    WeightFormat.BFLOAT16: Layout(torch.bfloat16, 16, 4),  # A shift or a mask widens each of the two.
    WeightFormat.FLOAT16: Layout(torch.float16, 16, 2),
    WeightFormat.FLOAT32: Layout(torch.float32, 32, 4),
    WeightFormat.FP8: Layout(FP8, 8, 2),  # A shift or a multiply makes fp16 of each of the two.
    WeightFormat.INT8: Layout(torch.int8, 8, 4),
    WeightFormat.INT4: Layout(torch.int8, 4, 4),
}

_GPU_WORD_BYTES = 16  # One lane's load. This is the layout of AMD's aiter.

# By type of device, from the bits of a value. Other devices take the CPU's layouts.
WORD_BYTES: dict[str, Callable[[int], int]] = {
    "cuda": lambda bits: _GPU_WORD_BYTES,
    "npu": lambda bits: CUBE_WORD_INPUTS * bits // 8,
}

_UNITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def for_device(weight_format: int, device: torch.device) -> Layout:
    layout = CPU_LAYOUTS[weight_format]
    word_bytes = WORD_BYTES.get(device.type)
    return layout if word_bytes is None else layout._replace(word_bytes=word_bytes(layout.bits))


def of_panels(weight_format: int, panels: Tensor) -> Layout:
    return CPU_LAYOUTS[weight_format]._replace(word_bytes=int(panels.shape[-1]) // PANEL_WIDTH)


def by_row(panels: Tensor) -> Tensor:
    """Views the stored bytes as [panels, 16 rows, words, parts of a word]. This is the whole permutation."""
    word_bytes = int(panels.shape[-1]) // PANEL_WIDTH
    unit = _UNITS[min(word_bytes, 8)]  # The wider, the faster it copies.
    return panels.view(unit).unflatten(-1, (PANEL_WIDTH, word_bytes // unit.itemsize)).transpose(-3, -2)


def to_panels(rows: Tensor) -> Tensor:
    """[n, width] as [panels, 16 rows, width], padded."""
    panels = ceil_div(len(rows), PANEL_WIDTH)
    if len(rows) % PANEL_WIDTH:
        rows = pad(rows, (0, 0, 0, panels * PANEL_WIDTH - len(rows)))
    return rows.unflatten(0, (panels, PANEL_WIDTH))


def store_values(panels: Tensor, values: Tensor, layout: Layout) -> None:
    """Fills `panels` with plain [n, k] values."""
    if panels.numel() == 0:
        return
    n, k = values.shape
    padded = values.new_zeros(n, layout.depth(k))
    padded[:, :k] = values
    padded = _reordered(padded.view(torch.int8), layout)
    if layout.bits == 4:
        low, high = (padded + 8).unflatten(1, (-1, 2, layout.nibble_run)).unbind(2)
        padded = (low | high << 4).flatten(1)
    target = by_row(panels)
    target.copy_(to_panels(padded.view(target.dtype)).view(target.shape))


def from_words(words: Tensor, layout: Layout, k: int) -> Tensor:
    """Rows of `by_row`, with any leading dimensions, as plain values."""
    if words.numel() == 0:
        return words.new_empty(*words.shape[:-2], k, dtype=layout.dtype)
    values = words.flatten(-2).contiguous().view(torch.int8)
    if layout.bits == 4:
        nibbles = values.unflatten(-1, (-1, layout.nibble_run))
        values = torch.stack([nibbles & 15, nibbles >> 4 & 15], -2).flatten(-3) - 8
    return _reordered(values, layout).view(layout.dtype)[..., :k]


def _reordered(values: Tensor, layout: Layout) -> Tensor:
    """Between the order of the inputs and that of the words. Each case is its own inverse."""
    if layout == CPU_LAYOUTS[WeightFormat.INT8]:
        # Four inputs to a word, the first two in the low bytes of its halves.
        return torch.stack(values.unflatten(-1, (-1, 2, 2)).unbind(-2), -1).flatten(-3)
    if layout.bits == 4 and layout.word_bytes == _GPU_WORD_BYTES:
        # A matrix instruction takes eight inputs from each of four words, and those 32 must share a scale.
        return values.unflatten(-1, (-1, 4, 4, 8)).transpose(-3, -2).flatten(-4)
    return values


def scales_by_row(scale_bits: Tensor) -> Tensor:
    """Views the stored [panels, groups, 16] bits as [panels, 16 rows, groups] scales."""
    return scale_bits.view(torch.float32 if scale_bits.dtype == torch.int32 else torch.bfloat16).mT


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
    """The plain [..., n, k] values, and a row of scales for each of their rows."""
    values = from_words(by_row(panels), of_panels(weight_format, panels), k).flatten(-3, -2)[..., :n, :]
    return values, None if scale_bits is None else scales_by_row(scale_bits).flatten(-3, -2)[..., :n, :]
