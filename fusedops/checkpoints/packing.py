"""Packs parts of a checkpoint's matrices into the decoder's weights, a few rows at a time."""

import bisect
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from fusedops.checker import Checker
from fusedops.checkpoints.input_order import InputOrder, input_orders
from fusedops.checkpoints.stored.matrix import BlockMatrix, QuantizedMatrix, StoredMatrix
from fusedops.dtypes import FLOAT_DTYPES
from fusedops.gpu.vendor_gemm import fp8_library
from fusedops.weights.filling import Rows, converted, float_rows
from fusedops.weights.formats import FORMATS, WeightFormat, WeightRows, joined
from fusedops.weights.frozen_rows import FrozenRows, FrozenWeight, can_be_fp8_rows
from fusedops.weights.packed_weight import PackedWeight


class Place(NamedTuple):
    """Where some rows of a checkpoint's layer went, so that the layer can be saved again."""

    layer: str
    first_row: int  # The first of these rows, counted in that layer.
    weight: FrozenWeight
    expert: int | None  # Which of the weight's matrices has them.
    rows: range  # The rows of that matrix.
    is_in_order: bool  # Whether the inputs are in the layer's own order.
    is_sensitive: bool


class Piece(NamedTuple):
    """Part of a stored matrix."""

    matrix: StoredMatrix
    rows: range
    columns: range
    # The layer that it is saved as, and its first row there.
    layer: str
    first_row: int
    expert: tuple[int, ...] = ()  # The expert's index, if the tensor stacks them.
    is_sensitive: bool = False  # `quant` leaves such rows alone, since they are few and much depends on them.

    def own_quant(self, quant: str | None) -> str | None:
        return None if self.is_sensitive else quant

    def kept_format(self, quant: str | None) -> WeightFormat | None:
        """The format of its stored codes, unless it has none or another format is asked for."""
        if isinstance(self.matrix, BlockMatrix):
            is_kept = self.own_quant(quant) is None and self.matrix.group_in(self.columns) is not None
            return self.matrix.format if is_kept else None
        if isinstance(self.matrix, QuantizedMatrix) and self.own_quant(quant) in (
            None,
            FORMATS[self.matrix.format].quant,
        ):
            return self.matrix.format
        return None

    def joins(self, other: "Piece", quant: str | None) -> bool:
        """Whether the two can be one weight without either changing."""
        if self.kept_format(quant) != other.kept_format(quant):
            return False
        if self.kept_format(quant) is None:
            return self.own_quant(quant) == other.own_quant(quant)
        if isinstance(self.matrix, BlockMatrix):
            return True
        own, others = (_quantized(piece).group_of_each_input() for piece in (self, other))
        return own is others or torch.equal(own.long(), others.long())


def _quantized(piece: Piece) -> QuantizedMatrix:
    assert isinstance(piece.matrix, QuantizedMatrix)
    return piece.matrix


def _blocks(piece: Piece) -> BlockMatrix:
    assert isinstance(piece.matrix, BlockMatrix)
    return piece.matrix


@dataclass
class Packer:
    device: torch.device
    dtype: torch.dtype
    keeps_rows: bool  # Whether 16-bit and FP8 weights stay plain rows, for the vendor's GEMM.
    group_size: int  # For weights that it quantises in groups.
    places: list[Place] = field(default_factory=list)  # Where each piece so far has gone.

    def pack(
        self, pieces: Sequence[Piece], quant: str | None, experts: int | None = None
    ) -> tuple[FrozenWeight, Tensor | None]:
        """Packs the pieces one below another, and cuts them into equal matrices if they are experts.

        The pieces of one matrix must join. Experts that differ in format are widened to the model's dtype. With the
        weight comes the order in which it takes its inputs, if that is not their own.
        """
        quant = pieces[0].own_quant(quant)
        formats, order = {piece.kept_format(quant) for piece in pieces}, None
        read_piece: Callable[[int, range], Rows]
        kept = formats.pop() if len(formats) == 1 else None
        if kept is not None and FORMATS[kept].lines:
            read_piece = functools.partial(self._block_rows, pieces)
            in_place = all(_blocks(piece).is_in_place(piece.columns) for piece in pieces)
        elif kept is not None:
            orders = _orders(pieces, kept)
            Checker("load").that(
                self.group_size in (32, orders[0].group) or FORMATS[kept].bits == 8,
                f"group_size is {self.group_size}, but {pieces[0].layer} is stored in groups of {orders[0].group}",
            )
            scale_dtypes = {_quantized(piece).scale_dtype for piece in pieces}
            scale_dtype = torch.bfloat16 if scale_dtypes == {torch.bfloat16} else torch.float32
            read_piece, in_place = functools.partial(self._stored_rows, pieces, orders, scale_dtype), False
            if orders[0].inputs is not None:
                each = [own.inputs for own in orders[:: len(pieces) // (experts or 1)] if own.inputs is not None]
                order = torch.stack(each).to(self.device, torch.int32)
        else:
            read_piece = functools.partial(self._converted_rows, pieces, quant)
            usable = FLOAT_DTYPES if quant else [self.dtype]
            in_place = all(piece.matrix.dtype_in_place() in usable for piece in pieces)

        starts = [0, *itertools.accumulate(len(piece.rows) for piece in pieces)]

        def read_rows(begin: int, end: int) -> Rows:
            spanned = range(bisect.bisect_right(starts, begin) - 1, bisect.bisect_left(starts, end))
            parts = [read_piece(i, pieces[i].rows[max(begin - starts[i], 0) : end - starts[i]]) for i in spanned]
            return parts[0] if len(parts) == 1 else joined(list(map(converted, parts)))

        height = starts[-1] // (experts or 1)
        shape = [height] if experts is None else [experts, height]
        weight: FrozenWeight
        is_float = quant is None and kept is None
        if self.keeps_rows and (
            is_float or (experts is None and _suits_fp8_library(converted(read_rows(0, 1)), height))
        ):
            weight = FrozenRows(shape, lambda begin, end: converted(read_rows(begin, end)))
        else:
            weight = PackedWeight(shape, read_rows, in_place=in_place, seams={start % height for start in starts})
        for piece, start in zip(pieces, starts, strict=False):
            rows = range(start % height, start % height + len(piece.rows))
            self.places.append(
                Place(
                    piece.layer,
                    piece.first_row,
                    weight,
                    experts and start // height,
                    rows,
                    order is None,
                    piece.is_sensitive,
                )
            )
        return weight, order

    def _stored_rows(
        self, pieces: Sequence[Piece], orders: Sequence[InputOrder], scale_dtype: torch.dtype, index: int, rows: range
    ) -> WeightRows:
        piece, matrix = pieces[index], _quantized(pieces[index])
        codes = matrix.codes(rows, slice(piece.columns.start, piece.columns.stop), piece.expert)
        stored = orders[index].apply(matrix.format, codes._replace(scales=codes.scales.to(scale_dtype)))
        return stored.checked(Checker("load"), matrix.name).to(self.device)

    def _block_rows(self, pieces: Sequence[Piece], index: int, rows: range) -> Rows:
        stored = _blocks(pieces[index]).weight_rows(rows, pieces[index].columns)
        return stored if self.device.type == "cpu" else converted(stored).to(self.device)

    def _converted_rows(self, pieces: Sequence[Piece], quant: str | None, index: int, rows: range) -> Rows:
        piece = pieces[index]
        real = piece.matrix.real(rows, piece.columns, piece.expert)
        dtype = self.dtype if quant is None else real.dtype if real.dtype in FLOAT_DTYPES else torch.float32
        return float_rows(real.to(self.device, dtype), quant, self.group_size, Checker("load"), piece.matrix.name)


def _suits_fp8_library(first: WeightRows, n: int) -> bool:
    k, device = first.values.shape[1], first.values.device
    is_fp8 = first.format == WeightFormat.FP8 and can_be_fp8_rows(k, device)
    return is_fp8 and fp8_library(n, k, first.group, device) is not None


def _orders(pieces: Sequence[Piece], weight_format: WeightFormat) -> list[InputOrder]:
    columns, each = pieces[0].columns, [_quantized(piece).group_of_each_input() for piece in pieces]
    distinct = {id(groups): groups[columns.start : columns.stop] for groups in each}
    orders = dict(zip(distinct, input_orders(list(distinct.values()), FORMATS[weight_format].groups), strict=True))
    return [orders[id(groups)] for groups in each]
