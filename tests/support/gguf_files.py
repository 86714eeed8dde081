"""GGUF files of seeded models, written by the gguf package in the way of llama.cpp's converter."""

import json

import gguf
import numpy as np
import torch

TYPES = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS")
ARCHITECTURES = {
    "qwen3": "qwen3", "qwen3_moe": "qwen3moe", "qwen3_5_text": "qwen35", "qwen3_5_moe_text": "qwen35moe",
    "qwen2": "qwen2", "llama": "llama",
}  # fmt: skip
# Where a block has its fp16 scale and any offset, and the size of each that gives weights of about 1.
_FLOATS = {
    "Q4_0": {0: 0.2}, "Q4_1": {0: 0.2, 2: -1.5}, "Q5_0": {0: 0.1}, "Q5_1": {0: 0.1, 2: -1.5}, "Q8_0": {0: 0.015},
    "Q4_K": {0: 0.004, 2: 0.03}, "Q5_K": {0: 0.002, 2: 0.03}, "Q6_K": {208: 0.0007}, "IQ4_NL": {0: 0.015},
    "IQ4_XS": {0: 0.0008}, "Q2_K": {80: 0.08, 82: 0.12}, "Q3_K": {108: 0.02},
}  # fmt: skip


def random_blocks(kind, shape, size=1.0):
    """The package cannot quantise to every type, so these are random bytes with sensible scales."""
    block, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    data = torch.randint(256, (*shape[:-1], shape[-1] // block, block_bytes), dtype=torch.uint8)
    factors = size * (0.5 + torch.rand(*data.shape[:-1], 1)) * (2 * torch.randint(2, (*data.shape[:-1], 1)) - 1)
    for place, typical in _FLOATS[kind].items():
        data[..., place : place + 2] = (factors * typical).half().view(torch.uint8)
    return data.flatten(-2).numpy()


def dequantized(data, kind):
    return torch.from_numpy(gguf.dequantize(data, gguf.GGMLQuantizationType[kind]))


def _stored_order(config, name, count):
    """For each stored row, or for the columns of a delta net's output, the model's own."""
    order = torch.arange(count)
    if config.model_type == "llama" and name.rpartition(".")[0].endswith(("q_proj", "k_proj")):
        return order.view(-1, 2, config.head_dim // 2).mT.flatten()
    if "linear_attn" not in name or name.endswith("norm.weight"):
        return order
    keys = 2 * config.linear_num_key_heads * config.linear_key_head_dim * ("qkv" in name or "conv1d" in name)
    group = config.linear_num_value_heads // config.linear_num_key_heads
    return torch.cat(
        [order[:keys], order[keys:].view(config.linear_num_key_heads, group, -1).transpose(0, 1).flatten()]
    )


def _stored_values(config, name, tensor):
    if name.endswith("A_log"):
        return -tensor.exp()
    if name.endswith(("conv1d.weight", "shared_expert_gate.weight")):
        return tensor.squeeze()
    return tensor + (name.endswith("norm.weight") and "linear_attn" not in name and "qwen3_5" in config.model_type)


def _describe(writer, config):
    head_dim, rope = (
        getattr(config, "head_dim", config.hidden_size // config.num_attention_heads),
        config.rope_parameters,
    )
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(getattr(config, "intermediate_size", 0))
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head_dim)
    writer.add_value_length(head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_rope_dimension_count(width := int(head_dim * rope.get("partial_rotary_factor", 1)))
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
        writer.add_rope_scaling_orig_ctx_len(rope.get("original_max_position_embeddings", 1))
    if "moe" in config.model_type:
        writer.add_expert_count(config.num_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
        writer.add_expert_feed_forward_length(config.moe_intermediate_size)
    if config.model_type == "qwen3_5_moe_text":
        writer.add_expert_shared_feed_forward_length(config.shared_expert_intermediate_size)
    if "qwen3_5" in config.model_type:
        writer.add_full_attention_interval(config.layer_types.index("full_attention") + 1)
        writer.add_rope_dimension_sections([width // 2 - 2 * (width // 6), width // 6, width // 6, 0])
        writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
        writer.add_ssm_state_size(config.linear_key_head_dim)
        writer.add_ssm_group_count(config.linear_num_key_heads)
        writer.add_ssm_time_step_rank(config.linear_num_value_heads)
        writer.add_ssm_inner_size(config.linear_num_value_heads * config.linear_value_head_dim)


def add_tokenizer(writer, hf, rule, vocab_size):
    """For a byte-level one."""
    tokens, added = hf.convert_ids_to_tokens(range(len(hf))), hf.added_tokens_decoder
    types = [(3 if added[i].special else 4) if i in added else 1 for i in range(len(hf))]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(rule)
    writer.add_token_list([*tokens, *(f"[PAD{i}]" for i in range(len(hf), vocab_size))])
    writer.add_token_types(types + [5] * (vocab_size - len(hf)))
    writer.add_token_merges([" ".join(pair) for pair in json.loads(hf.backend_tokenizer.to_str())["model"]["merges"]])
    writer.add_eos_token_id(hf.eos_token_id)
    writer.add_chat_template(hf.chat_template)


def _named_tensors(model):
    """Each stack of experts is cut into its gates and its ups. Yields views, and the names that GGUF has for them."""
    config = model.config
    architecture = {name: key for key, name in gguf.MODEL_ARCH_NAMES.items()}[ARCHITECTURES[config.model_type]]
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for name, tensor in model.named_parameters():
        parts = {name: tensor.data}
        if name.endswith("gate_up_proj"):
            parts = {
                name.replace("gate_up", kind): part
                for kind, part in zip(("gate", "up"), tensor.data.chunk(2, 1), strict=True)
            }
        for own, part in parts.items():
            spelled = own.replace("dt_bias", "dt_proj.bias") + ".weight" * (".experts." in own)
            yield own, names.get_name(spelled, try_suffixes=(".weight", ".bias")), part


def write_gguf(model, path, type_of=lambda name: "F32", edit=lambda writer: None, **writer_options):
    """`type_of` takes a matrix's name in the file. A quantised one gets random blocks, and the model their values."""
    config = model.config
    writer = gguf.GGUFWriter(path, ARCHITECTURES[config.model_type], **writer_options)
    _describe(writer, config)
    writer.add_tokenizer_model("no_vocab")
    writer.add_vocab_size(config.vocab_size)
    for name, key, tensor in _named_tensors(model):
        dim = 1 if "linear_attn.out_proj" in name else 0
        order = _stored_order(config, name, tensor.shape[dim])
        kind = type_of(key) if tensor.dim() > 1 and "conv1d" not in key and "gate_inp" not in key else "F32"
        if kind in ("F32", "F16"):
            values = _stored_values(config, name, tensor.index_select(dim, order)).numpy()
            writer.add_tensor(key, values.astype(np.float16 if kind == "F16" else np.float32))
        else:
            data = random_blocks(kind, tensor.shape, tensor.std())
            tensor.index_copy_(dim, order, dequantized(data, kind))
            writer.add_tensor(key, data, raw_dtype=gguf.GGMLQuantizationType[kind])
    if config.rope_parameters["rope_type"] == "llama3":
        plain = config.rope_parameters["rope_theta"] ** -(torch.arange(0, config.head_dim, 2) / config.head_dim)
        writer.add_tensor("rope_freqs.weight", (plain / model.model.rotary_emb.inv_freq).numpy())
    edit(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
