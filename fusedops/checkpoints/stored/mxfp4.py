"""MXFP4 as OpenAI publishes it: for each row, blocks of 32 codes in 16 bytes, and an exponent for each block."""

from typing import Any

import torch

from fusedops.checkpoints.settings import refuse_switched_on
from fusedops.checkpoints.stored.matrix import Codes, FloatMatrix, Opener, QuantizedMatrix, StoredMatrix
from fusedops.checkpoints.tensors import Tensors
from fusedops.sizes import ceil_div
from fusedops.weights.bit_fields import from_e8m0, split_nibbles
from fusedops.weights.formats import WeightFormat

BLOCK = 32


def opener(settings: dict[str, Any]) -> Opener:
    # The tensors show which layers are quantised, and `dequantize` only chooses transformers' own kernels.
    refuse_switched_on("MXFP4", settings, ("quant_method", "modules_to_not_convert", "dequantize"))
    return _open


def _open(tensors: Tensors, name: str, shape: tuple[int, ...]) -> StoredMatrix:
    return (_Blocks if f"{name}_blocks" in tensors else FloatMatrix)(tensors, name, shape)


class _Blocks(QuantizedMatrix):
    format, scale_dtype, group = WeightFormat.MXFP4, torch.bfloat16, BLOCK

    def __init__(self, tensors: Tensors, name: str, shape: tuple[int, ...]) -> None:
        super().__init__(tensors, name, shape)
        blocks = (*shape[:-1], ceil_div(shape[-1], BLOCK))
        tensors.claim(f"{name}_blocks", (*blocks, BLOCK // 2), ["U8"])
        tensors.claim(f"{name}_scales", blocks, ["U8"])

    def codes(self, rows: range, columns: slice, expert: tuple[int, ...] = ()) -> Codes:
        blocks, exponents = (self.tensors.read(f"{self.name}_{part}", *expert, rows) for part in ("blocks", "scales"))
        return Codes(split_nibbles(blocks.flatten(1))[:, columns], from_e8m0(exponents))
