"""The packed layouts.

Rows are grouped into panels of 16 and cut into words, and a panel stores word 0 of all its rows, then word 1,
and so on. A kernel thus loads one word for each of 16 outputs at once. N and K are padded with zeros. The bytes are
held as int8 `[panels, words, 16 * word bytes]`, and the bits of the scales as integers `[panels, groups, 16]`.
"""

from enum import Enum, auto
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from fusedops.sizes import ceil_div, round_up
from fusedops.weights import planes
from fusedops.weights.formats import FORMATS, IQ4_VALUES, Format, WeightFormat, WeightRows, widen_iq4

PANEL_WIDTH = 16

# Ascend's cube unit takes a tile straight from memory only if its rows are evenly spaced, so a word is a
# tile's whole depth, and the panels interleave: word 0 of every panel comes first in memory.
CUBE_WORD_INPUTS = 256
CUBE_NIBBLE_SPAN = 64
# A word is what one GPU lane loads at once. This is the layout of AMD's aiter.
_GPU_WORD_BYTES = 16
_GPU_PLANE_STEP = 128

# A zero point takes the place of the lowest four bits of its fp32 scale, so one load brings both. A scale that came
# from bf16 or fp16 has only zeros there.
ZERO_POINT_MASK = 15

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Target(Enum):
    """The kernels that a layout is for."""

    CPU = auto()
    GPU = auto()
    CUBE = auto()


TARGETS = {"cuda": Target.GPU, "npu": Target.CUBE}  # By type of device. Any other takes the CPU's layouts.


class Layout(NamedTuple):
    format: WeightFormat
    target: Target

    @property
    def _format(self) -> Format:
        return FORMATS[self.format]

    @property
    def _looks_up_first(self) -> bool:
        """Only a CPU has an instruction for IQ4's table, so other devices hold the table's values."""
        return self._format.widen is widen_iq4 and self.target is not Target.CPU

    @property
    def bits(self) -> int:
        """That each value takes here."""
        is_widened = self._looks_up_first or (self._format.has_planes and self.target is Target.CUBE)
        return 8 if is_widened else self._format.bits

    @property
    def _has_gpu_planes(self) -> bool:
        return self._format.has_planes and self.target is Target.GPU

    @property
    def word_bytes(self) -> int:
        if self.target is Target.CUBE:
            return CUBE_WORD_INPUTS * self.bits // 8
        return _GPU_WORD_BYTES if self.target is Target.GPU else self._format.cpu_word_bytes

    @property
    def _nibble_span(self) -> int:
        """In each span of this many bytes, the low nibbles hold the first inputs and the high nibbles the next."""
        return CUBE_NIBBLE_SPAN if self.target is Target.CUBE else 4

    def depth(self, k: int) -> int:
        """K with its padding: a multiple of 32 inputs, and of four words or one of the cube unit's."""
        if self.target is Target.CUBE:
            return round_up(k, CUBE_WORD_INPUTS)
        return round_up(k, _GPU_PLANE_STEP if self._has_gpu_planes else max(32, 4 * self.word_bytes * 8 // self.bits))

    def shape(self, n: int, k: int) -> tuple[int, int, int]:
        words = self.depth(k) * self.bits // 8 // self.word_bytes
        return ceil_div(n, PANEL_WIDTH), words, PANEL_WIDTH * self.word_bytes

    def arrange(self, storage: Tensor, shape: tuple[int, ...]) -> Tensor:
        """Views flat bytes as `[..., panels, words, 16 * word bytes]`, in the device's order."""
        if self.target is not Target.CUBE:
            return storage.view(shape)
        *leading, panels, words, width = shape
        return storage.view(*leading, words, panels, width).transpose(-3, -2)

    def store(self, panels: Tensor, values: Tensor) -> None:
        """Fills `panels` with plain [n, k] values."""
        if panels.numel() == 0:
            return
        n, k = values.shape
        values = widen_iq4(values).to(torch.int8) if self._looks_up_first else values.view(_INTEGERS[values.itemsize])
        padded = values.new_zeros(n, self.depth(k))
        padded[:, :k] = values
        target = _by_row(panels)
        target.copy_(to_panels(self._packed(padded.view(torch.int8)).view(target.dtype)).view(target.shape))

    def values(self, panels: Tensor, k: int, ids: Tensor | None = None) -> Tensor:
        """The plain values of the rows `ids`, or else of all rows, as `[..., panels, 16, k]`."""
        words = _by_row(panels) if ids is None else self._words_of_rows(panels, ids)
        if words.numel() == 0:
            return words.new_empty(*words.shape[:-2], k, dtype=self._format.dtype)
        values = self._unpacked(words.flatten(-2).contiguous().view(torch.int8))
        if self._looks_up_first:
            values = torch.bucketize(values.int(), values.new_tensor(IQ4_VALUES, dtype=torch.int32)).to(torch.int8)
        return values.view(self._format.dtype)[..., :k]

    @property
    def _lowest(self) -> int:
        return -128 if self._looks_up_first else self._format.lowest_value

    def _packed(self, values: Tensor) -> Tensor:
        """From the bytes of padded rows to those of their words."""
        if self._has_gpu_planes:
            return planes.pack_for_gpu((values - self._lowest).view(torch.uint8), self.bits)
        if self.bits in (5, 6):  # A CPU holds these negated, for the reason that its kernels give.
            return planes.pack_for_cpu((self._lowest + (1 << self.bits) - 1 - values).view(torch.uint8), self.bits)
        values = self._reordered(values)
        if self.bits != 4:
            return values
        low, high = (values - self._lowest).view(torch.int32).unflatten(1, (-1, 2, self._nibble_span // 4)).unbind(2)
        return (low | high << 4).flatten(1)

    def _unpacked(self, words: Tensor) -> Tensor:
        if self._has_gpu_planes:
            return planes.unpack_from_gpu(words.view(torch.uint8), self.bits).view(torch.int8) + self._lowest
        if self.bits in (5, 6):
            negated = planes.unpack_from_cpu(words.view(torch.uint8), self.bits).view(torch.int8)
            return self._lowest + (1 << self.bits) - 1 - negated
        if self.bits == 4:
            nibbles = words.unflatten(-1, (-1, self._nibble_span))
            words = torch.stack([nibbles & 15, nibbles >> 4 & 15], -2).flatten(-3) + self._lowest
        return self._reordered(words)

    def _words_of_rows(self, panels: Tensor, ids: Tensor) -> Tensor:
        if self.target is not Target.CUBE:
            return _by_row(panels)[ids // PANEL_WIDTH, ids % PANEL_WIDTH]
        # CANN would copy the whole of a transposed view before indexing it, so this indexes the memory as it lies.
        words = panels.transpose(0, 1).unflatten(2, (PANEL_WIDTH, self.word_bytes)).flatten(1, 2)
        return words.index_select(1, ids.flatten()).transpose(0, 1).reshape(*ids.shape, len(words), self.word_bytes)

    def _reordered(self, values: Tensor) -> Tensor:
        """Between the order of the inputs and that of the words. Each case is its own inverse."""
        if self.target is Target.CPU and (
            self.format in (WeightFormat.INT8, WeightFormat.Q8_0) or self._format.widen is widen_iq4
        ):
            # Four inputs to a word, the first two in the low bytes of its halves.
            return torch.stack(values.unflatten(-1, (-1, 2, 2)).unbind(-2), -1).flatten(-3)
        if self.bits == 4 and self.target is Target.GPU:
            # A matrix instruction takes eight inputs from each of four words, and those 32 must share a scale.
            return values.unflatten(-1, (-1, 4, 4, 8)).transpose(-3, -2).flatten(-4)
        return values


def target_of(device: torch.device) -> Target:
    return TARGETS.get(device.type, Target.CPU)


def for_device(weight_format: int, device: torch.device) -> Layout:
    return Layout(WeightFormat(weight_format), target_of(device))


def _by_row(panels: Tensor) -> Tensor:
    """Views the stored bytes as [panels, 16 rows, words, parts of a word]. This is the whole permutation."""
    word_bytes = int(panels.shape[-1]) // PANEL_WIDTH
    # The bytes are viewed as the widest integer that fits, which copies fastest.
    unit = _INTEGERS[min(word_bytes, 8)]
    return panels.view(unit).unflatten(-1, (PANEL_WIDTH, word_bytes // unit.itemsize)).transpose(-3, -2)


def to_panels(rows: Tensor) -> Tensor:
    """[n, width] as [panels, 16 rows, width], padded."""
    panels = ceil_div(len(rows), PANEL_WIDTH)
    if len(rows) % PANEL_WIDTH:
        rows = pad(rows, (0, 0, 0, panels * PANEL_WIDTH - len(rows)))
    return rows.unflatten(0, (panels, PANEL_WIDTH))


def bits_dtype(scale_dtype: torch.dtype) -> torch.dtype:
    """Scales are held as integers, which a module's dtype casts leave alone."""
    return _INTEGERS[scale_dtype.itemsize]


def scales_of(scale_bits: Tensor) -> Tensor:
    return scale_bits.view(torch.float32 if scale_bits.dtype == torch.int32 else torch.bfloat16)


def encode_scales(scales: Tensor, zero_points: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """The bits to store, and as int8 the scales' own bits that zero points have displaced, if any is set."""
    bits = scales.view(bits_dtype(scales.dtype))
    if zero_points is None:
        return bits, None
    displaced = (bits & ZERO_POINT_MASK).to(torch.int8)
    return bits & ~ZERO_POINT_MASK | zero_points.int(), displaced if not bits.is_meta and displaced.any() else None


class Packed(NamedTuple):
    """A packed weight's tensors, with any leading dimensions, and how to read them."""

    layout: Layout
    panels: Tensor
    scale_bits: Tensor | None
    n: int
    k: int
    group: int
    displaced_bits: Tensor | None = None  # See encode_scales. The kernels do without them.

    def unpack(self, ids: Tensor | None = None) -> WeightRows:
        """All the rows, or those with the given ids. The result may share memory with the packed tensors."""

        def all_rows(by_panel: Tensor) -> Tensor:
            return by_panel.flatten(-3, -2)[..., : self.n, :]

        def per_group(stored: Tensor) -> Tensor:
            return all_rows(stored.mT) if ids is None else stored[ids // PANEL_WIDTH, :, ids % PANEL_WIDTH]

        values = self.layout.values(self.panels, self.k, ids)
        rows = WeightRows(self.layout.format, all_rows(values) if ids is None else values, group=self.group)
        if self.scale_bits is None:
            return rows
        bits = per_group(self.scale_bits)
        if FORMATS[rows.format].has_zero_points:
            rows, bits = rows._replace(zero_points=(bits & ZERO_POINT_MASK).to(torch.uint8)), bits & ~ZERO_POINT_MASK
        if self.displaced_bits is not None:
            bits = bits | per_group(self.displaced_bits)
        return rows._replace(scales=bits if FORMATS[rows.format].lines else scales_of(bits))
