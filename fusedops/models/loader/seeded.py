"""Checkpoints of seeded random weights, for benchmarks."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from fusedops.checkpoints.files import SINGLE_FILE
from fusedops.models.loader.config import parse_config
from fusedops.models.loader.inventory import tensors_of

QWEN3_0_6B: dict[str, Any] = {
    "model_type": "qwen3",
    "architectures": ["Qwen3ForCausalLM"],
    "dtype": "bfloat16",
    "vocab_size": 151936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
}

QWEN3_30B_A3B: dict[str, Any] = QWEN3_0_6B | {
    "model_type": "qwen3_moe",
    "architectures": ["Qwen3MoeForCausalLM"],
    "hidden_size": 2048,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
    "tie_word_embeddings": False,
}

QWEN3_5_0_8B: dict[str, Any] = {
    "model_type": "qwen3_5_text",
    "architectures": ["Qwen3_5ForCausalLM"],
    "dtype": "bfloat16",
    "vocab_size": 248320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "max_position_embeddings": 262144,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
    "tie_word_embeddings": True,
}

GEMMA_3_1B: dict[str, Any] = {
    "model_type": "gemma3_text",
    "architectures": ["Gemma3ForCausalLM"],
    "dtype": "bfloat16",
    "vocab_size": 262144,
    "hidden_size": 1152,
    "intermediate_size": 6912,
    "num_hidden_layers": 26,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "sliding_window": 512,
}


def write_seeded_checkpoint(folder: Path, fields: dict[str, Any]) -> None:
    """Matrices keep their input's magnitude; with smaller ones, the model repeats one token."""
    architecture, generator = parse_config(fields).architecture, torch.Generator().manual_seed(0)
    tensors = {}
    for name, shape, kind, tied_to, typical in tensors_of(architecture):
        if tied_to not in tensors:
            values, inputs = torch.randn(shape, generator=generator), shape[-2 if kind == "transposed" else -1]
            tensors[name] = (values.mul_(inputs**-0.5) if len(shape) > 1 else typical + values / 10).bfloat16()
    save_file(tensors, folder / SINGLE_FILE, {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(fields, indent=2))
