"""GPTQ: codes `[K/8, N]` packed along the inputs, zero points packed along the outputs, and each input's group."""

import functools
from typing import Any

from torch import Tensor

from fusedops.checkpoints.settings import object_at, refuse_switched_on, require
from fusedops.checkpoints.stored.matrix import (
    Codes,
    FloatMatrix,
    Opener,
    QuantizedMatrix,
    StoredMatrix,
    checked_group_size,
    signed,
    split_words,
    words_holding,
)
from fusedops.checkpoints.stored.quantizer_keys import FORMAT_KEYS, HARMLESS_KEYS
from fusedops.checkpoints.tensors import FLOATS, Tensors
from fusedops.sizes import ceil_div
from fusedops.weights.formats import WeightFormat

# Version 1 takes one off each zero point by subtracting this from the whole word, borrows included.
_ONE_IN_EACH_FIELD = {4: 0x11111111, 8: 0x01010101}


def opener(settings: dict[str, Any]) -> Opener:
    known, overrides = {*FORMAT_KEYS, *HARMLESS_KEYS, "is_marlin_format"}, object_at(settings, "dynamic")
    for level in (settings, *(object_at(overrides, layers) for layers in overrides)):
        refuse_switched_on("GPTQ", level, known)
    bits, version = settings.get("bits"), settings.get("checkpoint_format") or settings.get("format") or "gptq"
    require("GPTQ bits", bits, bits in (4, 8), "4 or 8")
    require("GPTQ checkpoint_format", version, version in ("gptq", "gptq_v2"), "gptq or gptq_v2")
    require("GPTQ is_marlin_format", True, not settings.get("is_marlin_format"), "false")
    require("GPTQ sym", False, bits == 4 or settings.get("sym", True), "true for 8 bits")
    group_size = checked_group_size(settings.get("group_size", 128), settings["bits"])
    return functools.partial(
        _open, group_size, version == "gptq", bool(settings.get("desc_act")), settings.get("sym", True)
    )


def _open(
    group_size: int, is_v1: bool, desc_act: bool, symmetric: bool, tensors: Tensors, name: str, shape: tuple[int, ...]
) -> StoredMatrix:
    if name in tensors or len(shape) > 2:
        return FloatMatrix(tensors, name, shape)
    return _Gptq(tensors, name, shape, group_size, is_v1, desc_act, symmetric)


class _Gptq(QuantizedMatrix):
    def __init__(
        self, tensors: Tensors, name: str, shape: tuple[int, ...], group_size: int, is_v1: bool, desc_act: bool,
        symmetric: bool,
    ) -> None:  # fmt: skip
        super().__init__(tensors, name, shape)
        (n, k), self._is_v1 = shape, is_v1
        codes, scales, indices = (f"{self.layer}.{part}" for part in ("qweight", "scales", "g_idx"))
        # A config's `dynamic` may give a layer other bits than the rest.
        self._bits = 8 if tensors.shape(codes)[:1] == (ceil_div(k, 4),) else 4
        tensors.claim(codes, (ceil_div(k * self._bits, 32), n), ["I32"])
        groups = (*tensors.shape(scales), 0)[0]
        self.group = self.group_for(scales, groups, [group_size])
        tensors.claim(scales, (groups, n), FLOATS)
        tensors.claim(f"{self.layer}.qzeros", (groups, ceil_div(n * self._bits, 32)), ["I32"])
        self.scale_dtype = tensors.dtype(scales)
        self._groups = (
            self.claim_group_indices(indices, groups) if indices in tensors or (desc_act and groups > 1) else None
        )

        is_centred = (symmetric or self._bits == 8) and self._has_symmetric_zero_points()
        if self._bits == 8 and not is_centred:
            raise tensors.error(f"{self.layer} has 8 bits with zero points, which is not supported")
        self.format = WeightFormat.INT8 if self._bits == 8 else WeightFormat.INT4 if is_centred else WeightFormat.UINT4

    def group_of_each_input(self) -> Tensor:
        return super().group_of_each_input() if self._groups is None else self._groups

    def codes(self, rows: range, columns: slice, expert: tuple[int, ...] = ()) -> Codes:
        words, scales = (
            self.tensors.whole(f"{self.layer}.{part}")[:, rows.start : rows.stop].T for part in ("qweight", "scales")
        )
        values = split_words(words, self._bits)[:, columns]
        if self.format == WeightFormat.UINT4:
            return Codes(values, scales, self._zero_points(rows))
        return Codes(signed(values, self._bits), scales)

    def _has_symmetric_zero_points(self) -> bool:
        """Symmetric codes count from the middle of their range. Files store that middle or one less, and their version
        mark does not reliably say which. Other values mean that the layer is not symmetric after all."""
        stored = split_words(self.tensors.whole(f"{self.layer}.qzeros"), self._bits)[:, : self.shape[0]]
        middle = 1 << self._bits - 1
        return bool(((stored == middle) | (stored == middle - 1)).all())

    def _zero_points(self, rows: range) -> Tensor:
        held, wanted = words_holding(rows, 32 // self._bits)
        words = self.tensors.whole(f"{self.layer}.qzeros")[:, held]
        return split_words(words + _ONE_IN_EACH_FIELD[self._bits] * self._is_v1, self._bits)[:, wanted].T
