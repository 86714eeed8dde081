"""A checkpoint's weights, checked against those that a model expects."""

from pathlib import Path
from typing import Literal, NamedTuple

import torch

from fusedops.checkpoints.files import weight_files
from fusedops.checkpoints.names import Renames, canonical
from fusedops.checkpoints.stored.matrix import Opener, StoredMatrix, TransposedMatrix
from fusedops.checkpoints.tensors import FLOATS, Tensors

_COMPARED_ROWS = 512


class Expected(NamedTuple):
    """A tensor of a model, as an unquantised checkpoint holds it."""

    name: str
    shape: tuple[int, ...]
    # A "vector" of any shape is read whole and stays in float. A "transposed" matrix has its inputs before its outputs.
    kind: Literal["vector", "matrix", "transposed"]
    tied_to: str | None = None  # Another matrix, which may stand in for this one.
    typical: float = 0.0  # The value around which a vector's entries lie.


class Checkpoint:
    def __init__(self, tensors: Tensors, renames: Renames, open_matrix: Opener) -> None:
        self.tensors, self.renames, self._open_matrix = tensors, renames, open_matrix
        self._layers = {name.rpartition(".")[0] for name in self.tensors}
        self.matrices: dict[str, StoredMatrix] = {}  # By the weight's name.
        self.vectors: dict[str, Tensors] = {}  # The files that each is read from.

    @classmethod
    def of_folder(cls, folder: Path, renames: Renames, open_matrix: Opener) -> "Checkpoint":
        return cls(Tensors(folder, *weight_files(folder), lambda name: canonical(name, renames)), renames, open_matrix)

    def claim(self, expected: Expected) -> None:
        """Raises if the tensor is missing or malformed."""
        name, shape, kind, tied_to, _ = expected
        if kind == "vector":
            self.tensors.claim(name, shape, FLOATS)
            self.vectors[name] = self.tensors
        elif kind == "transposed":  # Its quantised form has the outputs first, like any other matrix.
            open_matrix = TransposedMatrix if name in self.tensors else self._open_matrix
            self.matrices[name] = open_matrix(self.tensors, name, (*shape[:-2], shape[-1], shape[-2]))
        else:
            stored = tied_to if tied_to is not None and self.has(tied_to) and not self.has(name) else name
            if stored not in self.matrices:
                self.matrices[stored] = self._open_matrix(self.tensors, stored, shape)
            self.matrices[name] = self.matrices[stored]

    def refuse_unclaimed(self) -> None:
        """Raises for any other tensor that could change the result."""
        if unexpected := [name for name in self.tensors.unclaimed() if not self._adds_zeros(name)]:
            others = f" (and {len(unexpected) - 1} more)" if len(unexpected) > 1 else ""
            raise self.tensors.error(f"unexpected tensor {unexpected[0]}{others}")

    def are_equal(self, first_name: str, second_name: str) -> bool:
        """Compares two matrices of one shape, a few rows at a time."""
        first, second = self.matrices[first_name], self.matrices[second_name]
        rows, columns = map(range, first.shape)
        spans = (rows[begin : begin + _COMPARED_ROWS] for begin in rows[::_COMPARED_ROWS])
        return first is second or all(torch.equal(first.real(s, columns), second.real(s, columns)) for s in spans)

    def has(self, weight: str) -> bool:
        return weight.removesuffix(".weight") in self._layers

    def _adds_zeros(self, name: str) -> bool:
        """Quantisers write a bias or zero points for layers that have none."""
        is_addend = name.endswith((".bias", ".weight_zero_point")) and self.tensors.dtype(name) is not None
        return is_addend and not self.tensors.read(name).float().any()
