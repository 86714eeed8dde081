"""AWQ's GEMM version: 4-bit codes `[K, N/8]` with zero points, both packed along the outputs."""

import functools
from typing import Any

from torch import Tensor

from fusedops.checkpoints.settings import refuse_switched_on, require
from fusedops.checkpoints.stored.matrix import (
    Codes,
    FloatMatrix,
    Opener,
    QuantizedMatrix,
    StoredMatrix,
    checked_group_size,
    split_words,
    words_holding,
)
from fusedops.checkpoints.stored.quantizer_keys import FORMAT_KEYS, HARMLESS_KEYS
from fusedops.checkpoints.tensors import FLOATS, Tensors
from fusedops.sizes import ceil_div
from fusedops.weights.formats import WeightFormat

_NIBBLE_OF_OUTPUT = [0, 4, 1, 5, 2, 6, 3, 7]  # A word holds its even outputs, and then its odd ones.


def opener(settings: dict[str, Any]) -> Opener:
    refuse_switched_on("AWQ", settings, {*FORMAT_KEYS, *HARMLESS_KEYS, "version", "zero_point"})
    bits, version = settings.get("bits", 4), settings.get("version") or settings.get("format") or "gemm"
    require("AWQ bits", bits, bits == 4, "4")
    require("AWQ version", version, str(version).lower() == "gemm", "gemm")
    require("AWQ backend", settings.get("backend"), settings.get("backend") != "llm-awq", "autoawq")
    return functools.partial(_open, checked_group_size(settings.get("group_size", 128), 4))


def _open(group_size: int, tensors: Tensors, name: str, shape: tuple[int, ...]) -> StoredMatrix:
    return (
        FloatMatrix(tensors, name, shape)
        if name in tensors or len(shape) > 2
        else _Awq(tensors, name, shape, group_size)
    )


class _Awq(QuantizedMatrix):
    format = WeightFormat.UINT4

    def __init__(self, tensors: Tensors, name: str, shape: tuple[int, ...], group_size: int) -> None:
        super().__init__(tensors, name, shape)
        (n, k), scales = shape, f"{self.layer}.scales"
        tensors.claim(f"{self.layer}.qweight", (k, ceil_div(n, 8)), ["I32"])
        groups = (*tensors.shape(scales), 0)[0]
        self.group = self.group_for(scales, groups, [group_size])
        tensors.claim(scales, (groups, n), FLOATS)
        tensors.claim(f"{self.layer}.qzeros", (groups, ceil_div(n, 8)), ["I32"])
        self.scale_dtype = tensors.dtype(scales)

    def codes(self, rows: range, columns: slice, expert: tuple[int, ...] = ()) -> Codes:
        scales = self.tensors.whole(f"{self.layer}.scales")[:, rows.start : rows.stop].T
        return Codes(self._unpacked("qweight", rows)[:, columns], scales, self._unpacked("qzeros", rows))

    def _unpacked(self, part: str, rows: range) -> Tensor:
        words, wanted = words_holding(rows, 8)
        nibbles = split_words(self.tensors.whole(f"{self.layer}.{part}")[:, words], 4)
        return nibbles.T.unflatten(0, (-1, 8))[:, _NIBBLE_OF_OUTPUT].flatten(0, 1)[wanted]
