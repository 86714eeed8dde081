"""Llama, and the two families that differ from it only in their biases and sliding windows."""

from typing import Any

from fusedops.models.families.family import QKV, Family, attention_biases, sliding_window, windows_by_layer_type


def _llama(hf: Any) -> dict[str, Any]:
    return {"biased": attention_biases(hf) + (("gate_proj", "up_proj", "down_proj") if hf.mlp_bias else ())}


def _mistral(hf: Any) -> dict[str, Any]:
    if getattr(hf, "layer_types", None):  # transformers then loads it as Ministral.
        return {"windows": windows_by_layer_type(hf)}
    return {"windows": (sliding_window(hf),) * hf.num_hidden_layers}


def _qwen2(hf: Any) -> dict[str, Any]:
    return {"biased": QKV, "windows": windows_by_layer_type(hf)}


FAMILIES = {
    "qwen2": Family("Qwen2ForCausalLM", _qwen2),
    "llama": Family("LlamaForCausalLM", _llama),
    "mistral": Family("MistralForCausalLM", _mistral),
}
