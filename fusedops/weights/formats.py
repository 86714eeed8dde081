"""The weight formats, each described once. csrc/weight_formats.h has the same table for the kernels."""

import functools
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedops.checker import Checker
from fusedops.dtypes import FP8
from fusedops.sizes import ceil_div
from fusedops.weights import float8
from fusedops.weights.scale_lines import ScaleLines

SCALE_BLOCK = 128  # The inputs, and in a square block also the outputs, that share an 8-bit weight's scale.
WHOLE_ROW = 0  # As a group size: one scale for all of a row's inputs.

E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # By the low three bits of a code. The fourth is the sign.
IQ4_VALUES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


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
    INT5 = 9
    INT6 = 10
    # The rest are GGUF's, and have its names.
    Q4_0 = 11
    Q5_0 = 12
    Q8_0 = 13
    Q4_1 = 14
    Q5_1 = 15
    Q4_K = 16
    Q5_K = 17
    Q6_K = 18
    IQ4_NL = 19
    IQ4_XS = 20


def _looked_up(table: Sequence[float], codes: Tensor) -> Tensor:
    values = torch.tensor(table, dtype=torch.float32, device=codes.device)
    return values.index_select(0, codes.flatten().int()).view(codes.shape)


_widen_e2m1 = functools.partial(_looked_up, [*E2M1_MAGNITUDES, *(-value for value in E2M1_MAGNITUDES)])
widen_iq4 = functools.partial(_looked_up, IQ4_VALUES)


class Format(NamedTuple):
    """A real weight is `(widen(value) - zero point) * scale`, plus any offset."""

    quant: str | None  # Its name in the public API.
    dtype: torch.dtype  # Of the values, one to an element.
    bits: int
    cpu_word_bytes: int  # See layout.py.
    groups: tuple[int, ...] = ()  # How many inputs may share a scale. Empty if there are no scales.
    scale_dtypes: tuple[torch.dtype, ...] = ()  # How scales may be held, narrowest first.
    lowest_value: int = 0  # A value of fewer than 8 bits is stored less this, so that it counts from 0.
    has_zero_points: bool = False
    widen: Callable[[Tensor], Tensor] = Tensor.float
    lines: ScaleLines | None = None  # For GGUF's formats.

    @property
    def has_planes(self) -> bool:
        """Whether a GPU holds it as nibbles and a plane of their higher bits. Ascend then holds it in 8 bits."""
        return self.lines is not None or self.bits in (5, 6)

    def scale_count(self, k: int, group: int) -> int:
        """How many scales, or lines of them, a row of `k` inputs has."""
        return 1 if group == WHOLE_ROW else ceil_div(k, group) * (self.lines.per_group(group) if self.lines else 1)

    def holding(self, scale_dtype: torch.dtype) -> torch.dtype:
        """The dtype in which such scales are held without rounding."""
        return scale_dtype if scale_dtype in self.scale_dtypes else self.scale_dtypes[-1]


_BF16, _FP32 = torch.bfloat16, torch.float32
_8_BIT_GROUPS, _LOW_BIT_GROUPS = (WHOLE_ROW, SCALE_BLOCK), (32, 64, 128)


def _gguf(name: str, bits: int, widen: Callable[[Tensor], Tensor] = Tensor.float, **lines: bool) -> Format:
    """Values that go with an offset or a table count from 0. A group of 256 shrinks only if the inputs are cut."""
    is_signed = widen is Tensor.float and "offsets" not in lines
    groups = (*_LOW_BIT_GROUPS, 256) if "multipliers" in lines else (32,)
    dtype, lowest = (torch.int8, -(1 << bits - 1)) if is_signed else (torch.uint8, 0)
    return Format(name, dtype, bits, 4, groups, (torch.int16,), lowest, widen=widen, lines=ScaleLines(**lines))


FORMATS: dict[int, Format] = {
    # Two bf16 values share a word, and a shift or a mask widens each. Two fp8 values become fp16 in the same way.
    WeightFormat.BFLOAT16: Format(None, _BF16, 16, 4),
    WeightFormat.FLOAT16: Format(None, torch.float16, 16, 2),
    WeightFormat.FLOAT32: Format(None, _FP32, 32, 4),
    WeightFormat.FP8: Format("fp8", FP8, 8, 2, _8_BIT_GROUPS, (_FP32,), widen=lambda x: float8.converted(x, _FP32)),
    WeightFormat.INT8: Format("int8", torch.int8, 8, 4, _8_BIT_GROUPS, (_FP32,)),
    WeightFormat.INT4: Format("int4", torch.int8, 4, 4, _LOW_BIT_GROUPS, (_BF16, _FP32), lowest_value=-8),
    WeightFormat.UINT4: Format("uint4", torch.uint8, 4, 4, _LOW_BIT_GROUPS, (_FP32,), has_zero_points=True),
    # Its scales are powers of two, all of which bf16 holds.
    WeightFormat.MXFP4: Format("mxfp4", torch.uint8, 4, 4, (32,), (_BF16,), widen=_widen_e2m1),
    WeightFormat.INT5: Format("int5", torch.int8, 5, 4, _LOW_BIT_GROUPS, (_BF16, _FP32), lowest_value=-16),
    WeightFormat.INT6: Format("int6", torch.int8, 6, 4, _LOW_BIT_GROUPS, (_BF16, _FP32), lowest_value=-32),
    WeightFormat.Q4_0: _gguf("Q4_0", 4),
    WeightFormat.Q5_0: _gguf("Q5_0", 5),
    WeightFormat.Q8_0: _gguf("Q8_0", 8),
    WeightFormat.Q4_1: _gguf("Q4_1", 4, offsets=True),
    WeightFormat.Q5_1: _gguf("Q5_1", 5, offsets=True),
    WeightFormat.Q4_K: _gguf("Q4_K", 4, offsets=True, multipliers=True),
    WeightFormat.Q5_K: _gguf("Q5_K", 5, offsets=True, multipliers=True),
    WeightFormat.Q6_K: _gguf("Q6_K", 6, multipliers=True, halves=True),
    WeightFormat.IQ4_NL: _gguf("IQ4_NL", 4, widen_iq4),
    WeightFormat.IQ4_XS: _gguf("IQ4_XS", 4, widen_iq4, multipliers=True),
}

QUANT_FORMATS = {row.quant: WeightFormat(key) for key, row in FORMATS.items() if row.quant and not row.lines}
GROUPED_QUANTS = tuple(name for name, key in QUANT_FORMATS.items() if FORMATS[key].groups == _LOW_BIT_GROUPS)
GGUF_FORMATS = {row.quant: WeightFormat(key) for key, row in FORMATS.items() if row.quant and row.lines}
FLOAT_FORMATS = {row.dtype: WeightFormat(key) for key, row in FORMATS.items() if row.quant is None}


def check_quant(check: Checker, quant: str | None) -> None:
    names = ", ".join(map(repr, QUANT_FORMATS))
    check.that(quant in (None, *QUANT_FORMATS), f"quant must be None or one of {names}, got {quant!r}")


class WeightRows(NamedTuple):
    """Some rows of a weight, unpacked. The tensors may have further leading dimensions."""

    format: WeightFormat
    values: Tensor  # [rows, K]
    scales: Tensor | None = None  # [rows, groups], or the int16 lines of all the groups.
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
        if (lines := FORMATS[self.format].lines) is not None and self.scales is not None:
            return lines.applied(values, self.scales, self.group)
        if self.zero_points is not None:
            values = values - spread(self.zero_points, self.group, values.shape[-1])
        return scaled(values, self.scales, self.group)

    def checked(self, check: Checker, name: str) -> "WeightRows":
        """Refuses already quantised values that the kernels would misread."""
        row = FORMATS[self.format]
        if self.values.is_meta:
            return self
        if row.bits < 8:
            _check_range(check, name, self.values, row.lowest_value, row)
        if row.dtype == FP8:
            check.that(not (self.values.view(torch.int8) & 0x7F == 0x7F).any(), name, " must be finite, got NaN")
        if self.zero_points is not None:
            _check_range(check, f"the zero points of {name}", self.zero_points, 0, row)
        if self.scales is not None:
            scales = row.lines.floats(self.scales, self.group) if row.lines else self.scales
            check.that(scales.isfinite().all(), "the scales of ", name, " must be finite, got NaN or infinity")
        return self


def joined(pieces: Sequence[WeightRows]) -> WeightRows:
    """One below another."""

    def join(field: str) -> Any:
        tensors = [getattr(piece, field) for piece in pieces]
        return None if tensors[0] is None else torch.cat(list(map(float8.as_bytes, tensors))).view(tensors[0].dtype)

    if len(pieces) == 1:
        return pieces[0]
    return pieces[0]._replace(values=join("values"), scales=join("scales"), zero_points=join("zero_points"))


def _check_range(check: Checker, name: str, values: Tensor, lowest: int, row: Format) -> None:
    highest = lowest + (1 << row.bits) - 1
    for bound in map(int, values.aminmax()) if values.numel() else ():
        check.that(
            lowest <= bound <= highest, f"{name} must be from {lowest} to {highest} for {row.quant}, got {bound}"
        )


def spread(per_group: Tensor, group: int, width: int) -> Tensor:
    """Something that each group of inputs has, in fp32, so that it broadcasts over `width` inputs."""
    return per_group.float() if group == WHOLE_ROW else per_group.float().repeat_interleave(group, -1)[..., :width]


def scaled(values: Tensor, scales: Tensor | None, group: int) -> Tensor:
    """fp32 values times their scales, each of which covers `group` inputs."""
    return values.float() if scales is None else values.float() * spread(scales, group, values.shape[-1])
