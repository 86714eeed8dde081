"""Packs parts of a checkpoint's matrices into the decoder's weights, a few rows at a time."""

import bisect
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from fusedops.checker import Checker
from fusedops.models.checkpoints.input_order import InputOrder, input_orders
from fusedops.models.checkpoints.origin import Place
from fusedops.models.checkpoints.stored.matrix import QuantisedMatrix, StoredMatrix
from fusedops.models.layers.projection import Matrix, Projection
from fusedops.weights.formats import FORMATS, WeightFormat, WeightRows, joined
from fusedops.weights.frozen_rows import FrozenRows
from fusedops.weights.packed_weight import PackedWeight
from fusedops.weights.quantise import quantise


class Block(NamedTuple):
    """Part of a stored matrix."""

    matrix: StoredMatrix
    rows: range
    columns: range
    # The layer that it is saved as, and its first row there.
    layer: str
    first_row: int
    expert: tuple[int, ...] = ()  # Which one, if the tensor stacks them.
    is_sensitive: bool = False  # A few rows on which much depends, which `quant` leaves alone.

    def own_quant(self, quant: str | None) -> str | None:
        return None if self.is_sensitive else quant

    def kept_format(self, quant: str | None) -> WeightFormat | None:
        """That of its stored codes, unless it has none or another is asked for."""
        if isinstance(self.matrix, QuantisedMatrix) and self.own_quant(quant) in (
            None,
            FORMATS[self.matrix.format].quant,
        ):
            return self.matrix.format
        return None

    def joins(self, other: "Block", quant: str | None) -> bool:
        """Whether the two can be one weight without either changing."""
        if self.kept_format(quant) != other.kept_format(quant):
            return False
        if self.kept_format(quant) is None:
            return self.own_quant(quant) == other.own_quant(quant)
        own, others = (_quantised(block).group_of_each_input() for block in (self, other))
        return own is others or torch.equal(own.long(), others.long())


def _quantised(block: Block) -> QuantisedMatrix:
    assert isinstance(block.matrix, QuantisedMatrix)
    return block.matrix


@dataclass
class Packer:
    device: torch.device
    dtype: torch.dtype
    keeps_rows: bool  # Whether 16-bit weights stay plain rows, for the vendor's GEMM.
    group_size: int  # For weights that it quantises to 4 bits.
    places: list[Place] = field(default_factory=list)  # Of all that it has packed.

    def pack(self, blocks: Sequence[Block], quant: str | None, experts: int | None = None) -> Projection:
        """The blocks, one below another, and then cut into equal matrices if they are experts. It has no bias yet.

        A matrix's blocks must join. Experts that differ in format are widened to the model's dtype.
        """
        quant = blocks[0].own_quant(quant)
        formats, order = {block.kept_format(quant) for block in blocks}, None
        read_block: Callable[[int, range], WeightRows]
        kind: type[Matrix]
        if len(formats) == 1 and (kept := formats.pop()) is not None:
            orders = _orders(blocks, kept)
            Checker("load").that(
                self.group_size in (32, orders[0].group) or FORMATS[kept].bits > 4,
                f"group_size is {self.group_size}, but {blocks[0].layer} is stored in groups of {orders[0].group}",
            )
            scale_dtypes = {_quantised(block).scale_dtype for block in blocks}
            scale_dtype = torch.bfloat16 if scale_dtypes == {torch.bfloat16} else torch.float32
            read_block, kind = functools.partial(self._stored_rows, blocks, orders, scale_dtype), PackedWeight
            if orders[0].inputs is not None:
                each = [own.inputs for own in orders[:: len(blocks) // (experts or 1)] if own.inputs is not None]
                order = torch.stack(each).to(self.device, torch.int32)
        else:
            read_block = functools.partial(self._converted_rows, blocks, quant)
            kind = FrozenRows if self.keeps_rows and quant is None else PackedWeight

        starts = [0, *itertools.accumulate(len(block.rows) for block in blocks)]

        def read_rows(begin: int, end: int) -> WeightRows:
            spanned = range(bisect.bisect_right(starts, begin) - 1, bisect.bisect_left(starts, end))
            return joined([read_block(i, blocks[i].rows[max(begin - starts[i], 0) : end - starts[i]]) for i in spanned])

        height = starts[-1] // (experts or 1)
        weight: Matrix = kind([height] if experts is None else [experts, height], read_rows)
        for block, start in zip(blocks, starts, strict=False):
            rows = range(start % height, start % height + len(block.rows))
            self.places.append(
                Place(block.layer, block.first_row, weight, experts and start // height, rows, order is None)
            )
        return Projection(weight, None, order)

    def _stored_rows(
        self, blocks: Sequence[Block], orders: Sequence[InputOrder], scale_dtype: torch.dtype, index: int, rows: range
    ) -> WeightRows:
        block, matrix = blocks[index], _quantised(blocks[index])
        codes = matrix.codes(rows, slice(block.columns.start, block.columns.stop), block.expert)
        stored = orders[index].apply(matrix.format, codes._replace(scales=codes.scales.to(scale_dtype)))
        return stored.checked(Checker("load"), matrix.name).to(self.device)

    def _converted_rows(self, blocks: Sequence[Block], quant: str | None, index: int, rows: range) -> WeightRows:
        block = blocks[index]
        real = block.matrix.real(rows, block.columns, block.expert).to(
            self.device, torch.float32 if quant else self.dtype
        )
        return quantise(real, quant, self.group_size, Checker("load"), block.matrix.name)


def _orders(blocks: Sequence[Block], weight_format: WeightFormat) -> list[InputOrder]:
    columns, each = blocks[0].columns, [_quantised(block).group_of_each_input() for block in blocks]
    distinct = {id(groups): groups[columns.start : columns.stop] for groups in each}
    orders = dict(zip(distinct, input_orders(list(distinct.values()), FORMATS[weight_format].groups), strict=True))
    return [orders[id(groups)] for groups in each]
