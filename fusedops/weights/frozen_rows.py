"""A model's 16-bit weight, kept as plain rows so that the vendor's GEMM can read it in place."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedops import native
from fusedops.weights.formats import FLOAT_FORMATS, WeightFormat, WeightRows
from fusedops.weights.packed_weight import PackedWeight

_CHUNK_ELEMENTS = 1 << 24


class FrozenRows:
    """An `[N, K]` or `[G, N, K]` weight that nothing writes again.

    Unlike a caller's plain tensor, a kernel may therefore start to read it while the kernel before is still running.
    It is made like a `PackedWeight`, and has those of its members that a model uses.
    """

    quant = None

    def __init__(self, rows: Sequence[int], read_rows: Callable[[int, int], WeightRows]) -> None:
        count, first = math.prod(rows), read_rows(0, 1).values
        values = first.new_empty(count, first.shape[1])
        step = max(_CHUNK_ELEMENTS // first.shape[1], 1)
        for begin in range(0, count, step):
            values[begin : begin + step] = read_rows(begin, min(begin + step, count)).values
        self._values = values.view(*rows, -1)
        native.gpu.settle_writes(values.device)

    @property
    def shape(self) -> torch.Size:
        return self._values.shape

    @property
    def device(self) -> torch.device:
        return self._values.device

    @property
    def nbytes(self) -> int:
        return self._values.nbytes

    def _look_up(self, ids: Tensor) -> Tensor:
        """An embedding lookup, in fp32."""
        return self._values.index_select(0, ids).float()

    def _unpacked(self, ids: Tensor, matrix: int | None = None) -> WeightRows:
        values = self._values if matrix is None else self._values[matrix]
        return WeightRows(FLOAT_FORMATS[values.dtype], values[ids])

    def _operands(self) -> tuple[Any, ...]:
        """The arguments that describe this weight to a GEMM op."""
        return self._values, None, int(WeightFormat.PLAIN), 0, 0, 0, True


FrozenWeight = PackedWeight | FrozenRows  # A decoder holds each of its weights as one of these.
