"""Turns a GGUF's metadata into the files that transformers would have beside the weights."""

import json
from collections.abc import Callable
from typing import Any

from fusedops.checkpoints.gguf.header import Array, Header
from fusedops.checkpoints.gguf.vocabulary import PREFIX, Vocabulary
from fusedops.checkpoints.pooling import Pooling
from fusedops.checkpoints.settings import require
from fusedops.models.families.fields import checked_size
from fusedops.models.loader.gguf_rope import rope_parameters
from fusedops.models.loader.gguf_settings import Settings

Fields = dict[str, Any]

_SAMPLING_KEYS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
# Each of these only tunes the sampler that another key switches on.
_TUNING_KEYS = {"xtc_threshold": "xtc_probability", "mirostat_tau": "mirostat", "mirostat_eta": "mirostat"}
_POOLING_MODES = {1: "mean", 2: "cls", 3: "lasttoken", 4: "rank"}
_DTYPES = {"F32": "float32", "F16": "float16"}  # Any other type runs in bf16.
_LAYERS_OF_GEMMA_27B = 62


def config_fields(header: Header) -> Fields:
    require("general.type", kind := header.get("general.type", str, "model"), kind == "model", "model")
    setting = Settings(header)
    name = setting.architecture
    require("architecture", name, name in ARCHITECTURES, f"one of {', '.join(ARCHITECTURES)}")
    fields = _common_fields(setting)
    fields |= ARCHITECTURES[name](setting, fields)
    setting.refuse_unread()
    return fields


def _common_fields(setting: Settings) -> Fields:
    tensors = setting.header.tensors
    if not tensors:
        raise ValueError("it holds a vocabulary and no weights, as --vocab-only writes it")
    if (embedding := tensors.get("token_embd.weight")) is None:
        raise ValueError("missing tensor token_embd.weight")
    if setting("nextn_predict_layers", 0) and not any(name.startswith("blk.0.") for name in tensors):
        raise ValueError(
            "it holds only the multi-token prediction layers, as --mtp writes them; give the model's own file"
        )
    hidden, heads = setting("embedding_length"), setting.size("attention.head_count", "num_attention_heads")
    head_dim = checked_size("head_dim", setting("attention.key_length", hidden // heads))
    for key, expected in (("attention.value_length", head_dim), ("embedding_length_out", hidden)):
        require(key, width := setting(key, 0), width in (0, expected), str(expected))
    largest = max(
        (info for name, info in tensors.items() if name.startswith("blk.")), key=lambda i: i.nbytes, default=embedding
    )
    # The last blocks may only predict further tokens.
    layers = checked_size("num_hidden_layers", setting("block_count") - setting("nextn_predict_layers", 0))
    is_partial = setting.architecture in ("qwen35", "qwen35moe", "qwen3next")
    return {
        "dtype": _DTYPES.get(largest.type, "bfloat16"),
        "vocab_size": embedding.shape[0],
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "max_position_embeddings": setting("context_length"),
        "num_attention_heads": heads,
        "num_key_value_heads": setting("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "intermediate_size": setting("feed_forward_length", 0) or 1,
        "rms_norm_eps": setting("attention.layer_norm_rms_epsilon", kind=float),
        "tie_word_embeddings": "output.weight" not in tensors,
        "eos_token_id": Vocabulary(setting.header).end_ids() or None,
        "bos_token_id": None,
        "pad_token_id": None,
        "rope_parameters": rope_parameters(setting, head_dim, is_partial),
    }


def _has(setting: Settings, *names: str) -> bool:
    """Whether any block has one of those tensors."""
    return any(key.split(".", 2)[-1] in names for key in setting.header.tensors)


def _attention_bias(setting: Settings) -> Fields:
    return {"attention_bias": _has(setting, "attn_q.bias", "attn_qkv.bias")}


def _biases(setting: Settings) -> Fields:
    return _attention_bias(setting) | {"mlp_bias": _has(setting, "ffn_up.bias")}


def _experts(setting: Settings, fields: Fields, count_field: str, width_field: str) -> Fields:
    count, top_k = setting.size("expert_count", count_field), setting("expert_used_count")
    width = setting("expert_feed_forward_length", 0) or fields["intermediate_size"]
    return {count_field: count, "num_experts_per_tok": top_k, width_field: width}


def _layer_types(is_special: list[bool], kind: str) -> Fields:
    return {"layer_types": [kind if each else "full_attention" for each in is_special]}


def _all_but_every(period: int, layers: int) -> list[bool]:
    return [period == 0 or (layer + 1) % period != 0 for layer in range(layers)]


def _sliding_layers(setting: Settings, layers: int, usual_period: int) -> Fields:
    key, window = "attention.sliding_window_pattern", setting("attention.sliding_window", 0)
    period = setting.header.metadata.get(f"{setting.architecture}.{key}", usual_period)
    slides = setting.flags(key, layers, []) if isinstance(period, Array) else _all_but_every(period, layers)
    types = _layer_types([each and window > 0 for each in slides], "sliding_attention")
    return types | ({"sliding_window": window} if window else {})


def _llama(setting: Settings, fields: Fields) -> Fields:
    """Mistral and Mixtral are stored as this too. The file does not keep their sliding windows."""
    if setting("expert_count", 0):
        return {"model_type": "mixtral"} | _experts(setting, fields, "num_local_experts", "intermediate_size")
    return {"model_type": "llama"} | _biases(setting)


def _qwen2(setting: Settings, fields: Fields) -> Fields:
    return {"model_type": "qwen2" if _has(setting, "attn_q.bias", "attn_qkv.bias") else "llama"}


def _qwen3(setting: Settings, fields: Fields) -> Fields:
    return {"model_type": "qwen3"} | _attention_bias(setting)


def _qwen3_moe(setting: Settings, fields: Fields) -> Fields:
    own = {"model_type": "qwen3_moe", "norm_topk_prob": True}
    return own | _attention_bias(setting) | _experts(setting, fields, "num_experts", "moe_intermediate_size")


def _qwen3_5(setting: Settings, fields: Fields) -> Fields:
    heads, layers = setting.size("ssm.time_step_rank", "linear_num_value_heads"), fields["num_hidden_layers"]
    by_interval = _all_but_every(setting("full_attention_interval", 4), layers)
    return {
        "model_type": "qwen3_5_text",
        **_attention_bias(setting),
        **_layer_types(setting.flags("attention.recurrent_layers", layers, by_interval), "linear_attention"),
        "linear_conv_kernel_dim": setting("ssm.conv_kernel"),
        "linear_key_head_dim": setting("ssm.state_size"),
        "linear_num_key_heads": setting("ssm.group_count"),
        "linear_num_value_heads": heads,
        "linear_value_head_dim": setting("ssm.inner_size") // heads,
    }


def _qwen3_5_moe(setting: Settings, fields: Fields) -> Fields:
    """Qwen3-Next is the same model, once the converter has taken its input projections apart."""
    shared = setting("expert_shared_feed_forward_length", 0) or fields["intermediate_size"]
    own = {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": shared}
    return _qwen3_5(setting, fields) | own | _experts(setting, fields, "num_experts", "moe_intermediate_size")


def _gemma3(setting: Settings, fields: Fields) -> Fields:
    layers, head_width = fields["num_hidden_layers"], fields["hidden_size"] // fields["num_attention_heads"]
    sliding_rope = {"rope_type": "default", "rope_theta": setting("rope.freq_base_swa", 10_000.0, float)}
    return {
        "model_type": "gemma3_text",
        **_attention_bias(setting),
        **_sliding_layers(setting, layers, 6),
        "rope_parameters": {"full_attention": fields["rope_parameters"], "sliding_attention": sliding_rope},
        # The file lacks the scale of the scores, so llama.cpp too goes by the size of the model.
        "query_pre_attn_scalar": head_width if layers == _LAYERS_OF_GEMMA_27B else fields["head_dim"],
        "dtype": "bfloat16" if fields["dtype"] == "float16" else fields["dtype"],  # Gemma's activations overflow fp16.
    }


def _gpt_oss(setting: Settings, fields: Fields) -> Fields:
    theta = fields["rope_parameters"]["rope_theta"]
    require("rope.freq_base_swa", own := setting("rope.freq_base_swa", theta, float), own == theta, str(theta))
    experts = _experts(setting, fields, "num_local_experts", "intermediate_size")
    sliding = _sliding_layers(setting, fields["num_hidden_layers"], 2)
    return {"model_type": "gpt_oss"} | _attention_bias(setting) | experts | sliding


def _phi3(setting: Settings, fields: Fields) -> Fields:
    original = fields["rope_parameters"].get("original_max_position_embeddings", fields["max_position_embeddings"])
    window = setting("attention.sliding_window", 0) or None
    return {"model_type": "phi3", "sliding_window": window, "original_max_position_embeddings": original}


def _granite(setting: Settings, fields: Fields) -> Fields:
    has_rope = setting("rope.scaling.finetuned", True, bool)  # Granite uses this key as a switch for RoPE.
    require("rope.scaling.finetuned", has_rope, has_rope, "true")
    return {
        "model_type": "granite",
        **_biases(setting),
        "attention_multiplier": setting("attention.scale", 0.0, float) or fields["head_dim"] ** -0.5,
        "embedding_multiplier": setting("embedding_scale", 0.0, float) or 1.0,
        "residual_multiplier": setting("residual_scale", 0.0, float) or 1.0,
        "logits_scaling": setting("logit_scale", 0.0, float) or 1.0,
    }


def _smollm3(setting: Settings, fields: Fields) -> Fields:
    layers = fields["num_hidden_layers"]
    uses_rope = setting.flags("attention.rope_pattern", layers, _all_but_every(4, layers))
    return {"model_type": "smollm3", "no_rope_layers": list(map(int, uses_rope))} | _biases(setting)


# By llama.cpp's name. Each function takes the fields that all have, and returns those that it adds or changes.
ARCHITECTURES: dict[str, Callable[[Settings, Fields], Fields]] = {
    "qwen3": _qwen3, "qwen3moe": _qwen3_moe, "qwen35": _qwen3_5, "qwen35moe": _qwen3_5_moe, "qwen3next": _qwen3_5_moe,
    "qwen2": _qwen2, "llama": _llama, "gemma3": _gemma3, "gpt-oss": _gpt_oss, "phi3": _phi3, "granite": _granite,
    "smollm3": _smollm3,
}  # fmt: skip


def generation_fields(header: Header) -> Fields:
    """As `generation_config.json` would have them. Any that has no such name keeps its own."""
    prefix = "general.sampling."
    given = {key.removeprefix(prefix): value for key, value in header.metadata.items() if key.startswith(prefix)}
    # The penalty looks back over so many tokens. At 0 it is off, and at -1 it sees them all, as ours does.
    if given.get("penalty_last_n") == 0:
        given.pop("penalty_repeat", None)
    if given.get("penalty_last_n") == -1 or given.get("penalty_repeat", 1) == 1:
        given.pop("penalty_last_n", None)
    fields = {_SAMPLING_KEYS[key]: value for key, value in given.items() if key in _SAMPLING_KEYS}
    fields |= {"do_sample": True} if fields.keys() - {"repetition_penalty"} else {}
    if (suppressed := header.metadata.get(f"{PREFIX}suppress_tokens")) and isinstance(suppressed, Array):
        fields["suppress_tokens"] = suppressed.items()
    others = (key for key in given if key not in _SAMPLING_KEYS and given.get(_TUNING_KEYS.get(key, key)))
    return fields | {prefix + key: given[key] for key in others}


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
