"""Qwen3.5 and Qwen3-Next: three gated delta nets to each layer of gated attention, dense or with a shared expert."""

from typing import Any

from fusedops.models.checkpoints.fields import size_of
from fusedops.models.checkpoints.settings import require
from fusedops.models.families.family import DeltaSizes, Family, attention_biases, expert_fields


def _hybrid(hf: Any) -> dict[str, Any]:
    for kind in hf.layer_types:
        require("layer type", kind, kind in ("full_attention", "linear_attention"), "full or linear attention")
    key_heads, heads = size_of(hf, "linear_num_key_heads"), size_of(hf, "linear_num_value_heads")
    require("linear_num_value_heads", heads, heads % key_heads == 0, f"a multiple of the {key_heads} key heads")
    return {
        "qk_norm": True,
        "biased": attention_biases(hf),
        "gated_attention": True,
        "zero_centred_norms": True,
        "partial_rope": True,
        "recurrent": tuple(kind == "linear_attention" for kind in hf.layer_types),
        "delta": DeltaSizes(
            key_heads, heads, *(size_of(hf, f"linear_{name}_dim") for name in ("key_head", "value_head", "conv_kernel"))
        ),
    }


def _mixture(hf: Any) -> dict[str, Any]:
    return _hybrid(hf) | expert_fields(hf) | {"shared_intermediate": size_of(hf, "shared_expert_intermediate_size")}


def _next(hf: Any) -> dict[str, Any]:
    return _mixture(hf) | {"delta_by_key_head": True}


_PATTERN = ("full_attention_interval",)
FAMILIES = {
    "qwen3_5_text": Family("Qwen3_5ForCausalLM", _hybrid, "qwen3_5", _PATTERN),
    "qwen3_5_moe_text": Family("Qwen3_5MoeForCausalLM", _mixture, "qwen3_5_moe", _PATTERN),
    "qwen3_next": Family("Qwen3NextForCausalLM", _next, layer_pattern=_PATTERN),
}
