"""Turns a GGUF's metadata into the files that transformers would have beside the weights."""

import json
from typing import Any

from fusedops.checkpoints.gguf import tokenizer
from fusedops.checkpoints.gguf.header import Header
from fusedops.checkpoints.gguf.tensors import View
from fusedops.checkpoints.pooling import Pooling
from fusedops.checkpoints.settings import refuse_unknown, require
from fusedops.models.families.fields import checked_size

MODEL_TYPES = {
    "qwen3": "qwen3", "qwen3moe": "qwen3_moe", "qwen35": "qwen3_5_text", "qwen35moe": "qwen3_5_moe_text",
    "qwen2": "qwen2", "llama": "llama",
}  # fmt: skip
ROPE_FACTORS = "rope_freqs.weight"

# Text has the same position on every axis of multimodal RoPE. `pooling_of` reads the pooling.
_HARMLESS_KEYS = ("rope.dimension_sections", "rope.scaling.finetuned", "pooling_type", "vocab_size")
_NEUTRAL = {"attention.causal": True, "expert_count": 0, "expert_used_count": 0, "rope.scaling.attn_factor": 1}
_SAMPLING_KEYS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
_POOLING_MODES = {1: "mean", 2: "cls", 3: "lasttoken", 4: "rank"}
_DTYPES = {"F32": "float32", "F16": "float16"}  # Any other type runs in bf16.


class _Settings:
    """The keys under the architecture's name. It notes those that are read, so that the others can be refused."""

    def __init__(self, header: Header) -> None:
        self._header, self.architecture = header, header.get("general.architecture", str)
        require("architecture", self.architecture, self.architecture in MODEL_TYPES, f"one of {', '.join(MODEL_TYPES)}")
        require("general.type", kind := header.get("general.type", str, "model"), kind == "model", "model")
        self._read = set(_HARMLESS_KEYS)

    def __call__(self, key: str, default: Any = ..., kind: Any = int) -> Any:
        self._read.add(key)
        return self._header.get(f"{self.architecture}.{key}", kind, default)

    def size(self, key: str, field: str) -> int:
        return checked_size(field, self(key))

    def refuse_unread(self) -> None:
        pairs = ((*key.partition("."), value) for key, value in self._header.metadata.items())
        own = {
            key: value for prefix, _, key, value in pairs if prefix == self.architecture and value != _NEUTRAL.get(key)
        }
        refuse_unknown(self.architecture, own, self._read)


def config_fields(header: Header) -> dict[str, Any]:
    setting, tensors = _Settings(header), header.tensors
    if (embedding := tensors.get("token_embd.weight")) is None:
        raise ValueError("missing tensor token_embd.weight")
    hidden, heads = setting("embedding_length"), setting.size("attention.head_count", "num_attention_heads")
    head_dim = checked_size("head_dim", setting("attention.key_length", hidden // heads))
    require("value_length", width := setting("attention.value_length", head_dim), width == head_dim, str(head_dim))
    largest = max(
        (info for name, info in tensors.items() if name.startswith("blk.")), key=lambda i: i.nbytes, default=embedding
    )
    fields = {
        "model_type": MODEL_TYPES[setting.architecture],
        "dtype": _DTYPES.get(largest.type, "bfloat16"),
        "vocab_size": embedding.shape[0],
        "hidden_size": hidden,
        # The last blocks may only predict further tokens.
        "num_hidden_layers": setting("block_count") - setting("nextn_predict_layers", 0),
        "max_position_embeddings": setting("context_length"),
        "num_attention_heads": heads,
        "num_key_value_heads": setting("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "intermediate_size": setting("feed_forward_length", 0) or 1,
        "rms_norm_eps": setting("attention.layer_norm_rms_epsilon", kind=float),
        "tie_word_embeddings": "output.weight" not in tensors,
        "eos_token_id": tokenizer.eos_ids(header) or None,
        "bos_token_id": None,
        "rope_parameters": _rope(setting, header, head_dim),
    }
    if setting.architecture == "llama":
        fields |= {"attention_bias": "blk.0.attn_q.bias" in tensors, "mlp_bias": "blk.0.ffn_up.bias" in tensors}
    if setting.architecture.endswith("moe"):
        fields |= _mixture(setting)
    if setting.architecture.startswith("qwen35"):
        fields |= _delta_nets(setting)
    setting.refuse_unread()
    return fields


def _mixture(setting: _Settings) -> dict[str, Any]:
    fields = {
        "num_experts": setting.size("expert_count", "num_experts"),
        "num_experts_per_tok": setting("expert_used_count"),
        "moe_intermediate_size": setting("expert_feed_forward_length"),
    }
    if setting.architecture == "qwen3moe":
        return fields | {"norm_topk_prob": True}
    return fields | {"shared_expert_intermediate_size": setting("expert_shared_feed_forward_length")}


def _delta_nets(setting: _Settings) -> dict[str, Any]:
    heads = setting.size("ssm.time_step_rank", "linear_num_value_heads")
    return {
        "full_attention_interval": setting("full_attention_interval", 4),
        "linear_conv_kernel_dim": setting("ssm.conv_kernel"),
        "linear_key_head_dim": setting("ssm.state_size"),
        "linear_num_key_heads": setting("ssm.group_count"),
        "linear_num_value_heads": heads,
        "linear_value_head_dim": setting("ssm.inner_size") // heads,
    }


def _rope(setting: _Settings, header: Header, head_dim: int) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": setting("rope.freq_base", 10_000.0, float)}
    width = setting("rope.dimension_count", head_dim)
    if width != head_dim or setting.architecture.startswith("qwen35"):
        rope["partial_rotary_factor"] = width / head_dim
    kind, factor = setting("rope.scaling.type", "linear", str), setting("rope.scaling.factor", 0.0, float)
    original = setting("rope.scaling.original_context_length", setting("context_length"))
    require("rope.scaling.type", kind, kind in ("none", "linear", "yarn"), "none, linear or yarn")
    if is_scaled := kind != "none" and factor not in (0, 1):
        rope |= {"rope_type": kind, "factor": factor}
    if is_scaled and kind == "yarn":
        betas = {
            name: setting(f"rope.scaling.yarn_{name}", usual, float)
            for name, usual in (("beta_fast", 32.0), ("beta_slow", 1.0))
        }
        rope |= betas | {"original_max_position_embeddings": original}
    if (stored := header.tensors.get(ROPE_FACTORS)) is None:
        return rope
    # Llama 3's scaling is stored as a divisor for each frequency, which is just what LongRoPE takes.
    require(
        ROPE_FACTORS,
        stored.shape,
        stored.shape == (width // 2,) and width <= head_dim and not is_scaled,
        f"{width // 2} factors, with no other scaling",
    )
    view = View(ROPE_FACTORS, stored, stored.shape)
    divisors = view.real(view.read()).flatten().tolist()
    lengths = {"factor": 1.0, "attention_factor": 1.0, "original_max_position_embeddings": setting("context_length")}
    return rope | lengths | {"rope_type": "longrope", "short_factor": divisors, "long_factor": divisors}


def generation_fields(header: Header) -> dict[str, Any]:
    """As `generation_config.json` would have them. Any that has no such name keeps its own."""
    prefix = "general.sampling."
    given = {key.removeprefix(prefix): value for key, value in header.metadata.items() if key.startswith(prefix)}
    fields = {_SAMPLING_KEYS[key]: value for key, value in given.items() if key in _SAMPLING_KEYS}
    others = {key: value for key, value in given.items() if key not in _SAMPLING_KEYS and value != 0}
    return fields | {prefix + key: value for key, value in others.items()} | ({"do_sample": True} if fields else {})


def pooling_of(header: Header) -> Pooling:
    if not (kind := header.get(f"{header.get('general.architecture', str)}.pooling_type", int, 0)):
        return Pooling({})
    files = {
        "modules.json": [
            {"type": f"sentence_transformers.models.{name}", "path": path, "name": str(index), "idx": index}
            for index, (name, path) in enumerate((("Transformer", ""), ("Pooling", "1_Pooling")))
        ],
        "1_Pooling/config.json": {"pooling_mode": _POOLING_MODES.get(kind, kind)},
    }
    return Pooling({name: json.dumps(content).encode() for name, content in files.items()})
