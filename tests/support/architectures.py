"""A tiny seeded model of any of transformers' architectures, and inputs for it."""

import torch
import transformers

# Architectures name the same size differently, and each takes those that its config has.
SIZES = {
    "hidden_size d_model n_embd embedding_size dim": 64,
    "intermediate_size d_ff n_inner hidden_dim ffn_dim encoder_ffn_dim decoder_ffn_dim moe_intermediate_size": 96,
    "shared_expert_intermediate_size intermediate_size_mlp": 96,
    "num_hidden_layers n_layer n_layers num_layers num_decoder_layers encoder_layers decoder_layers": 2,
    "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads": 4,
    "num_key_value_heads num_experts_per_tok top_k_experts": 2,
    "head_dim d_kv global_head_dim rotary_dim hidden_size_per_layer_input": 16,
    "num_local_experts num_experts n_routed_experts": 4,
    "n_group topk_group first_k_dense_replace pad_token_id bos_token_id eos_token_id decoder_start_token_id": 1,
    "vocab_size vocab_size_per_layer_input": 128,
    "image_size": 32,
    "patch_size sliding_window": 8,
    "linear_key_head_dim linear_value_head_dim": 16,
    "linear_num_key_heads linear_num_value_heads": 2,
    "initializer_range init_std": 0.1,
}
LATENT = {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16}
HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
FIELDS = {
    **dict.fromkeys(["qwen3_5_text", "qwen3_next", "olmo_hybrid"], HYBRID),
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "t5": {"decoder_start_token_id": 1},
    "opt": {"word_embed_proj_dim": 64},
    "deepseek_v3": LATENT | {"num_key_value_heads": 4},
    "whisper": {"max_source_positions": 12, "num_mel_bins": 8},
    "gemma4_text": {"layer_types": ["sliding_attention", "full_attention"], "enable_moe_block": True}
    | {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
}
DECODERS = "gpt2 gpt_neo gpt_neox gptj opt bloom falcon phi phi3 gemma gemma2 gemma3_text olmo2 cohere granite mamba"
MIXTURES = "mixtral gpt_oss olmoe qwen2_moe deepseek_v3 gemma4_text"
ARCHITECTURES = (
    dict.fromkeys(f"{DECODERS} {MIXTURES}".split(), "AutoModelForCausalLM")
    | dict.fromkeys(["bert", "roberta", "distilbert", "albert", "modernbert", "electra"], "AutoModelForMaskedLM")
    | dict.fromkeys(["t5", "bart", "marian"], "AutoModelForSeq2SeqLM")
    | {"whisper": "AutoModelForSpeechSeq2Seq", "vit": "AutoModelForImageClassification"}
    | {"llava": "AutoModelForImageTextToText"}
)


def tiny_config(model_type, **fields):
    if model_type == "llava":
        vision, text = tiny_config("clip_vision_model"), tiny_config("llama")
        return transformers.LlavaConfig(vision_config=vision, text_config=text, image_token_index=0)
    kind = transformers.CONFIG_MAPPING[model_type]
    known = kind().to_dict()
    sizes = {name: size for names, size in SIZES.items() for name in names.split() if name in known}
    return kind(**sizes | FIELDS.get(model_type, {}) | fields)


def build(model_type, **fields):
    torch.manual_seed(0)
    kind = getattr(transformers, ARCHITECTURES.get(model_type, "AutoModelForCausalLM"))
    model = kind.from_config(tiny_config(model_type, **fields)).eval()
    with torch.no_grad():
        for parameter in model.parameters():  # Biases and norms start at values that would hide their loss.
            parameter += 0.1 * torch.randn_like(parameter) * (parameter.dim() == 1 or not parameter.any())
    return model


def inputs_of(model_type, padded):
    ids, mask = torch.randint(2, 128, (2, 20)), torch.arange(20) < torch.tensor([[20], [20 - 3 * padded]])
    if model_type == "vit":
        return {"pixel_values": torch.randn(2, 3, 32, 32)}
    if model_type == "whisper":
        return {"input_features": torch.randn(2, 8, 24), "decoder_input_ids": ids}
    inputs = {"input_ids": ids, "attention_mask": mask.long()}
    if model_type == "llava":
        ids[:, :16] = 0
        return inputs | {"pixel_values": torch.randn(2, 3, 32, 32)}
    return inputs | ({"decoder_input_ids": ids[:, :7]} if "Seq2Seq" in ARCHITECTURES[model_type] else {})
