"""Checks a config's fields before transformers sees them, since it builds lists as long as some of them say."""

import math
from typing import Any

from fusedops.ops.attention import MAX_HEAD_DIM
from fusedops.ops.delta_rule import MAX_DELTA_DIM

MAX_CONTEXT = 2**31 - 1

# The least and the most of each integer, where it is given. docs/models.md states them.
_INTEGERS = {
    "vocab_size": (1, 2**22),
    "hidden_size": (1, 2**17),
    "intermediate_size": (1, 2**20),
    "num_hidden_layers": (1, 1024),
    "num_attention_heads": (1, 4096),
    "num_key_value_heads": (1, 4096),
    "head_dim": (1, MAX_HEAD_DIM),
    "max_position_embeddings": (1, MAX_CONTEXT),
    "original_max_position_embeddings": (1, MAX_CONTEXT),
    "sliding_window": (0, MAX_CONTEXT),
    "num_experts": (0, 4096),
    "num_local_experts": (0, 4096),
    "num_experts_per_tok": (1, 32),
    "moe_intermediate_size": (1, 2**20),
    "decoder_sparse_step": (1, MAX_CONTEXT),
    "shared_expert_intermediate_size": (1, 2**20),
    "full_attention_interval": (1, MAX_CONTEXT),
    "linear_num_key_heads": (1, 4096),
    "linear_num_value_heads": (1, 4096),
    "linear_key_head_dim": (1, MAX_DELTA_DIM),
    "linear_value_head_dim": (1, MAX_DELTA_DIM),
    "linear_conv_kernel_dim": (1, 64),
    "num_labels": (0, 2**16),
}
_POSITIVE_NUMBERS = ("rope_theta", "factor", "partial_rotary_factor", "low_freq_factor", "high_freq_factor")
_ROPE_TYPES = ("default", "linear", "dynamic", "yarn", "llama3")


def require(field: str, value: Any, supported: Any, expected: str) -> None:
    if not supported:
        raise ValueError(f"unsupported {field} {value!r:.80}; it must be {expected}")


def is_integer(value: Any) -> bool:
    return isinstance(value, int) and not isinstance(value, bool)


def is_number(value: Any) -> bool:
    return (is_integer(value) and abs(value) < 1e38) or (isinstance(value, float) and math.isfinite(value))


def object_at(fields: dict[str, Any], name: str) -> dict[str, Any]:
    """Empty if the field is absent or null."""
    value = fields.get(name)
    require(name, value, value is None or isinstance(value, dict), "a JSON object")
    return value or {}


def eos_ids_of(fields: dict[str, Any]) -> frozenset[int] | None:
    if (eos := fields.get("eos_token_id")) is None:
        return None
    ids = eos if isinstance(eos, list) else [eos]
    require("eos_token_id", eos, all(map(is_integer, ids)), "an id or a list of ids")
    return frozenset(ids)


def check_fields(fields: dict[str, Any]) -> None:
    ropes = [object_at(fields, name) for name in ("rope_scaling", "rope_parameters")]
    for level in (fields, *ropes):
        _check_numbers(level)
    rope = ropes[0] or ropes[1]
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    require("rope_type", rope_type, rope_type in _ROPE_TYPES, f"one of {', '.join(_ROPE_TYPES)}")
    require("rope_interleaved", True, not fields.get("rope_interleaved"), "false")
    eps = fields.get("rms_norm_eps", 0.0)
    require("rms_norm_eps", eps, is_number(eps) and eps >= 0, "a number of at least 0")
    activation = fields.get("hidden_act", "silu")
    require("hidden_act", activation, activation in ("silu", "swish"), "silu")


def _check_numbers(fields: dict[str, Any]) -> None:
    for name, (least, most) in _INTEGERS.items():
        if (value := fields.get(name)) is not None:
            require(name, value, is_integer(value) and least <= value <= most, f"an integer from {least} to {most}")
    for name in _POSITIVE_NUMBERS:
        if (value := fields.get(name)) is not None:
            require(name, value, is_number(value) and value > 0, "a positive number")
