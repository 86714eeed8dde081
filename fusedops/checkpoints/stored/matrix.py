"""One matrix of a checkpoint, in whatever tensors stand for it."""

import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from fusedops.checkpoints.settings import is_integer, require
from fusedops.checkpoints.tensors import FLOATS, Tensors
from fusedops.sizes import ceil_div
from fusedops.weights.bit_fields import split_fields, split_nibbles
from fusedops.weights.filling import Rows
from fusedops.weights.formats import FORMATS, WeightFormat


class Codes(NamedTuple):
    """Some rows and columns of a quantised matrix, with the scales and zero points of all those rows' groups."""

    values: Tensor
    scales: Tensor
    zero_points: Tensor | None = None


class StoredMatrix:
    """Making one checks its tensors. `name` is the weight's, and a stack of experts has a leading dimension."""

    def __init__(self, tensors: Tensors, name: str, shape: tuple[int, ...]) -> None:
        self.tensors, self.name, self.shape = tensors, name, shape
        self.layer = name.removesuffix(".weight")

    def real(self, rows: range, columns: range, expert: tuple[int, ...] = ()) -> Tensor:
        """Its values, unrounded, in some float dtype. They may be a view of the file."""
        raise NotImplementedError

    def dtype_in_place(self) -> torch.dtype | None:
        """The dtype that `real` gives, if it gives views of the file."""
        return None


class FloatMatrix(StoredMatrix):
    def __init__(self, tensors: Tensors, name: str, shape: tuple[int, ...]) -> None:
        super().__init__(tensors, name, shape)
        tensors.claim(name, shape, FLOATS)

    def real(self, rows: range, columns: range, expert: tuple[int, ...] = ()) -> Tensor:
        return self.tensors.mapped(self.name, *expert, rows, columns)

    def dtype_in_place(self) -> torch.dtype | None:
        return self.tensors.dtype(self.name)


class TransposedMatrix(StoredMatrix):
    """Floats that are stored with their inputs before their outputs. `shape` has the outputs first, as always."""

    def __init__(self, tensors: Tensors, name: str, shape: tuple[int, ...]) -> None:
        super().__init__(tensors, name, shape)
        tensors.claim(name, (*shape[:-2], shape[-1], shape[-2]), FLOATS)

    def real(self, rows: range, columns: range, expert: tuple[int, ...] = ()) -> Tensor:
        return self.tensors.read(self.name, *expert, columns, rows).T.contiguous()


class BlockMatrix(StoredMatrix):
    """One in a format of GGUF's, whose scales cannot follow its inputs into any order."""

    format: WeightFormat

    def group_in(self, columns: range) -> int | None:
        """The longest group in which those columns keep their codes. None if they cut through the shortest."""
        raise NotImplementedError

    def is_in_place(self, columns: range) -> bool:
        """Whether `weight_rows` gives those columns as the blocks that the file has."""
        raise NotImplementedError

    def weight_rows(self, rows: range, columns: range) -> Rows:
        raise NotImplementedError


class QuantizedMatrix(StoredMatrix):
    format: WeightFormat
    scale_dtype: torch.dtype | None
    group: int  # Adjacent inputs that share a scale, unless `group_of_each_input` says otherwise.

    def codes(self, rows: range, columns: slice, expert: tuple[int, ...] = ()) -> Codes:
        raise NotImplementedError

    def group_of_each_input(self) -> Tensor:
        return in_order(self.shape[-1], self.group)

    def real(self, rows: range, columns: range, expert: tuple[int, ...] = ()) -> Tensor:
        inputs = slice(columns.start, columns.stop)
        values, scales, zero_points = self.codes(rows, inputs, expert)
        real, groups = FORMATS[self.format].widen(values), self.group_of_each_input()[inputs]
        return (real if zero_points is None else real - zero_points[:, groups]) * scales[:, groups].float()

    def claim_group_indices(self, name: str, groups: int) -> Tensor | None:
        """Activation order scatters the groups, and stores that of each input. None if they are in order after all."""
        self.tensors.claim(name, self.shape[-1:], ("I32", "I64"))
        indices = self.tensors.read(name).long()
        if indices.min() < 0 or indices.max() >= groups:
            raise self.tensors.error(f"tensor {name} must be from 0 to {groups - 1}")
        return None if torch.equal(indices, in_order(len(indices), self.group)) else indices.int()

    def group_for(self, scale_name: str, groups: int, configured: Iterable[int]) -> int:
        """The size that makes so many groups. Settings may differ by layer, so the tensor has the last word."""
        k = self.shape[-1]
        for size in (k, *configured, k // max(groups, 1)):
            if size > 0 and ceil_div(k, size) == groups and (size % 32 == 0 or groups == 1):
                return size
        shape = list(self.tensors.shape(scale_name))
        raise self.tensors.error(f"tensor {scale_name} has the shape {shape}, which fits no group size for {k} inputs")


Opener = Callable[[Tensors, str, tuple[int, ...]], StoredMatrix]


@functools.lru_cache(16)
def in_order(inputs: int, group: int) -> Tensor:
    """The same tensor for the same sizes, so that the many experts of a mixture can be told alike by identity."""
    return torch.arange(inputs) // group


def checked_group_size(size: object, bits: int) -> int:
    """-1 stands for the whole row. The kernels' smallest groups set the multiples."""
    multiple = 32 if bits < 8 else 128
    is_supported = isinstance(size, int) and is_integer(size) and (size == -1 or (size > 0 and size % multiple == 0))
    require("group_size", size, is_supported, f"-1 or a multiple of {multiple} for {bits} bits")
    assert isinstance(size, int)
    return size


def split_words(words: Tensor, bits: int) -> Tensor:
    """int32 words as their fields of so many bits in uint8, lowest first, along the last dimension."""
    as_bytes = words.flatten().contiguous().clone().view(torch.uint8).view(*words.shape[:-1], 4 * words.shape[-1])
    return as_bytes if bits == 8 else split_nibbles(as_bytes) if bits == 4 else split_fields(as_bytes, bits)


def signed(fields: Tensor, bits: int) -> Tensor:
    """From symmetric codes that were stored plus half their range."""
    return (fields - (1 << bits - 1)).view(torch.int8)


def words_holding(rows: range, per_word: int) -> tuple[slice, slice]:
    """Where outputs are packed into words: the words that hold the rows, and the rows among those words' fields."""
    first = rows.start // per_word
    return slice(first, ceil_div(rows.stop, per_word)), slice(
        rows.start - first * per_word, rows.stop - first * per_word
    )
