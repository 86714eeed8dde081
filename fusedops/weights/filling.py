"""Fills a packed weight a few rows at a time, so that no second copy of it is ever whole.

On a CPU, native code does so on all threads (csrc/cpu/packing/). The PyTorch code gives the same bits, and serves other
devices and machines without the kernels.
"""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fusedops import native
from fusedops.checker import Checker
from fusedops.sizes import ceil_div, round_up
from fusedops.weights import layout
from fusedops.weights.formats import FLOAT_FORMATS, FORMATS, QUANT_FORMATS, WHOLE_ROW, WeightFormat, WeightRows, joined
from fusedops.weights.huge_pages import allocate_bytes
from fusedops.weights.layout import PANEL_WIDTH
from fusedops.weights.quantizers import quantize

# The weights that are packed at a time. Temporary copies of a chunk should stay in a CPU's cache. Where there are none,
# a chunk is larger, to be worth waking every thread for. An accelerator's must be worth its launches.
_COPIED_CHUNK, _IN_PLACE_CHUNK, _ACCELERATOR_CHUNK = 1 << 18, 1 << 22, 1 << 24


class RawRows(NamedTuple):
    """Rows that native code can pack in one pass: floats that are yet to be quantised, or the blocks of a GGUF file."""

    format: WeightFormat  # That which they are to have.
    data: Tensor  # Floats [rows, K], or uint8 [rows, the bytes of whole blocks].
    k: int
    group: int
    convert: Callable[[], WeightRows]  # Does the work in PyTorch, and raises for values that are not finite.


Rows = WeightRows | RawRows
ReadRows = Callable[[int, int], Rows]


def float_rows(values: Tensor, quant: str | None, group_size: int, check: Checker, name: str) -> Rows:
    """What `quantize` gives, with the work left until the rows are packed."""
    if quant is None:
        return WeightRows(FLOAT_FORMATS[values.dtype], values)
    group = WHOLE_ROW if WHOLE_ROW in FORMATS[QUANT_FORMATS[quant]].groups else group_size
    convert = functools.partial(quantize, values, quant, group_size, check, name)
    return RawRows(QUANT_FORMATS[quant], values, values.shape[1], group, convert)


def converted(rows: Rows) -> WeightRows:
    return rows.convert() if isinstance(rows, RawRows) else rows


def filled(
    rows: Sequence[int], read_rows: ReadRows, in_place: bool = False, seams: Collection[int] = ()
) -> layout.Packed:
    """Takes the arguments of `PackedWeight`. The tensors have one leading dimension, even for a single matrix."""
    *leading, n = rows
    filler = _Filler(read_rows(0, min(math.prod(rows), 1)), math.prod(leading), n)
    if not filler.panels.is_cpu:
        chunk, seams = _ACCELERATOR_CHUNK, ()
    else:
        chunk = _IN_PLACE_CHUNK if in_place and filler.is_native else _COPIED_CHUNK
    step = round_up(ceil_div(chunk, max(filler.k, 1)), PANEL_WIDTH)
    # A seam within a panel makes that panel a chunk of its own, so that few rows are copied to be joined.
    edges = {edge for seam in seams for edge in (seam - seam % PANEL_WIDTH, min(round_up(seam, PANEL_WIDTH), n))}
    starts = [start for span in itertools.pairwise(sorted({0, *edges, n})) for start in range(*span, step)]
    for matrix, (begin, end) in itertools.product(range(len(filler.panels)), itertools.pairwise([*starts, n])):
        place = matrix, slice(begin // PANEL_WIDTH, ceil_div(end, PANEL_WIDTH))
        filler.store(place, read_rows(matrix * n + begin, matrix * n + end))
    return layout.Packed(
        filler.layout, filler.panels, filler.scale_bits, n, filler.k, filler.group, filler.displaced_bits
    )


def stacked(parts: Sequence[layout.Packed]) -> layout.Packed:
    """Matrices of one format and width, one below another. The tensors have a leading dimension, as from `filled`."""
    first, n = parts[0], sum(part.n for part in parts)
    scale_bits = [part.scale_bits for part in parts if part.scale_bits is not None]
    can_keep_panels = (
        all(part.n % PANEL_WIDTH == 0 for part in parts[:-1])
        and all(part.displaced_bits is None for part in parts)
        and len({bits.dtype for bits in scale_bits}) <= 1
    )
    if not can_keep_panels:
        rows = joined([part.unpack() for part in parts])
        return filled([n], lambda begin, end: rows.map(lambda tensor: tensor[begin:end]))
    shape = (1, *first.layout.shape(n, first.k))
    panels = first.layout.arrange(allocate_bytes(math.prod(shape), first.panels.device), shape)
    for target, part in zip(panels[0].split([len(part.panels) for part in parts]), parts, strict=True):
        target.copy_(part.panels)
    return first._replace(panels=panels, scale_bits=torch.cat(scale_bits)[None] if scale_bits else None, n=n)


class _Filler:
    """Allocates the tensors for a weight whose rows are like `first`, and stores rows in them."""

    def __init__(self, first: Rows, matrices: int, n: int) -> None:
        row, self.group = FORMATS[first.format], first.group
        if isinstance(first, RawRows):
            data, self.k, self._scale_dtype = first.data, first.k, row.scale_dtypes[0]
            scale_count = row.scale_count(first.k, first.group)
        else:
            data, self.k, scale_count = first.values, first.values.shape[1], None
            if first.scales is not None:
                self._scale_dtype, scale_count = row.holding(first.scales.dtype), first.scales.shape[1]

        self.layout = layout.for_device(first.format, data.device)
        shape = (matrices, *self.layout.shape(n, self.k))
        self.panels = self.layout.arrange(allocate_bytes(math.prod(shape), data.device), shape)
        self.scale_bits: Tensor | None = None
        self.displaced_bits: Tensor | None = None
        if scale_count is not None:
            bits_dtype = layout.bits_dtype(self._scale_dtype)
            self.scale_bits = torch.empty(*shape[:2], scale_count, PANEL_WIDTH, dtype=bits_dtype, device=data.device)
        self.is_native = (
            not torch.compiler.is_compiling()
            and type(data) is Tensor  # A subclass may have no memory of its own.
            and data.is_cpu
            and self.layout.target is layout.Target.CPU
            and self.panels.numel() > 0
            and native.why_no_kernels("cpu") is None
        )

    def store(self, place: tuple[int, slice], rows: Rows) -> None:
        """`place` is the matrix, and its panels that the rows fill."""
        if self.is_native and isinstance(rows, RawRows) and self._store_raw(place, rows):
            return
        rows = converted(rows)
        if self.is_native:
            bits = rows.values.view(layout.bits_dtype(rows.values.dtype))
            torch.ops.fusedops_runtime.pack_values(bits, self.panels[place], rows.format)
        else:
            self.layout.store(self.panels[place], rows.values)
        if rows.scales is None or self.scale_bits is None:
            return
        bits, displaced = layout.encode_scales(rows.scales.to(self._scale_dtype), rows.zero_points)
        self.scale_bits.mT[place] = layout.to_panels(bits)
        if displaced is not None:
            if self.displaced_bits is None:
                self.displaced_bits = torch.zeros_like(self.scale_bits, dtype=torch.int8)
            self.displaced_bits.mT[place] = layout.to_panels(displaced)

    def _store_raw(self, place: tuple[int, slice], rows: RawRows) -> bool:
        """Returns False if it met a value that is not finite, for which `convert` then raises the error."""
        assert self.scale_bits is not None
        targets = self.panels[place], self.scale_bits[place]
        if FORMATS[rows.format].lines:
            return torch.ops.fusedops_runtime.pack_blocks(rows.data.view(torch.int8), *targets, rows.format)
        return torch.ops.fusedops_runtime.pack_quantized(rows.data, *targets, rows.format, rows.group)
