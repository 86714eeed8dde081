"""PackedWeight, and preshuffle, which makes one."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedops import native
from fusedops.checker import Checker
from fusedops.dtypes import FLOAT_DTYPES, INDEX_DTYPES
from fusedops.sizes import ceil_div
from fusedops.weights import aiter, float8, layout
from fusedops.weights.filling import ReadRows, filled, float_rows, stacked
from fusedops.weights.formats import (
    FORMATS,
    GGUF_FORMATS,
    QUANT_FORMATS,
    WHOLE_ROW,
    WeightFormat,
    WeightRows,
    check_quant,
)
from fusedops.weights.prequantized import as_given, given_lines, given_rows

_STATE_KEYS = ("values", "scale", "zero_point")
_SAVED_FORMAT = 4


class PackedWeight(torch.nn.Module):
    """An `[N, K]` or `[G, N, K]` weight in the layout that its device reads fastest. Make one with `preshuffle`.

    It is a module so that it moves with the model that holds it. Its buffers are integers, so dtype casts
    leave it alone. Its state is the plain `values`, `scale` and `zero_point`, so the layout never reaches a file.
    """

    _panels: Tensor
    _scale_bits: Tensor | None
    _displaced_bits: Tensor | None

    def __init__(
        self, rows: Sequence[int], read_rows: ReadRows, *, block_scales: bool = False, in_place: bool = False,
        seams: Collection[int] = (),
    ) -> None:  # fmt: skip
        """Private. `rows` is `[N]` or `[G, N]`, and `read_rows(begin, end)` counts through all of them.

        `in_place` says that it gives views, and so may be asked for many rows at once. `seams` are the rows of a matrix
        at which another source takes over.
        """
        super().__init__()
        self._block_scales = block_scales
        self._hold(filled(rows, read_rows, in_place, seams), is_grouped=len(rows) > 1)

    @classmethod
    def _stacked(cls, parts: Sequence["PackedWeight"]) -> "PackedWeight":
        """Matrices of one format and width, one below another, with their exact codes."""
        whole = cls.__new__(cls)
        torch.nn.Module.__init__(whole)
        whole._block_scales = False
        whole._hold(stacked([part._packed() for part in parts]), is_grouped=False)
        return whole

    def _flattened(self) -> tuple[list[str], Any]:
        """The names of the buffers that it has, and how they are packed."""
        names = [name for name, buffer in self._buffers.items() if buffer is not None]
        return names, (self._layout, self._description, self._block_scales)

    @classmethod
    def _unflattened(cls, buffers: dict[str, Tensor], packing: Any) -> "PackedWeight":
        """The same weight around other buffers, such as the fake ones of a trace."""
        weight = cls.__new__(cls)
        torch.nn.Module.__init__(weight)
        weight._layout, weight._description, weight._block_scales = packing
        for name in ("_panels", "_scale_bits", "_displaced_bits"):
            weight.register_buffer(name, buffers.get(name), persistent=False)
        return weight

    def _hold(self, packed: layout.Packed, is_grouped: bool) -> None:
        self._layout, self._description = packed.layout, (int(packed.layout.format), packed.n, packed.k, packed.group)
        for name in ("panels", "scale_bits", "displaced_bits"):
            buffer = getattr(packed, name)
            self.register_buffer(f"_{name}", buffer if is_grouped or buffer is None else buffer[0], persistent=False)
        native.gpu.settle_writes(self.device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "PackedWeight":
        """Repacks a weight that has moved to another type of device."""

        def keeping_dtype(buffer: Tensor) -> Tensor:
            """`Module.type` casts even integers."""
            probe = fn(buffer.new_empty(0))
            return fn(buffer) if probe.dtype == buffer.dtype else buffer.to(probe.device)

        super()._apply(keeping_dtype, recurse)
        if self._layout != layout.for_device(self._layout.format, self.device):
            self._hold(filled(self.shape[:-1], _slicer(self._unpacked())), is_grouped=len(self.shape) > 2)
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
        return FORMATS[self._description[0]].dtype

    @property
    def quant(self) -> str | None:
        """As `preshuffle` takes it, or the name of one of GGUF's types."""
        return FORMATS[self._description[0]].quant

    @property
    def nbytes(self) -> int:
        """The memory that values and scales take."""
        return sum(buffer.nbytes for buffer in self.buffers())

    @property
    def zero_point(self) -> Tensor | None:
        """For `"uint4"`, the uint8 zero points that go with `unpack()`. Otherwise None."""
        if self._scale_bits is None or not FORMATS[self._description[0]].has_zero_points:
            return None
        zero_points = (self._scale_bits & layout.ZERO_POINT_MASK).to(torch.uint8)
        return zero_points.mT.flatten(-3, -2)[..., : self.shape[-2], :].contiguous()

    def unpack(self) -> tuple[Tensor, Tensor | None]:
        """The plain `(values, scale)` that `preshuffle` takes back exactly. Unquantised, `scale` is None."""
        return as_given(self._unpacked(), self._block_scales)

    def dequantize(self) -> Tensor:
        """The real values, in fp32."""
        return self._unpacked().real().clone(memory_format=torch.contiguous_format)

    def rows(self, ids: Tensor) -> Tensor:
        """`dequantize()[ids]`, reading only those rows: an embedding lookup."""
        check = Checker("PackedWeight.rows")
        check.that(len(self.shape) == 2, "the weight must have shape [N, K], got ", self.shape)
        check.dtype("ids", ids.dtype, INDEX_DTYPES)
        if not torch.compiler.is_compiling():
            check.indices("ids", ids, 0, self.shape[0] - 1)
        return self._look_up(ids)

    @staticmethod
    def from_aiter(tensor: Tensor, scale: Tensor | None = None, *, layout: Sequence[int] = (16, 16)) -> "PackedWeight":
        """Takes a weight that AMD's aiter or FlyDSL shuffled, with its scale if it is quantised.

        Args:
            tensor: a float dtype, int8, e4m3fn or e4m3fnuz; or MXFP4 as uint8 `[N, K/2]`, whose scale is shuffled too.
            layout: what their `shuffle_weight` was given.
        """
        values, scale, quant = aiter.unshuffled(tensor, scale, layout)
        return preshuffle(values, quant=quant, scale=scale)

    def _look_up(self, ids: Tensor) -> Tensor:
        """`rows`, for ids that are known to be good."""
        return self._unpacked(ids).real()

    def _unpacked(self, ids: Tensor | None = None, matrix: int | None = None) -> WeightRows:
        """All rows, or those with the given ids. `matrix` picks one of a grouped weight's."""
        return self._packed(matrix).unpack(ids)

    def _packed(self, matrix: int | None = None) -> layout.Packed:
        buffers: list[Any] = [self._panels, self._scale_bits, self._displaced_bits]
        panels, scale_bits, displaced_bits = (
            each if matrix is None or each is None else each[matrix] for each in buffers
        )
        return layout.Packed(self._layout, panels, scale_bits, *self._description[1:], displaced_bits)

    def _operands(self) -> tuple[Any, ...]:
        """The arguments that describe this weight to a GEMM op."""
        buffers = self._buffers  # Skips Module.__getattr__, which costs as much as the rest of a small call.
        return (buffers["_panels"], buffers["_scale_bits"], *self._description, True)

    @property
    def _group_size(self) -> int:
        """As `preshuffle` takes it."""
        return 32 if WHOLE_ROW in FORMATS[self._description[0]].groups else self._description[3] or 32

    def _like(self, values: Tensor, scale: Tensor | None, zero_point: Tensor | None, group_size: int) -> "PackedWeight":
        """A weight of this shape and format, from a saved state. Float values are quantised if this one is."""
        check, (*rows, k) = Checker("load_state_dict"), self.shape
        stored_k = ceil_div(k, 2) if self.quant == "mxfp4" and scale is not None else k
        check.shape("weight", values, (*rows, stored_k), "out_features, in_features")
        if self.quant is None:
            check.that(scale is None, "quant must be given to load a quantised weight, got None")
            values = values.to(self.dtype) if values.dtype.itemsize > 1 else values
        # A weight made on the meta device takes its device from the state.
        device = values.device if self.device.type == "meta" else self.device
        scale, zero_point = (None if each is None else each.to(device) for each in (scale, zero_point))
        return pack(float8.moved(values, device), scale, self.quant, group_size, zero_point, k)

    def _missing_from(self, values: Any, scale: Tensor | None, zero_point: Tensor | None) -> list[int]:
        """Which of the three tensors a state lacks. Float values need no others, since they are quantised here."""
        if values is not None and (values is self or values.element_size() > 1):
            return []
        needed = (True, self.quant is not None, FORMATS[self._description[0]].has_zero_points)
        return [index for index, given in enumerate((values, scale, zero_point)) if given is None and needed[index]]

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        if prefix[:-1] not in destination:  # `fusedops.nn.Linear` saves its weight under the name that PyTorch's has.
            state = zip(_STATE_KEYS, (*self.unpack(), self.zero_point), strict=True)
            destination.update({prefix + key: tensor for key, tensor in state if tensor is not None})

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        values, scale, zero_point = (state.pop(prefix + key, None) for key in _STATE_KEYS)
        _, _, missing_keys, _, errors = args
        if missing := self._missing_from(values, scale, zero_point):
            missing_keys.extend(prefix + _STATE_KEYS[index] for index in missing)
        elif values is not self:
            try:
                loaded = self._like(values, scale, zero_point, self._group_size)
                self._buffers.update(loaded._buffers)
                self._layout, self._description = loaded._layout, loaded._description
                self._block_scales = loaded._block_scales
            except ValueError as error:
                errors.append(f"{prefix}values: {error}")
        super()._load_from_state_dict(state, prefix, *args)

    def extra_repr(self) -> str:
        return f"{' x '.join(map(str, self.shape))}, {self._layout.format.name.lower()}"

    def __reduce__(self) -> tuple[Any, ...]:
        values, scale = self.unpack()
        arguments = (float8.as_bytes(values), scale, self.quant, self._group_size, self.zero_point, self.shape[-1])
        return _rebuild, (_SAVED_FORMAT, *arguments)


def _rebuild(version: int, *arguments: Any) -> PackedWeight:
    """Format 1 has the values, scale, quant and group size. Format 2 adds the zero points and K. Format 3 holds FP8
    values as bytes, since pickle cannot load a tensor of that dtype. Format 4 adds int5, int6 and GGUF's types."""
    if not 1 <= version <= _SAVED_FORMAT:
        raise ValueError(f"this PackedWeight was saved in format {version}; upgrade fusedops to load it")
    values, scale, quant, *others = arguments
    return pack(float8.from_bytes(values) if quant == "fp8" else values, scale, quant, *others)


# Saved files hold this module path and the function's name, so neither may change.
_rebuild.__module__ = "fusedops.ops.packed_weight"
torch.serialization.add_safe_globals([_rebuild])


def preshuffle(
    weight: Tensor | PackedWeight,
    *,
    quant: str | None = None,
    scale: Tensor | None = None,
    zero_point: Tensor | None = None,
    group_size: int = 32,
) -> PackedWeight:
    """Packs an `[N, K]` weight for the GEMM ops. The result is a frozen copy, which gets no gradient.

    For `grouped_gemm`, the weight, its scale and its zero points have a leading `G`.

    Args:
        weight: bf16, fp16 or fp32. With `scale` it is already quantised: e4m3fn or int8; for `"int4"`, `"int5"` and
            `"int6"`, int8 that fit in so many bits; for `"uint4"`, uint8 from 0 to 15; for `"mxfp4"`, uint8 `[N, K/2]`.
            A `PackedWeight` is returned as it is.
        quant: `"fp8"` or `"int8"` for a scale per output; `"int6"`, `"int5"`, `"int4"`, `"uint4"` or `"mxfp4"` for one
            per group of inputs.
        scale: what the values are multiplied by. For 8 bits: `[N]`, `[ceil(N/128), ceil(K/128)]` or
            `[N, ceil(K/128)]`. For fewer: `[N, ceil(K/group_size)]`, which for `"mxfp4"` holds uint8 exponents.
        zero_point: for `"uint4"`, what is taken off the values first: integers from 0 to 15, shaped like `scale`.
        group_size: 32, 64 or 128; for `"mxfp4"`, 32.
    """
    return pack(weight, scale, quant, group_size, zero_point)


def pack(
    weight: Tensor | PackedWeight, scale: Tensor | None, quant: str | None, group_size: int,
    zero_point: Tensor | None = None, k: int | None = None,
) -> PackedWeight:  # fmt: skip
    """`preshuffle`, with `k` for an mxfp4 weight whose last byte holds only one input."""
    check = Checker("preshuffle")
    if k is not None and quant in GGUF_FORMATS:  # Only a saved weight comes with `k`.
        assert isinstance(weight, Tensor)
        read_lines = _slicer(given_lines(check, GGUF_FORMATS[quant], weight, scale, group_size))
        return PackedWeight(weight.shape[:-1], lambda i, j: read_lines(i, j).checked(check, "weight"))
    check_quant(check, quant)
    check.that(group_size in (32, 64, 128), "group_size must be 32, 64 or 128, got ", group_size)
    row = FORMATS[QUANT_FORMATS[quant] if quant else WeightFormat.INT8]
    is_allowed = WHOLE_ROW in row.groups or group_size in row.groups
    check.that(is_allowed, f"group_size must be {row.groups[0]} for {quant}, got {group_size}")
    for name, given in (("scale", scale), ("zero_point", zero_point)):
        check.that(given is None or isinstance(given, Tensor), name, " must be a tensor, got ", type(given).__name__)
    takes_zero_point = row.has_zero_points and scale is not None
    check.that(zero_point is None or takes_zero_point, "zero_point must be None unless quant is 'uint4', with a scale")
    if isinstance(weight, PackedWeight):
        unchanged = scale is None and quant in (None, weight.quant)
        check.that(unchanged, "weight must be a plain tensor to take a new quant or scale, got a PackedWeight")
        return weight
    check.that(isinstance(weight, Tensor), "weight must be a tensor, got ", type(weight).__name__)
    check.that(weight.dim() in (2, 3), "weight must have shape [N, K] or [G, N, K], got ", weight)
    values = weight.detach()
    if scale is not None:
        whole, block_scales = given_rows(check, values, scale.detach(), zero_point, quant, int(group_size))
        read_rows = _slicer(whole._replace(values=whole.values[..., :k]))
        return PackedWeight(
            values.shape[:-1], lambda i, j: read_rows(i, j).checked(check, "weight"), block_scales=block_scales
        )
    check.that(values.element_size() > 1, "scale must be given for a weight of ", values.dtype, ", got None")
    check.dtype("weight", values.dtype, FLOAT_DTYPES)
    rows = values.flatten(0, -2)
    return PackedWeight(
        values.shape[:-1],
        lambda i, j: float_rows(rows[i:j], quant, int(group_size), check, "weight"),
        in_place=rows.stride(-1) == 1,
    )


def _slicer(whole: WeightRows) -> Callable[[int, int], WeightRows]:
    """Reads the rows of a weight that is all in memory."""
    flat = whole.map(lambda tensor: tensor.flatten(0, -2))
    return lambda i, j: flat.map(lambda tensor: tensor[i:j])
