"""A quantised layer's tensors, and the config that describes them, in compressed-tensors."""

import collections
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from fusedops.sizes import ceil_div
from fusedops.weights.bit_fields import join_fields, join_nibbles, to_e8m0
from fusedops.weights.formats import FORMATS, SCALE_BLOCK, WHOLE_ROW, WeightFormat, WeightRows

# The format's name there, and the type of its values.
_KINDS = {
    WeightFormat.FP8: ("float-quantized", "float"),
    WeightFormat.INT8: ("pack-quantized", "int"),
    WeightFormat.INT6: ("pack-quantized", "int"),
    WeightFormat.INT5: ("pack-quantized", "int"),
    WeightFormat.INT4: ("pack-quantized", "int"),
    WeightFormat.UINT4: ("pack-quantized", "int"),
    WeightFormat.MXFP4: ("mxfp4-pack-quantized", "float"),
}


class Scheme(NamedTuple):
    format: WeightFormat
    strategy: str  # "channel", "group" or "block"
    group: int

    def settings(self) -> dict[str, Any]:
        """Activations stay in float, as they do here."""
        (name, kind), row = _KINDS[self.format], FORMATS[self.format]
        weights = {"num_bits": row.bits, "type": kind, "symmetric": not row.has_zero_points, "strategy": self.strategy}
        if self.strategy == "group":
            weights["group_size"] = self.group
        if self.strategy == "block":
            weights["block_structure"] = [SCALE_BLOCK, SCALE_BLOCK]
        if self.format == WeightFormat.MXFP4:
            weights["scale_dtype"] = "torch.uint8"
        return {"format": name, "weights": weights | {"dynamic": False}, "input_activations": None}


def stored_tensors(rows: WeightRows, dtype: torch.dtype) -> tuple[Scheme, dict[str, Tensor]]:
    """Scales have the model's `dtype` if that holds them exactly, and otherwise fp32."""
    assert rows.scales is not None
    values, scales, strategy = rows.values, rows.scales.float(), "channel" if rows.group == WHOLE_ROW else "group"
    if rows.format == WeightFormat.MXFP4:
        return Scheme(rows.format, strategy, rows.group), {
            "weight_packed": join_nibbles(values),
            "weight_scale": to_e8m0(scales),
        }
    if torch.equal(scales.to(dtype).float(), scales):
        scales = scales.to(dtype)
    if rows.format == WeightFormat.FP8:
        blocks = scales[::SCALE_BLOCK]
        if rows.group and torch.equal(blocks.repeat_interleave(SCALE_BLOCK, 0)[: len(scales)], scales):
            scales, strategy = blocks, "block"
        return Scheme(rows.format, strategy, rows.group), {"weight": values, "weight_scale": scales}

    bits = FORMATS[rows.format].bits
    unsigned = values if rows.zero_points is not None else values.view(torch.uint8) + (1 << bits - 1)
    tensors = {
        "weight_packed": _words(unsigned, bits),
        "weight_scale": scales,
        "weight_shape": torch.tensor(values.shape),
    }
    if rows.zero_points is not None:
        tensors["weight_zero_point"] = _words(rows.zero_points.T, bits).T
    return Scheme(rows.format, strategy, rows.group), tensors


def _words(fields: Tensor, bits: int) -> Tensor:
    """uint8 fields as int32 words along the last dimension, lowest first."""
    as_bytes = fields if bits == 8 else join_nibbles(fields) if bits == 4 else join_fields(fields, bits)
    return (
        pad(as_bytes, (0, 4 * ceil_div(fields.shape[1] * bits, 32) - as_bytes.shape[1]))
        .flatten()
        .view(torch.int32)
        .view(len(fields), -1)
    )


def quantization_config(schemes: Mapping[str, Scheme | None]) -> dict[str, Any]:
    """From each linear layer's scheme, or None if it stays in float."""
    layers = collections.defaultdict(list)
    for layer, scheme in schemes.items():
        layers[scheme].append(layer)
    ignored = layers.pop(None, [])
    groups = [
        {"targets": names if len(layers) > 1 else ["Linear"], **scheme.settings()}
        for scheme, names in layers.items()
        if scheme is not None
    ]
    formats = {group["format"] for group in groups}
    return {
        "quant_method": "compressed-tensors",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": ignored,
    }
