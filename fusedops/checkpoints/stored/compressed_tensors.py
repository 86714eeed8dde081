"""compressed-tensors, the format of llm-compressor and vLLM: W4A16 to W8A16, W8A8, FP8 and MXFP4.

A layer's own tensors show which scheme it has, so the config's patterns of names are never run.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedops.checkpoints.settings import object_at, refuse_switched_on, require
from fusedops.checkpoints.stored.fp8 import ByteMatrix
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
from fusedops.checkpoints.tensors import FLOATS, Tensors
from fusedops.dtypes import FP8
from fusedops.sizes import ceil_div
from fusedops.weights.bit_fields import from_e8m0, split_nibbles
from fusedops.weights.formats import SCALE_BLOCK, WeightFormat

_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mxfp4-pack-quantized", "dense")
_STRATEGIES = ("tensor", "channel", "group", "block")

# The keys of each level of the config. The first line of each is read here, and the second is harmless: activations and
# the KV cache stay in float, and the tensors show which layers hold codes, whatever the status says.
_KEYS = (
    *("quant_method", "format", "config_groups", "sparsity_config", "transform_config"),
    *("version", "ignore", "quantization_status", "kv_cache_scheme", "global_compression_ratio"),
    *("run_compressed", "dequantize", "use_optimized_inference"),  # These choose transformers' own kernels.
)
_SCHEME_KEYS = (
    *("format", "weights"),
    *("targets", "input_activations", "output_activations"),
)
_WEIGHT_KEYS = (
    *("type", "num_bits", "symmetric", "strategy", "group_size", "block_structure", "actorder", "dynamic"),
    *("observer", "observer_kwargs", "scale_dtype", "zp_dtype"),
)
_SPARSITY_KEYS = (
    *("format",),
    *("targets", "ignore", "global_sparsity", "sparsity_structure", "registry_requires_subclass"),
)


class _Schemes(NamedTuple):
    """What the config says of all its groups of layers together."""

    group_sizes: tuple[int, ...]
    bits: tuple[int, ...]
    all_have_zero_points: bool
    all_have_group_indices: bool


def opener(settings: dict[str, Any]) -> Opener:
    groups = object_at(settings, "config_groups")
    schemes = [object_at(groups, name) for name in groups]
    for level in (settings, *schemes):
        name = level.get("format")
        require(
            "compressed-tensors format",
            name,
            name in (*_FORMATS, "mixed-precision", None),
            f"one of {', '.join(_FORMATS)}",
        )
    refuse_switched_on("compressed-tensors", settings, _KEYS)
    for scheme in schemes:
        refuse_switched_on("config_groups", scheme, _SCHEME_KEYS)
    refuse_switched_on("sparsity_config", object_at(settings, "sparsity_config"), _SPARSITY_KEYS)
    refuse_switched_on("transform_config", object_at(settings, "transform_config"), ())
    sparsity = object_at(settings, "sparsity_config").get("format", "dense")
    require("sparsity_config format", sparsity, sparsity == "dense", "dense")

    weights = [own for scheme in schemes if (own := object_at(scheme, "weights"))]
    sizes = (*map(_checked_group_size, weights), SCALE_BLOCK)
    asymmetric = all(not own.get("symmetric", True) for own in weights)
    scattered = all(own.get("actorder") in ("group", True) for own in weights)
    return functools.partial(
        _open, _Schemes(sizes, tuple(own.get("num_bits", 8) for own in weights), asymmetric, scattered)
    )


def _checked_group_size(weights: dict[str, Any]) -> int:
    kind, bits, size = weights.get("type", "int"), weights.get("num_bits", 8), weights.get("group_size")
    require(
        "weights' num_bits", bits, bits in (4, 8) or (kind == "int" and bits in (5, 6)), "4 or 8, or for int 5 or 6"
    )
    require("weights' type", kind, kind in ("int", "float"), "int or float")
    if (kind, bits) == ("float", 4):
        require("4-bit float format", "NVFP4" if size == 16 else f"in groups of {size}", size == 32, "MXFP4")
    require(
        "weights' symmetric",
        False,
        weights.get("symmetric", True) or (kind, bits) == ("int", 4),
        "true, except for int4",
    )
    refuse_switched_on("weights'", weights, _WEIGHT_KEYS)
    strategy = weights.get("strategy")
    require("weights' strategy", strategy, strategy in (None, *_STRATEGIES), f"one of {', '.join(_STRATEGIES)}")
    require("weights' dynamic", weights.get("dynamic"), not weights.get("dynamic"), "false")
    blocks = weights.get("block_structure")
    require("block_structure", blocks, blocks in (None, False, [SCALE_BLOCK, SCALE_BLOCK], "128x128"), "[128, 128]")
    return checked_group_size(-1 if size is None else size, bits)


def _open(schemes: _Schemes, tensors: Tensors, name: str, shape: tuple[int, ...]) -> StoredMatrix:
    if f"{name}_packed" in tensors and len(shape) == 2:
        is_mxfp4 = tensors.dtype(f"{name}_packed") == torch.uint8
        return _Mxfp4(tensors, name, shape) if is_mxfp4 else _PackedIntegers(tensors, name, shape, schemes)
    if tensors.dtype(name) in (FP8, torch.int8):
        return ByteMatrix(tensors, name, shape, f"{name}_scale", schemes.group_sizes)
    return FloatMatrix(tensors, name, shape)


class _Mxfp4(QuantizedMatrix):
    format, scale_dtype, group = WeightFormat.MXFP4, torch.bfloat16, 32

    def __init__(self, tensors: Tensors, name: str, shape: tuple[int, ...]) -> None:
        super().__init__(tensors, name, shape)
        n, k = shape
        tensors.claim(f"{name}_packed", (n, ceil_div(k, 2)), ["U8"])
        tensors.claim(f"{name}_scale", (n, ceil_div(k, self.group)), ["U8"])

    def codes(self, rows: range, columns: slice, expert: tuple[int, ...] = ()) -> Codes:
        values = split_nibbles(self.tensors.read(f"{self.name}_packed", rows))[:, columns]
        return Codes(values, from_e8m0(self.tensors.read(f"{self.name}_scale", rows)))


class _PackedIntegers(QuantizedMatrix):
    """Codes are packed along the inputs, and zero points along the outputs. Both are stored plus half their range."""

    def __init__(self, tensors: Tensors, name: str, shape: tuple[int, ...], schemes: _Schemes) -> None:
        super().__init__(tensors, name, shape)
        (n, k), scale, zero_point, indices = shape, f"{name}_scale", f"{name}_zero_point", f"{name}_g_idx"
        width = tensors.shape(f"{name}_packed")[1:]
        self._bits = next((int(bits) for bits in (*schemes.bits, 8) if width == (ceil_div(k * int(bits), 32),)), 4)
        tensors.claim(f"{name}_packed", (n, ceil_div(k * self._bits, 32)), ["I32"])
        if f"{name}_shape" in tensors:
            tensors.claim(f"{name}_shape", [2], ["I32", "I64"])
        self._is_one_scale = tensors.shape(scale) in ((), (1,))
        groups = 1 if self._is_one_scale else (*tensors.shape(scale), 0)[1]
        self.group, self.scale_dtype = self.group_for(scale, groups, schemes.group_sizes), tensors.dtype(scale)
        tensors.claim(scale, None if self._is_one_scale else (n, groups), FLOATS)

        self.format = WeightFormat[f"INT{self._bits}"]
        if self._bits == 4 and (
            schemes.all_have_zero_points or (zero_point in tensors and tensors.dtype(zero_point) == torch.int32)
        ):
            tensors.claim(zero_point, (ceil_div(n, 8), groups), ["I32"])
            self.format = WeightFormat.UINT4
        is_scattered = indices in tensors or (schemes.all_have_group_indices and groups > 1)
        self._groups = self.claim_group_indices(indices, groups) if is_scattered else None

    def group_of_each_input(self) -> Tensor:
        return super().group_of_each_input() if self._groups is None else self._groups

    def codes(self, rows: range, columns: slice, expert: tuple[int, ...] = ()) -> Codes:
        values = split_words(self.tensors.read(f"{self.name}_packed", rows), self._bits)[:, columns]
        name = f"{self.name}_scale"
        scales = self.tensors.whole(name).expand(len(rows), 1) if self._is_one_scale else self.tensors.read(name, rows)
        if self.format != WeightFormat.UINT4:
            return Codes(signed(values, self._bits), scales)
        words, wanted = words_holding(rows, 8)
        return Codes(values, scales, split_words(self.tensors.whole(f"{self.name}_zero_point")[words].T, 4).T[wanted])
