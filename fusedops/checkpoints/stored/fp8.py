"""8-bit values stored as they are, with a scale for each block: of 128 by 128, of a row, or of the whole matrix."""

from collections.abc import Iterable
from typing import Any

import torch

from fusedops.checkpoints.settings import refuse_switched_on, require
from fusedops.checkpoints.stored.matrix import Codes, FloatMatrix, Opener, QuantizedMatrix, StoredMatrix
from fusedops.checkpoints.tensors import FLOATS, Tensors
from fusedops.dtypes import FP8
from fusedops.sizes import ceil_div
from fusedops.weights.formats import SCALE_BLOCK, WeightFormat

# The tensors show which layers are in FP8, and the shape and dtype of their scales. Activations stay in float.
_HARMLESS_KEYS = (
    "act_per_tensor", "activation_scheme", "dequantize", "ignored_layers", "kv_cache_scheme", "modules_to_convert",
    "modules_to_not_convert", "scale_fmt", "weight_per_tensor",
)  # fmt: skip


def opener(settings: dict[str, Any]) -> Opener:
    refuse_switched_on("FP8", settings, ("quant_method", "weight_block_size", "fmt", "expert_dtype", *_HARMLESS_KEYS))
    for name, expected in (("fmt", "e4m3"), ("expert_dtype", "fp8")):
        require(name, settings.get(name), settings.get(name) in (None, expected), expected)
    blocks = settings.get("weight_block_size")
    require("weight_block_size", blocks, blocks in (None, False, [SCALE_BLOCK, SCALE_BLOCK]), "[128, 128] or null")
    return open_matrix


def open_matrix(tensors: Tensors, name: str, shape: tuple[int, ...]) -> StoredMatrix:
    if tensors.dtype(name) != FP8:
        return FloatMatrix(tensors, name, shape)
    # Despite the name, stored values are multiplied by it.
    scale = f"{name}_scale" if f"{name}_scale" in tensors else f"{name}_scale_inv"
    return ByteMatrix(tensors, name, shape, scale, [SCALE_BLOCK])


class ByteMatrix(QuantizedMatrix):
    def __init__(
        self, tensors: Tensors, name: str, shape: tuple[int, ...], scale: str, group_sizes: Iterable[int]
    ) -> None:
        super().__init__(tensors, name, shape)
        tensors.claim(name, shape, ["F8_E4M3", "I8"])
        *experts, n, _ = shape
        given = tensors.shape(scale)
        down, across = (*given[len(experts) :], 1, 1)[:2]
        # The rows that share a scale.
        self._height = next((rows for rows in (1, SCALE_BLOCK, n) if ceil_div(n, rows) == down), SCALE_BLOCK)
        self._scale, self.group = scale, self.group_for(scale, across, group_sizes)
        tensors.claim(scale, (*experts, ceil_div(n, self._height), across)[: max(len(given), len(experts))], FLOATS)
        self.format = WeightFormat.FP8 if tensors.dtype(name) == FP8 else WeightFormat.INT8
        self.scale_dtype = tensors.dtype(scale)

    def codes(self, rows: range, columns: slice, expert: tuple[int, ...] = ()) -> Codes:
        scales = self.tensors.whole(self._scale)[expert].reshape(ceil_div(self.shape[-2], self._height), -1)
        return Codes(
            self.tensors.read(self.name, *expert, rows, range(columns.start, columns.stop)),
            scales[torch.arange(rows.start, rows.stop) // self._height],
        )
