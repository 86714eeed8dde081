"""A GGUF's tensors, under the names and in the orders that transformers' checkpoints have."""

import functools
import math
import mmap
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fusedops.checker import Checker
from fusedops.checkpoints.gguf.blocks import READERS, mxfp4_codes_and_exponents, values_of_low_bits
from fusedops.checkpoints.gguf.header import TensorInfo
from fusedops.checkpoints.stored.matrix import BlockMatrix, Codes, FloatMatrix, QuantizedMatrix, StoredMatrix
from fusedops.checkpoints.tensors import DTYPES, FLOATS, Entry, Tensors
from fusedops.dtypes import FP8
from fusedops.weights.bit_fields import from_e8m0
from fusedops.weights.filling import RawRows, Rows
from fusedops.weights.formats import FORMATS, GGUF_FORMATS, WeightFormat, WeightRows
from fusedops.weights.scale_lines import RUN

_LOW_BITS = {"Q1_0": 1, "Q2_0": 2}


def _mapped_bytes(path: Path, offset: int, count: int) -> Tensor:
    """Each read has a mapping of its own, whose pages count as the process's memory only while the tensor lives."""
    lead = offset % mmap.ALLOCATIONGRANULARITY
    with path.open("rb", buffering=0) as file:
        try:
            region = mmap.mmap(file.fileno(), lead + count, access=mmap.ACCESS_COPY, offset=offset - lead)
        except ValueError as error:
            raise ValueError(f"{path} was cut off while it was being read") from error
    return torch.frombuffer(region, dtype=torch.uint8, offset=lead)


class View(NamedTuple):
    """A stored tensor, or some rows of one, as the model asks for it."""

    key: str
    stored: TensorInfo
    shape: tuple[int, ...]
    # For each row or column that is asked for, the stored one. A vector's entries count as rows.
    rows: Tensor | None = None
    columns: Tensor | None = None
    convert: Callable[[Tensor], Tensor] | None = None  # Applies to a vector's fp32 values.
    scale: float = 1.0  # A factor on all of a matrix's values.

    def with_rows(self, order: Tensor | None) -> "View":
        """Takes those of its rows, in that order. None takes them all."""
        if order is None:
            return self
        return self._replace(shape=(len(order), *self.shape[1:]), rows=order if self.rows is None else self.rows[order])

    def values(self) -> Tensor:
        """Reads all of a small tensor, in fp32."""
        values = self.real(self.read().clone()).float().view(self.stored.shape)
        values = values if self.rows is None else values[self.rows]
        return (values if self.convert is None else self.convert(values)).view(self.shape)

    def read(self, rows: range | None = None) -> Tensor:
        """Returns the bytes of those rows, or of all that are stored. They may be a view of the file."""
        stored = self.stored
        if rows is None:
            first, count, order = 0, math.prod(stored.shape[:-1]), None
        elif self.rows is None:
            first, count, order = rows.start, len(rows), None
        else:
            order = self.rows[rows.start : rows.stop]
            first, count = int(order.min()), int(order.max() - order.min()) + 1
        table = _mapped_bytes(stored.path, stored.offset + first * stored.row_bytes, count * stored.row_bytes)
        table = table.view(count, -1)
        return table if order is None else table[order - first]

    def real(self, data: Tensor) -> Tensor:
        """The values of bytes that `read` gave."""
        values = self._unscaled(data)
        return values if self.scale == 1 else values.float() * self.scale

    def _unscaled(self, data: Tensor) -> Tensor:
        import gguf

        if self.stored.type in FLOATS:
            return data.view(DTYPES[self.stored.type])
        if self.stored.type == "F8_E4M3":
            return data.view(FP8).float()
        if self.stored.type in _LOW_BITS:
            return values_of_low_bits(data, _LOW_BITS[self.stored.type])
        try:
            with np.errstate(all="ignore"):  # Whoever takes the values refuses those that are not finite.
                return torch.from_numpy(gguf.dequantize(data.numpy(), gguf.GGMLQuantizationType[self.stored.type]))
        except NotImplementedError as error:
            raise ValueError(
                f"{self.stored.path}: tensor {self.key} has the unsupported type {self.stored.type}"
            ) from error

    def in_columns(self, values: Tensor, columns: range) -> Tensor:
        own = slice(columns.start, columns.stop)
        return values[:, own if self.columns is None else self.columns[own]]


class GgufTensors(Tensors):
    def __init__(self, path: Path, views: Mapping[str, View]) -> None:
        """To `claim`, a quantised tensor counts as fp32, since it can be read as that."""
        self.folder, self.views = path, views
        self._entries = {
            name: Entry(path, view.key, view.shape, view.stored.type if view.stored.type in FLOATS else "F32")
            for name, view in views.items()
        }
        self._unclaimed = dict.fromkeys(views)

    def mapped(self, name: str, *index: int | range) -> Tensor:
        """Reads a whole vector, or some rows and columns of a matrix."""
        view = self.views[name]
        if index:
            rows, columns = index
            assert isinstance(rows, range)
            assert isinstance(columns, range)
            return view.in_columns(view.real(view.read(rows)), columns)
        return view.values()


def open_matrix(tensors: Tensors, name: str, shape: tuple[int, ...]) -> StoredMatrix:
    assert isinstance(tensors, GgufTensors)
    floats = FloatMatrix(tensors, name, shape)
    if (view := tensors.views[name]).stored.type in FLOATS:
        return floats
    if view.stored.type == "F8_E4M3":
        return _Fp8(tensors, view, name, shape)
    if view.stored.type == "MXFP4" and view.columns is None and view.scale == 1:
        return _Mxfp4(tensors, view, name, shape)
    return _Blocks(tensors, view, name, shape)


class _Fp8(QuantizedMatrix):
    format, scale_dtype = WeightFormat.FP8, torch.float32

    def __init__(self, tensors: Tensors, view: View, name: str, shape: tuple[int, ...]) -> None:
        super().__init__(tensors, name, shape)
        self._view, self.group = view, shape[1]

    def codes(self, rows: range, columns: slice, expert: tuple[int, ...] = ()) -> Codes:
        values = self._view.in_columns(self._view.read(rows), range(columns.start, columns.stop))
        return Codes(values.view(FP8), torch.full((len(rows), 1), self._view.scale, dtype=torch.float32))


class _Mxfp4(QuantizedMatrix):
    format, scale_dtype, group = WeightFormat.MXFP4, torch.bfloat16, 32

    def __init__(self, tensors: Tensors, view: View, name: str, shape: tuple[int, ...]) -> None:
        super().__init__(tensors, name, shape)
        self._view = view

    def codes(self, rows: range, columns: slice, expert: tuple[int, ...] = ()) -> Codes:
        codes, exponents = mxfp4_codes_and_exponents(self._view.read(rows))
        return Codes(codes[:, columns], from_e8m0(exponents))


class _Blocks(BlockMatrix):
    """A type that has no kernel is rounded to Q8_0, which adds little to the error that it has already."""

    def __init__(self, tensors: Tensors, view: View, name: str, shape: tuple[int, ...]) -> None:
        super().__init__(tensors, name, shape)
        self._view, self._is_kept = view, view.stored.type in GGUF_FORMATS and view.scale == 1
        self.format = GGUF_FORMATS[view.stored.type] if self._is_kept else WeightFormat.Q8_0
        self._block = max(FORMATS[self.format].groups)  # The inputs in a block.
        self._groups: dict[range, int | None] = {}

    def real(self, rows: range, columns: range, expert: tuple[int, ...] = ()) -> Tensor:
        return self.tensors.mapped(self.name, rows, columns)

    def group_in(self, columns: range) -> int | None:
        if self._has_whole_blocks(columns):
            return self._block
        if columns not in self._groups:
            inputs = self._view.in_columns(torch.arange(self.shape[1])[None], columns)[0]

            def fits(group: int) -> bool:
                aligned = (inputs[::group] // group * group)[:, None] + torch.arange(group)
                return self.shape[1] % RUN == 0 and torch.equal(inputs, aligned.flatten())

            self._groups[columns] = max(filter(fits, FORMATS[self.format].groups), default=None)
        return self._groups[columns]

    def is_in_place(self, columns: range) -> bool:
        return self._is_kept and self._has_whole_blocks(columns)

    def weight_rows(self, rows: range, columns: range) -> Rows:
        view, data = self._view, self._view.read(rows)
        if not self._is_kept:
            data = _as_q8_0(view.real(data))
        blocks = data.view(len(rows), self.shape[1] // self._block, -1)
        split = functools.partial(self._split, blocks, columns)
        if self.group_in(columns) != self._block:
            return split()
        if view.columns is None:
            own = blocks[:, columns.start // self._block : columns.stop // self._block]
        else:
            own = blocks[:, view.columns[columns.start : columns.stop : self._block] // self._block]
        return RawRows(self.format, own.flatten(1), len(columns), self._block, split)

    def _has_whole_blocks(self, columns: range) -> bool:
        bounds = (columns.start, columns.stop, self.shape[1])
        return self._view.columns is None and all(bound % self._block == 0 for bound in bounds)

    def _split(self, blocks: Tensor, columns: range) -> WeightRows:
        view, row, group = self._view, FORMATS[self.format], self.group_in(columns)
        assert group is not None
        codes, floats, multipliers = READERS[self.format](blocks)
        values = view.in_columns(codes.flatten(1).view(row.dtype) + row.lowest_value, columns)

        # Each group takes the floats of its block, and its own multipliers.
        parts = [floats.repeat_interleave(self._block // group, 1)]
        if multipliers is not None:
            parts.append(multipliers.reshape(len(blocks), self.shape[1] // group, -1))
        firsts = view.in_columns(torch.arange(self.shape[1])[None], columns)[0, ::group]
        lines = torch.cat(parts, -1).index_select(1, firsts // group).view(torch.int16)
        return WeightRows(self.format, values, lines.flatten(1), group).checked(Checker("load"), self.name)


def _as_q8_0(values: Tensor) -> Tensor:
    import gguf

    with np.errstate(all="ignore"):
        return torch.from_numpy(gguf.quantize(values.float().numpy(), gguf.GGMLQuantizationType.Q8_0))
