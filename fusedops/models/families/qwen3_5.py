"""Qwen3.5 and Qwen3-Next: three gated delta nets to each layer of gated attention, dense or with a shared expert."""

from typing import Any

from fusedops.models.checkpoints.fields import require
from fusedops.models.families.family import DeltaSizes, Family, attention_biases, expert_fields


def _hybrid(hf: Any) -> dict[str, Any]:
    for kind in hf.layer_types:
        require("layer type", kind, kind in ("full_attention", "linear_attention"), "full or linear attention")
    key_heads, heads = hf.linear_num_key_heads, hf.linear_num_value_heads
    require("linear_num_value_heads", heads, heads % key_heads == 0, f"a multiple of the {key_heads} key heads")
    return {
        "qk_norm": True,
        "biased": attention_biases(hf),
        "gated_attention": True,
        "zero_centred_norms": True,
        "partial_rope": True,
        "recurrent": tuple(kind == "linear_attention" for kind in hf.layer_types),
        "delta": DeltaSizes(
            key_heads, heads, hf.linear_key_head_dim, hf.linear_value_head_dim, hf.linear_conv_kernel_dim
        ),
    }


def _mixture(hf: Any) -> dict[str, Any]:
    return _hybrid(hf) | expert_fields(hf) | {"shared_intermediate": hf.shared_expert_intermediate_size}


def _next(hf: Any) -> dict[str, Any]:
    return _mixture(hf) | {"delta_by_key_head": True}


FAMILIES = {
    "qwen3_5_text": Family("Qwen3_5ForCausalLM", _hybrid, nested_in="qwen3_5"),
    "qwen3_5_moe_text": Family("Qwen3_5MoeForCausalLM", _mixture, nested_in="qwen3_5_moe"),
    "qwen3_next": Family("Qwen3NextForCausalLM", _next),
}
