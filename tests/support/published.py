"""Configs in the dialects in which their makers publish them, each with the context that it should give."""


def _sizes(hidden, intermediate, layers, heads, kv_heads, vocab, positions):
    return {
        "hidden_size": hidden, "intermediate_size": intermediate, "num_hidden_layers": layers,
        "num_attention_heads": heads, "num_key_value_heads": kv_heads, "vocab_size": vocab,
        "max_position_embeddings": positions, "torch_dtype": "bfloat16", "attention_dropout": 0.0, "use_cache": True,
    }  # fmt: skip


def _longrope(pairs):
    """The factors are made up, but rise as the published ones do."""
    factors = {"short_factor": [1 + i / 50 for i in range(pairs)], "long_factor": [1.0 + i for i in range(pairs)]}
    return {"rope_scaling": {"type": "longrope", **factors}, "sliding_window": 262144}


_PHI = {
    "model_type": "phi3", "architectures": ["Phi3ForCausalLM"], "attention_bias": False, "embd_pdrop": 0.0,
    "resid_pdrop": 0.0, "hidden_act": "silu", "original_max_position_embeddings": 4096, "rope_theta": 10000.0,
    "auto_map": {"AutoConfig": "configuration_phi3.Phi3Config"}, "pad_token_id": 32000,
}  # fmt: skip

PUBLISHED = {
    "gemma-3-1b-it": (_sizes(1152, 6912, 26, 4, 1, 262144, 32768) | {
        "model_type": "gemma3_text", "architectures": ["Gemma3ForCausalLM"], "attn_logit_softcapping": None,
        "final_logit_softcapping": None, "cache_implementation": "hybrid", "eos_token_id": [1, 106], "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh", "query_pre_attn_scalar": 256, "rope_local_base_freq": 10000,
        "rope_scaling": None, "rope_theta": 1000000, "sliding_window": 512, "sliding_window_pattern": 6,
    }, 32768),
    "gemma-3-27b-it": ({
        "model_type": "gemma3", "architectures": ["Gemma3ForConditionalGeneration"], "boi_token_index": 255999,
        "eoi_token_index": 256000, "eos_token_id": [1, 106], "image_token_index": 262144, "mm_tokens_per_image": 256,
        "torch_dtype": "bfloat16", "vision_config": {"model_type": "siglip_vision_model", "vision_use_head": False},
        "text_config": {
            "model_type": "gemma3_text", "head_dim": 128, "hidden_size": 5376, "intermediate_size": 21504,
            "num_attention_heads": 32, "num_hidden_layers": 62, "num_key_value_heads": 16, "sliding_window": 1024,
            "query_pre_attn_scalar": 168, "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
        },
    }, 131072),
    "gpt-oss-20b": (_sizes(2880, 2880, 24, 64, 8, 201088, 131072) | {
        "model_type": "gpt_oss", "architectures": ["GptOssForCausalLM"], "attention_bias": True, "head_dim": 64,
        "experts_per_token": 4, "hidden_act": "silu", "initial_context_length": 4096, "num_experts_per_tok": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 12, "num_local_experts": 32, "rope_theta": 150000,
        "router_aux_loss_coef": 0.9, "sliding_window": 128, "swiglu_limit": 7.0, "pad_token_id": 199999,
        "quantization_config": {"modules_to_not_convert": ["model.layers.*.self_attn"], "quant_method": "mxfp4"},
        "rope_scaling": {
            "beta_fast": 32.0, "beta_slow": 1.0, "factor": 32.0, "original_max_position_embeddings": 4096,
            "rope_type": "yarn", "truncate": False,
        },
    }, 131072),
    "Phi-3-mini-4k-instruct": (
        _sizes(3072, 8192, 32, 32, 32, 32064, 4096) | _PHI | {"rope_scaling": None, "sliding_window": 2047}, 4096,
    ),
    "Phi-4-mini-instruct": (_sizes(3072, 8192, 32, 24, 8, 200064, 131072) | _PHI | _longrope(48) | {
        "partial_rotary_factor": 0.75, "tie_word_embeddings": True, "full_attn_mod": 1, "interpolate_factor": 1,
        "lm_head_bias": False, "mlp_bias": False,
    }, 4096),
    "Mixtral-8x7B-Instruct-v0.1": (_sizes(4096, 14336, 32, 32, 8, 32000, 32768) | {
        "model_type": "mixtral", "architectures": ["MixtralForCausalLM"], "num_experts_per_tok": 2, "rope_theta": 1e6,
        "num_local_experts": 8, "output_router_logits": False, "router_aux_loss_coef": 0.02, "sliding_window": None,
    }, 32768),
    "SmolLM3-3B": (_sizes(2048, 11008, 36, 16, 4, 128256, 65536) | {
        "model_type": "smollm3", "architectures": ["SmolLM3ForCausalLM"], "layer_types": ["full_attention"] * 36,
        "max_window_layers": 28, "no_rope_layer_interval": 4, "no_rope_layers": [1, 1, 1, 0] * 9, "pretraining_tp": 2,
        "pad_token_id": 128004, "rope_scaling": None, "rope_theta": 5e6, "sliding_window": None,
        "tie_word_embeddings": True, "use_sliding_window": False,
    }, 65536),
    "granite-3.3-2b-instruct": (_sizes(2048, 8192, 40, 32, 8, 49159, 131072) | {
        "model_type": "granite", "architectures": ["GraniteForCausalLM"], "attention_multiplier": 0.015625,
        "embedding_multiplier": 12.0, "logits_scaling": 8.0, "residual_multiplier": 0.22, "rms_norm_eps": 1e-05,
        "rope_scaling": None, "rope_theta": 1e7, "tie_word_embeddings": True,
    }, 131072),
}  # fmt: skip


def shrunk(fields):
    """The same settings and heads' width, with two heads, six layers, a short window and float weights."""
    if "text_config" in fields:
        return fields | {"text_config": shrunk(fields["text_config"])}
    head_dim = fields.get("head_dim") or fields["hidden_size"] // fields["num_attention_heads"]
    sizes = {"num_attention_heads": 2, "num_key_value_heads": 1, "hidden_size": 2 * head_dim, "intermediate_size": 32}
    sizes |= {"num_hidden_layers": 6, "vocab_size": 300, "pad_token_id": None}
    sizes |= {name: fields[name][:6] for name in ("layer_types", "no_rope_layers") if name in fields}
    sizes |= {"sliding_window": 10} if fields.get("sliding_window") else {}
    return {name: value for name, value in (fields | sizes).items() if name != "quantization_config"}
