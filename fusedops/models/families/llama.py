"""Llama, and Mistral and Qwen2, which differ from it only in their biases and sliding windows."""

from dataclasses import replace
from typing import Any

from fusedops.models.architecture import Architecture
from fusedops.models.blocks import PreNorm
from fusedops.models.families import family
from fusedops.models.families.family import Family
from fusedops.models.layers.norm import Norm


def _llama(hf: Any) -> Architecture:
    norm, attention = Norm(hf.rms_norm_eps), family.attention(hf, **family.attention_biases(hf))
    block = PreNorm(norm, attention, family.mlp(hf, bias=hf.mlp_bias))
    return family.architecture(hf, [block] * hf.num_hidden_layers, norm)


def _mistral(hf: Any) -> Architecture:
    norm, attention, mlp = Norm(hf.rms_norm_eps), family.attention(hf), family.mlp(hf)
    # transformers loads a config that has layer types as Ministral.
    is_ministral = bool(getattr(hf, "layer_types", None))
    windows = family.windows(hf) if is_ministral else [family.sliding_window(hf)] * hf.num_hidden_layers
    return family.architecture(hf, [PreNorm(norm, replace(attention, window=window), mlp) for window in windows], norm)


def _qwen2(hf: Any) -> Architecture:
    norm, attention, mlp = Norm(hf.rms_norm_eps), family.attention(hf, qkv_bias=True), family.mlp(hf)
    blocks = [PreNorm(norm, replace(attention, window=window), mlp) for window in family.windows(hf)]
    return family.architecture(hf, blocks, norm)


FAMILIES = {
    "qwen2": Family("Qwen2ForCausalLM", _qwen2),
    "llama": Family("LlamaForCausalLM", _llama),
    "mistral": Family("MistralForCausalLM", _mistral),
}
