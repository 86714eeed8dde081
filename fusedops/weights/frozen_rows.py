"""A model's 16-bit or FP8 weight, kept as plain rows so that the vendor's GEMM can read it in place."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedops import native
from fusedops.dtypes import FP8
from fusedops.weights import float8, layout
from fusedops.weights.formats import FLOAT_FORMATS, WeightFormat, WeightRows
from fusedops.weights.packed_weight import PackedWeight

_CHUNK_ELEMENTS = 1 << 24


class FrozenRows:
    """An `[N, K]` or `[G, N, K]` weight that nothing writes again.

    Unlike a caller's plain tensor, a kernel may therefore start to read it while the kernel before is still running.
    It is made like a `PackedWeight`, and has those of its members that a model uses.

    In FP8 it is one matrix on a GPU, whose rows end where packed ones would. Its scales lie as a packed weight's do.
    """

    def __init__(self, rows: Sequence[int], read_rows: Callable[[int, int], WeightRows]) -> None:
        count, first = math.prod(rows), read_rows(0, 1)
        k, dtype = first.values.shape[1], first.values.dtype
        values, scales = float8.as_bytes(first.values).new_empty(count, k), []
        step = max(_CHUNK_ELEMENTS // k, 1)
        for begin in range(0, count, step):
            part = read_rows(begin, min(begin + step, count))
            values[begin : begin + step] = float8.as_bytes(part.values)
            scales += [] if part.scales is None else [part.scales.float()]
        self._values = values.view(dtype).view(*rows, k)
        self._scale_bits = layout.to_panels(torch.cat(scales)).mT.contiguous().view(torch.int32) if scales else None
        self.quant = "fp8" if dtype == FP8 else None
        self._description = (
            (int(WeightFormat.FP8), count, k, first.group) if self.quant else (int(WeightFormat.PLAIN), 0, 0, 0)
        )
        native.gpu.settle_writes(values.device)

    @property
    def shape(self) -> torch.Size:
        return self._values.shape

    @property
    def device(self) -> torch.device:
        return self._values.device

    @property
    def nbytes(self) -> int:
        return self._values.nbytes + (0 if self._scale_bits is None else self._scale_bits.nbytes)

    def _look_up(self, ids: Tensor) -> Tensor:
        """An embedding lookup, in fp32."""
        return self._unpacked(ids).real() if self.quant else self._values.index_select(0, ids).float()

    def _unpacked(self, ids: Tensor, matrix: int | None = None) -> WeightRows:
        if self._scale_bits is not None:
            return fp8_rows(self._values, self._scale_bits, self._description[3]).map(
                lambda rows: float8.as_bytes(rows)[ids].view(rows.dtype)
            )
        values = self._values if matrix is None else self._values[matrix]
        return WeightRows(FLOAT_FORMATS[values.dtype], values[ids])

    def _operands(self) -> tuple[Any, ...]:
        """The arguments that describe this weight to a GEMM op."""
        return self._values, self._scale_bits, *self._description, True


def fp8_rows(values: Tensor, scale_bits: Tensor, group: int) -> WeightRows:
    return WeightRows(WeightFormat.FP8, values, layout.scales_of(scale_bits).mT.flatten(0, 1)[: len(values)], group)


def can_be_fp8_rows(k: int, device: torch.device) -> bool:
    words = layout.for_device(WeightFormat.FP8, device)
    return words.target is layout.Target.GPU and words.depth(k) == k


FrozenWeight = PackedWeight | FrozenRows  # A decoder holds each of its weights as one of these.
