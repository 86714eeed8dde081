"""The weight formats, each described once. csrc/weight_formats.h has the same table for the kernels."""

from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedops.checker import Checker
from fusedops.dtypes import FP8
from fusedops.weights import float8

SCALE_BLOCK = 128  # The inputs, and in a square block also the outputs, that share an 8-bit weight's scale.
WHOLE_ROW = 0  # As a group size: one scale for all of a row's inputs.

E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # By the low three bits of a code. The fourth is the sign.


class WeightFormat(IntEnum):
    PLAIN = 0  # A caller's own tensor, which is not packed.
    BFLOAT16 = 1
    FLOAT16 = 2
    FLOAT32 = 3
    FP8 = 4
    INT8 = 5
    INT4 = 6
    UINT4 = 7
    MXFP4 = 8


def _widen_e2m1(codes: Tensor) -> Tensor:
    values = torch.tensor([*E2M1_MAGNITUDES, *(-value for value in E2M1_MAGNITUDES)], device=codes.device)
    return values.float().index_select(0, codes.flatten().int()).view(codes.shape)


class Format(NamedTuple):
    """A real weight is `(widen(value) - zero point) * scale`."""

    quant: str | None  # Its name in the public API.
    dtype: torch.dtype  # Of the values, one to an element.
    bits: int
    cpu_word_bytes: int  # See layout.py.
    groups: tuple[int, ...] = ()  # How many inputs may share a scale. Empty if there are no scales.
    scale_dtypes: tuple[torch.dtype, ...] = ()  # How scales may be held, narrowest first.
    lowest_value: int = 0  # A 4-bit value is stored less this, as 0 to 15.
    has_zero_points: bool = False
    widen: Callable[[Tensor], Tensor] = Tensor.float

    def holding(self, scale_dtype: torch.dtype) -> torch.dtype:
        """The dtype in which such scales are held without rounding."""
        return scale_dtype if scale_dtype in self.scale_dtypes else self.scale_dtypes[-1]


_BF16, _FP32 = torch.bfloat16, torch.float32
_8_BIT_GROUPS, _4_BIT_GROUPS = (WHOLE_ROW, SCALE_BLOCK), (32, 64, 128)

FORMATS: dict[int, Format] = {
    # Two bf16 values share a word, and a shift or a mask widens each. Two fp8 values become fp16 in the same way.
    WeightFormat.BFLOAT16: Format(None, _BF16, 16, 4),
    WeightFormat.FLOAT16: Format(None, torch.float16, 16, 2),
    WeightFormat.FLOAT32: Format(None, _FP32, 32, 4),
    WeightFormat.FP8: Format("fp8", FP8, 8, 2, _8_BIT_GROUPS, (_FP32,), widen=lambda x: float8.converted(x, _FP32)),
    WeightFormat.INT8: Format("int8", torch.int8, 8, 4, _8_BIT_GROUPS, (_FP32,)),
    WeightFormat.INT4: Format("int4", torch.int8, 4, 4, _4_BIT_GROUPS, (_BF16, _FP32), lowest_value=-8),
    WeightFormat.UINT4: Format("uint4", torch.uint8, 4, 4, _4_BIT_GROUPS, (_FP32,), has_zero_points=True),
    # Its scales are powers of two, all of which bf16 holds.
    WeightFormat.MXFP4: Format("mxfp4", torch.uint8, 4, 4, (32,), (_BF16,), widen=_widen_e2m1),
}

QUANT_FORMATS = {row.quant: WeightFormat(key) for key, row in FORMATS.items() if row.quant is not None}
FLOAT_FORMATS = {row.dtype: WeightFormat(key) for key, row in FORMATS.items() if row.quant is None}


def check_quant(check: Checker, quant: str | None) -> None:
    names = ", ".join(map(repr, QUANT_FORMATS))
    check.that(quant in (None, *QUANT_FORMATS), f"quant must be None or one of {names}, got {quant!r}")


class WeightRows(NamedTuple):
    """Some rows of a weight, unpacked. The tensors may have further leading dimensions."""

    format: WeightFormat
    values: Tensor  # [rows, K]
    scales: Tensor | None = None  # [rows, groups]
    group: int = WHOLE_ROW  # The inputs that share a scale.
    zero_points: Tensor | None = None  # uint8 [rows, groups]

    def map(self, function: Callable[[Tensor], Tensor]) -> "WeightRows":
        """Applies a function of rows, such as a slice, to each tensor."""
        scales, zero_points = (None if each is None else function(each) for each in (self.scales, self.zero_points))
        return WeightRows(self.format, function(self.values), scales, self.group, zero_points)

    def to(self, device: torch.device | str) -> "WeightRows":
        return self.map(lambda tensor: float8.moved(tensor, device))

    def real(self) -> Tensor:
        """In fp32. It may be `values` itself."""
        values = FORMATS[self.format].widen(self.values)
        if self.zero_points is not None:
            values = values - spread(self.zero_points, self.group, values.shape[-1])
        return scaled(values, self.scales, self.group)

    def checked(self, check: Checker, name: str) -> "WeightRows":
        """Refuses already quantised values that the kernels would misread."""
        row = FORMATS[self.format]
        if self.values.is_meta:
            return self
        if row.bits == 4:
            _check_nibbles(check, name, self.values, row.lowest_value, row.quant)
        if row.dtype == FP8:
            check.that(not (self.values.view(torch.int8) & 0x7F == 0x7F).any(), name, " must be finite, got NaN")
        if self.zero_points is not None:
            _check_nibbles(check, f"the zero points of {name}", self.zero_points, 0, row.quant)
        if self.scales is not None:
            check.that(self.scales.isfinite().all(), "the scales of ", name, " must be finite, got NaN or infinity")
        return self


def joined(pieces: Sequence[WeightRows]) -> WeightRows:
    """One below another."""

    def join(field: str) -> Any:
        tensors = [getattr(piece, field) for piece in pieces]
        return None if tensors[0] is None else torch.cat(list(map(float8.as_bytes, tensors))).view(tensors[0].dtype)

    if len(pieces) == 1:
        return pieces[0]
    return pieces[0]._replace(values=join("values"), scales=join("scales"), zero_points=join("zero_points"))


def _check_nibbles(check: Checker, name: str, values: Tensor, lowest: int, quant: str | None) -> None:
    for bound in map(int, values.aminmax()) if values.numel() else ():
        check.that(0 <= bound - lowest < 16, f"{name} must be from {lowest} to {lowest + 15} for {quant}, got {bound}")


def spread(per_group: Tensor, group: int, width: int) -> Tensor:
    """Something that each group of inputs has, in fp32, so that it broadcasts over `width` inputs."""
    return per_group.float() if group == WHOLE_ROW else per_group.float().repeat_interleave(group, -1)[..., :width]


def scaled(values: Tensor, scales: Tensor | None, group: int) -> Tensor:
    """fp32 values times their scales, each of which covers `group` inputs."""
    return values.float() if scales is None else values.float() * spread(scales, group, values.shape[-1])
