"""PackedWeight, and preshuffle, which makes one."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedops import native
from fusedops.checker import FLOAT_DTYPES, FP8, INDEX_DTYPES, Checker, ceil_div, round_up
from fusedops.weights import layout
from fusedops.weights.huge_pages import allocate_bytes
from fusedops.weights.layout import CPU_LAYOUTS, PANEL_WIDTH, WeightFormat
from fusedops.weights.quantise import QUANT_FORMATS, WeightRows, check_quant, quantise

SCALE_BLOCK = 128
_SAVED_FORMAT_VERSION = 1
# Packed at a time: few enough to stay in a CPU's cache, or enough to be worth an accelerator's launches.
_CPU_CHUNK, _ACCELERATOR_CHUNK = 1 << 18, 1 << 24


class PackedWeight(torch.nn.Module):
    """An `[N, K]` or `[G, N, K]` weight in the layout that its device reads fastest. Make one with `preshuffle`.

    It is a module so that it moves with the model that holds it. Its buffers are integers, so dtype casts
    leave it alone, and they are not persistent, so the layout never reaches a file.
    """

    _panels: Tensor
    _scale_bits: Tensor | None

    def __init__(
        self, rows: Sequence[int], read_rows: Callable[[int, int], WeightRows], *, block_scales: bool = False
    ) -> None:
        """Private. `rows` is `[N]` or `[G, N]`, and `read_rows(begin, end)` counts through all of them."""
        super().__init__()
        self._block_scales = block_scales
        self._pack(rows, read_rows)

    def _pack(self, rows: Sequence[int], read_rows: Callable[[int, int], WeightRows]) -> None:
        """A few rows of one matrix at a time, so no second copy is ever whole."""
        *leading, n = rows
        weight_format, values, scales, group = read_rows(0, min(math.prod(rows), 1))
        k, words = values.shape[1], layout.for_device(weight_format, values.device)
        shape = (math.prod(leading), *words.shape(n, k))
        panels, scale_bits = words.arrange(allocate_bytes(math.prod(shape), values.device), shape), None
        if scales is not None:
            bits = torch.int32 if scales.dtype == torch.float32 else torch.int16
            scale_bits = scales.new_empty(*shape[:2], scales.shape[1], PANEL_WIDTH, dtype=bits)

        step = round_up(ceil_div(_CPU_CHUNK if panels.is_cpu else _ACCELERATOR_CHUNK, max(k, 1)), PANEL_WIDTH)
        for matrix, begin in itertools.product(range(shape[0]), range(0, n, step)):
            _, values, scales, _ = read_rows(matrix * n + begin, matrix * n + min(begin + step, n))
            chunk = matrix, slice(begin // PANEL_WIDTH, (begin + step) // PANEL_WIDTH)
            layout.store_values(panels[chunk], values, words)
            if scales is not None and scale_bits is not None:
                layout.scales_by_row(scale_bits)[chunk] = layout.to_panels(scales)

        self._description = (int(weight_format), n, k, group)
        for name, buffer in (("_panels", panels), ("_scale_bits", scale_bits)):
            self.register_buffer(name, buffer if leading or buffer is None else buffer[0], persistent=False)
        native.gpu.settle_writes(self.device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "PackedWeight":
        """Repacks a weight that has moved to another type of device."""
        super()._apply(fn, recurse)
        weight_format, n, k, group = self._description
        if layout.of_panels(weight_format, self._panels) != layout.for_device(weight_format, self.device):
            values, scales = layout.unpack_rows(self._panels, self._scale_bits, weight_format, n, k)
            self._pack(self.shape[:-1], _slicer(WeightRows(WeightFormat(weight_format), values, scales, group)))
        return self

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self._panels.shape[:-3], *self._description[1:3]))

    @property
    def device(self) -> torch.device:
        return self._panels.device

    @property
    def dtype(self) -> torch.dtype:
        """That of the values which `unpack` gives."""
        return CPU_LAYOUTS[self._description[0]].dtype

    @property
    def quant(self) -> str | None:
        """`"fp8"`, `"int8"`, `"int4"` or None."""
        return next((name for name, known in QUANT_FORMATS.items() if known == self._description[0]), None)

    @property
    def nbytes(self) -> int:
        """The memory that values and scales take."""
        return sum(buffer.nbytes for buffer in self.buffers())

    def unpack(self) -> tuple[Tensor, Tensor | None]:
        """The plain `(values, scale)` that `preshuffle` takes back exactly. Unquantised, `scale` is None."""
        weight_format, n, k, group = self._description
        values, scales = layout.unpack_rows(self._panels, self._scale_bits, weight_format, n, k)
        if scales is not None:
            scales = scales[..., :: SCALE_BLOCK if self._block_scales else 1, :] if group else scales[..., 0]
            scales = scales.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        return values.clone(memory_format=torch.contiguous_format), scales

    def dequantize(self) -> Tensor:
        """The real values, in fp32."""
        return dequantise(self._panels, self._scale_bits, *self._description).clone(
            memory_format=torch.contiguous_format
        )

    def rows(self, ids: Tensor) -> Tensor:
        """`dequantize()[ids]`, reading only those rows: an embedding lookup."""
        check = Checker("PackedWeight.rows")
        check.that(len(self.shape) == 2, "the weight must have shape [N, K], got ", self.shape)
        check.dtype("ids", ids.dtype, INDEX_DTYPES)
        if not torch.compiler.is_compiling():
            check.indices("ids", ids, 0, self.shape[0] - 1)
        return self._look_up(ids)

    def _look_up(self, ids: Tensor) -> Tensor:
        """`rows`, for ids that are known to be good."""
        weight_format, _, k, group = self._description
        where, words = (ids // PANEL_WIDTH, ids % PANEL_WIDTH), layout.of_panels(weight_format, self._panels)
        values = layout.from_words(layout.by_row(self._panels)[where], words, k)
        scales = None if self._scale_bits is None else layout.scales_by_row(self._scale_bits)[where]
        return layout.scaled(values, scales, group)

    @staticmethod
    def from_aiter(tensor: Tensor, scale: Tensor | None = None) -> "PackedWeight":
        """Takes a weight that AMD's aiter or FlyDSL shuffled, with its scale if it is 8-bit."""
        check = Checker("PackedWeight.from_aiter")
        check.that(tensor.dim() in (2, 3), "tensor must have shape [N, K] or [G, N, K], got ", tensor)
        check.dtype("tensor", tensor.dtype, (*FLOAT_DTYPES, FP8, torch.int8))
        (*leading, n, k), run = tensor.shape, 16 // tensor.element_size()
        check.that(n % 16 == 0 and k % run == 0, f"tensor must have N and K multiples of 16 and {run}, got ", tensor)
        plain = tensor.reshape(*leading, n // 16, k // run, 16, run).transpose(-3, -2).reshape(tensor.shape)
        return preshuffle(plain, scale=scale)

    def _operands(self) -> tuple[Any, ...]:
        """The arguments that describe this weight to a GEMM op."""
        buffers = self._buffers  # Skips Module.__getattr__, which costs as much as the rest of a small call.
        return (buffers["_panels"], buffers["_scale_bits"], *self._description, True)

    def extra_repr(self) -> str:
        return f"{' x '.join(map(str, self.shape))}, {WeightFormat(self._description[0]).name.lower()}"

    def __reduce__(self) -> tuple[Any, ...]:
        group_size = self._description[3] if self.quant == "int4" else 32
        return _rebuild, (_SAVED_FORMAT_VERSION, *self.unpack(), self.quant, group_size)


def _rebuild(version: int, values: Tensor, scale: Tensor | None, quant: str | None, group_size: int) -> PackedWeight:
    if version != _SAVED_FORMAT_VERSION:
        raise ValueError(f"this PackedWeight was saved in format {version}; upgrade fusedops to load it")
    return preshuffle(values, quant=quant, scale=scale, group_size=group_size)


# Saved files hold this module path and the function's name, so neither may change.
_rebuild.__module__ = "fusedops.ops.packed_weight"
torch.serialization.add_safe_globals([_rebuild])


def dequantise(weight: Tensor, scale_bits: Tensor | None, weight_format: int, n: int, k: int, group: int) -> Tensor:
    """The fp32 weight that a GEMM op's arguments describe."""
    if weight_format == WeightFormat.PLAIN:
        return weight.float()
    return layout.scaled(*layout.unpack_rows(weight, scale_bits, weight_format, n, k), group)


def preshuffle(
    weight: Tensor | PackedWeight, *, quant: str | None = None, scale: Tensor | None = None, group_size: int = 32
) -> PackedWeight:
    """Packs an `[N, K]` weight for the GEMM ops. The result is a frozen copy, which gets no gradient.

    For `grouped_gemm`, the weight and its scale have a leading `G`.

    Args:
        weight: bf16, fp16 or fp32; with `scale`, already e4m3fn or int8. A `PackedWeight` is returned as it is.
        quant: `"fp8"` or `"int8"` for a scale per output, `"int4"` for one per `group_size` inputs.
        scale: what the stored values are multiplied by: `[N]`, `[ceil(N/128), ceil(K/128)]` or
            `[N, ceil(K/128)]`. With `quant="int4"`, `[N, ceil(K/group_size)]`.
        group_size: 32, 64 or 128.
    """
    check = Checker("preshuffle")
    check_quant(check, quant)
    check.that(group_size in (32, 64, 128), "group_size must be 32, 64 or 128, got ", group_size)
    if isinstance(weight, PackedWeight):
        unchanged = scale is None and quant in (None, weight.quant)
        check.that(unchanged, "weight must be a plain tensor to take a new quant or scale, got a PackedWeight")
        return weight
    check.that(isinstance(weight, Tensor), "weight must be a tensor, got ", type(weight).__name__)
    check.that(weight.dim() in (2, 3), "weight must have shape [N, K] or [G, N, K], got ", weight)
    values = weight.detach()
    if scale is not None:
        return _pack_quantised(check, values, scale.detach(), quant, group_size)
    check.that(
        values.dtype not in (FP8, torch.int8), "scale must be given for a weight of ", values.dtype, ", got None"
    )
    check.dtype("weight", values.dtype, FLOAT_DTYPES)
    rows = values.flatten(0, -2)
    return PackedWeight(values.shape[:-1], lambda i, j: quantise(rows[i:j], quant, group_size, check, "weight"))


def _slicer(whole: WeightRows) -> Callable[[int, int], WeightRows]:
    """Reads the rows of a weight that is all in memory."""
    values, scales = whole.values.flatten(0, -2), None if whole.scales is None else whole.scales.flatten(0, -2)
    return lambda i, j: whole._replace(values=values[i:j], scales=None if scales is None else scales[i:j])


def _pack_quantised(check: Checker, values: Tensor, scale: Tensor, quant: str | None, group_size: int) -> PackedWeight:
    *leading, n, k = values.shape
    weight_format = QUANT_FORMATS[quant or ("fp8" if values.dtype == FP8 else "int8")]
    allowed = [CPU_LAYOUTS[weight_format].dtype] if quant else [FP8, torch.int8]
    check.dtype("weight, with a scale,", values.dtype, allowed)
    check.dtype("scale", scale.dtype, FLOAT_DTYPES)
    check.that(scale.device == values.device, f"scale must be on {values.device} like weight, got {scale.device}")
    scales, rows = scale.float(), (*leading, n)
    blocks = (*leading, ceil_div(n, SCALE_BLOCK), ceil_div(k, SCALE_BLOCK))

    group, block_scales = SCALE_BLOCK, False
    if weight_format == WeightFormat.INT4:
        group = group_size
        check.shape("scale", scale, [*rows, ceil_div(k, group)], "one for each group of inputs")
        if torch.equal(scales.bfloat16().float(), scales):
            scales = scales.bfloat16()
    elif scale.shape in (rows, (*rows, 1)):
        group, scales = 0, scales.reshape(*rows, 1)
    elif scale.shape == blocks:
        block_scales, scales = True, scales.repeat_interleave(SCALE_BLOCK, -2)[..., :n, :]
    elif scale.shape != (*rows, blocks[-1]):
        check.fail("scale must have shape ", rows, ", ", blocks, " or ", [*rows, blocks[-1]], ", got ", scale)
    read_rows = _slicer(WeightRows(weight_format, values, scales, group))
    return PackedWeight(rows, lambda i, j: checked_rows(check, "weight", read_rows(i, j)), block_scales=block_scales)


def checked_rows(check: Checker, name: str, rows: WeightRows) -> WeightRows:
    """Refuses already quantised values that the kernels would misread."""
    if rows.format == WeightFormat.INT4:
        bad = rows.values[rows.values != rows.values.clamp(-8, 7)]
        if bad.numel():
            check.fail(name, " must be from -8 to 7 for int4, got ", int(bad[0]))
    elif rows.format == WeightFormat.FP8:
        check.that(not (rows.values.view(torch.int8) & 0x7F == 0x7F).any(), name, " must be finite, got NaN")
    return rows
