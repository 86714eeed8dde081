"""From a config's RoPE settings to the angles and the context that they give. transformers does the scaling."""

from typing import Any

import torch

from fusedops.checkpoints.settings import is_number, object_at, refuse_switched_on, refuse_unknown, require
from fusedops.models.families.fields import MAX_CONTEXT, checked_size
from fusedops.models.layers.rope import Rope

LAYER_TYPES = ("full_attention", "sliding_attention")

_SCALED = ("factor", "original_max_position_embeddings")
_KEYS_OF_TYPE = {
    "default": (),
    "linear": _SCALED,
    "dynamic": _SCALED,
    "llama3": (*_SCALED, "low_freq_factor", "high_freq_factor"),
    "longrope": (*_SCALED, "attention_factor", "short_factor", "long_factor"),
    "yarn": (
        *_SCALED, "attention_factor", "attn_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate",
    ),
}  # fmt: skip
_COMMON_KEYS = ("rope_type", "type", "rope_theta", "partial_rotary_factor")
# Multimodal RoPE gives text the same position on all its axes. `finetuned` matters only to dynamic YaRN.
_HARMLESS_KEYS = ("mrope_section", "mrope_interleaved", "finetuned")
_NEUTRAL = {"factor": 1, "extrapolation_factor": 1}
_POSITIVE_NUMBERS = (
    "rope_theta",
    "partial_rotary_factor",
    "factor",
    "low_freq_factor",
    "high_freq_factor",
    "attn_factor",
)


def check_rope_fields(fields: dict[str, Any]) -> None:
    """Takes the file's own fields, in any of transformers' dialects."""
    older, newer = object_at(fields, "rope_scaling"), object_at(fields, "rope_parameters")
    if newer and newer.keys() <= set(LAYER_TYPES):
        for rope in (older, *(object_at(newer, kind) for kind in newer)):
            _check_one(rope, fields)
        return
    rope = older or newer
    # transformers lets the older block replace the whole of the newer, and would lose a theta that only that one has.
    for key, value in newer.items():
        is_kept = rope.get(key, fields.get(key)) == value or key in _HARMLESS_KEYS or value in ("default", None)
        require(f"rope_parameters' {key}", value, is_kept, "the same in rope_scaling, or keep only one of the two")
    _check_one(rope, fields)


def _check_one(rope: dict[str, Any], fields: dict[str, Any]) -> None:
    kind = rope.get("rope_type", rope.get("type", "default"))
    require("rope_type", kind, kind in tuple(_KEYS_OF_TYPE), f"one of {', '.join(_KEYS_OF_TYPE)}")
    require(
        "RoPE type", rope.get("type"), rope.get("type") in (None, kind, "mrope", "default"), f"{kind}, as rope_type is"
    )
    asked = {key: value for key, value in rope.items() if value != _NEUTRAL.get(key)}
    refuse_switched_on(f"{kind} RoPE", asked, (*_COMMON_KEYS, *_KEYS_OF_TYPE[kind], *_HARMLESS_KEYS))

    outside = {name: fields.get(name) for name in ("rope_theta", "partial_rotary_factor")}
    for name, value in (*outside.items(), *rope.items()):
        if name in _POSITIVE_NUMBERS and value is not None:
            require(name, value, is_number(value) and value > 0, "a positive number")
    for level in (fields, rope) if kind != "default" else ():
        if (original := level.get("original_max_position_embeddings")) is not None:
            checked_size("original_max_position_embeddings", original)


def read_rope(hf: Any, head_dim: int, *, may_be_partial: bool = False, layer_type: str | None = None) -> Rope:
    """Takes transformers' config. `layer_type` is for a family that has a RoPE for each type of layer."""
    if layer_type is not None:
        refuse_unknown("rope_parameters", hf.rope_parameters, LAYER_TYPES)
    settings, context = hf.rope_parameters[layer_type] if layer_type else hf.rope_parameters, hf.max_position_embeddings
    require("rope_parameters", settings, "rope_type" in settings, "the same for every type of layer")
    partial = settings.get("partial_rotary_factor")
    require("partial_rotary_factor", partial, partial in (None, 1) or may_be_partial, "1")
    width = int(head_dim * (partial or 1))
    require("partial_rotary_factor", partial, 0 < width <= head_dim and width % 2 == 0, "an even share of a head")
    if settings["rope_type"] in ("linear", "yarn"):
        original = settings.get("original_max_position_embeddings") or context
        context = min(max(context, int(original * (settings.get("factor") or 1))), MAX_CONTEXT)
    if settings["rope_type"] == "longrope":
        # A longer sequence has other angles at all its positions, so no cache could carry it past this length.
        context = min(context, settings["original_max_position_embeddings"])

    if settings["rope_type"] == "default":
        frequencies, gain = 1.0 / float(settings["rope_theta"]) ** (torch.arange(0, width, 2).float() / width), 1.0
    else:
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        frequencies, gain = ROPE_INIT_FUNCTIONS[settings["rope_type"]](hf, layer_type=layer_type)
    gain *= settings.get("attn_factor") or 1  # YaRN's authors define this key, and transformers does not read it.
    require("rope_parameters", settings, (frequencies * gain).isfinite().all(), "such as give finite angles")
    return Rope(head_dim, frequencies, float(gain), context)
