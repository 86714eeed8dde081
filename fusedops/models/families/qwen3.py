"""Qwen3, dense or with experts: Llama with a norm on each head of Q and K."""

from typing import Any

from fusedops.models.families.family import (
    Family,
    attention_biases,
    expert_fields,
    sliding_window,
    windows_by_layer_type,
)


def _dense(hf: Any) -> dict[str, Any]:
    return {"qk_norm": True, "biased": attention_biases(hf), "windows": windows_by_layer_type(hf)}


def _mixture(hf: Any) -> dict[str, Any]:
    windows = (sliding_window(hf),) * hf.num_hidden_layers
    return {"qk_norm": True, "biased": attention_biases(hf), "windows": windows, **expert_fields(hf)}


FAMILIES = {"qwen3": Family("Qwen3ForCausalLM", _dense), "qwen3_moe": Family("Qwen3MoeForCausalLM", _mixture)}
