"""GGUF files of seeded models, written by the gguf package in the way of llama.cpp's converter."""

import json
import math

import gguf
import numpy as np
import torch

TYPES = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS")
ARCHITECTURES = {
    "qwen3": "qwen3", "qwen3_moe": "qwen3moe", "qwen3_5_text": "qwen35", "qwen3_5_moe_text": "qwen35moe",
    "qwen2": "qwen2", "llama": "llama", "mixtral": "llama", "qwen3_next": "qwen3next", "gemma3_text": "gemma3",
    "gpt_oss": "gpt-oss", "phi3": "phi3", "granite": "granite", "smollm3": "smollm3",
}  # fmt: skip
# The tensors that the converter can join, by the name of the result.
JOINS = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "attn_qkv": ("attn_q", "attn_k", "attn_v"), "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}  # fmt: skip
# Where a block has its fp16 scale and any offset, and the size of each that gives weights of about 1.
_FLOATS = {
    "Q4_0": {0: 0.2}, "Q4_1": {0: 0.2, 2: -1.5}, "Q5_0": {0: 0.1}, "Q5_1": {0: 0.1, 2: -1.5}, "Q8_0": {0: 0.015},
    "Q4_K": {0: 0.004, 2: 0.03}, "Q5_K": {0: 0.002, 2: 0.03}, "Q6_K": {208: 0.0007}, "IQ4_NL": {0: 0.015},
    "IQ4_XS": {0: 0.0008}, "Q2_K": {80: 0.08, 82: 0.12}, "Q3_K": {108: 0.02},
}  # fmt: skip


def random_blocks(kind, shape, size=1.0):
    """The package cannot quantise to every type, so these are random bytes with sensible scales."""
    if kind == "MXFP4":
        return gguf.quantize((size * torch.randn(shape)).numpy(), gguf.GGMLQuantizationType.MXFP4)
    block, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    data = torch.randint(256, (*shape[:-1], shape[-1] // block, block_bytes), dtype=torch.uint8)
    factors = size * (0.5 + torch.rand(*data.shape[:-1], 1)) * (2 * torch.randint(2, (*data.shape[:-1], 1)) - 1)
    for place, typical in _FLOATS[kind].items():
        data[..., place : place + 2] = (factors * typical).half().view(torch.uint8)
    return data.flatten(-2).numpy()


def dequantized(data, kind):
    return torch.from_numpy(gguf.dequantize(data, gguf.GGMLQuantizationType[kind]))


def _head_dim(config):
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _stored_order(config, name, count):
    """For each stored row, or for the columns of a delta net's output, the model's own."""
    order = torch.arange(count)
    is_interleaved = ARCHITECTURES[config.model_type] in ("llama", "granite", "smollm3")
    if is_interleaved and name.rpartition(".")[0].endswith(("q_proj", "k_proj")):
        return order.view(-1, 2, _head_dim(config) // 2).mT.flatten()
    if "linear_attn" not in name or name.endswith("norm.weight") or config.model_type == "qwen3_next":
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
    is_centred = config.model_type.startswith(("qwen3_5", "qwen3_next", "gemma"))
    return tensor + (name.endswith("norm.weight") and "linear_attn" not in name and is_centred)


def _describe(writer, config):
    head_dim, rope = _head_dim(config), config.rope_parameters.get("full_attention", config.rope_parameters)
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
    if hasattr(config, "num_experts_per_tok"):
        writer.add_expert_count(getattr(config, "num_local_experts", None) or config.num_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
    if hasattr(config, "moe_intermediate_size"):
        writer.add_expert_feed_forward_length(config.moe_intermediate_size)
        writer.add_expert_shared_feed_forward_length(getattr(config, "shared_expert_intermediate_size", 0))
    if config.model_type in ("gemma3_text", "gpt_oss", "phi3"):
        writer.add_sliding_window(config.sliding_window or 0)
    if config.model_type == "granite":
        writer.add_attention_scale(config.attention_multiplier)
        writer.add_embedding_scale(config.embedding_multiplier)
        writer.add_residual_scale(config.residual_multiplier)
        writer.add_logit_scale(config.logits_scaling)
    if config.model_type == "smollm3":
        writer.add_array("smollm3.attention.rope_pattern", list(map(bool, config.no_rope_layers)))
    if rope["rope_type"] == "longrope":
        writer.add_rope_scaling_orig_ctx_len(original := rope["original_max_position_embeddings"])
        writer.add_rope_scaling_attn_factors(math.log(config.max_position_embeddings, original) ** 0.5)
        for name in ("short", "long"):
            writer.add_tensor(f"rope_factors_{name}.weight", np.float32(rope[f"{name}_factor"]))
    if hasattr(config, "linear_num_key_heads"):
        is_recurrent = [kind == "linear_attention" for kind in config.layer_types]
        writer.add_array(f"{writer.arch}.attention.recurrent_layers", is_recurrent)
        writer.add_full_attention_interval(4)  # The converter writes this whatever the layers are.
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
        parts, is_gpt_oss = {name: tensor.data}, config.model_type == "gpt_oss"
        if ".experts." in name:
            stem, suffix = name.removesuffix("_bias"), ".bias" if name.endswith("_bias") else ".weight"
            stack = tensor.data.mT if is_gpt_oss and suffix == ".weight" else tensor.data
            parts = {stem + suffix: stack}
            if "gate_up" in name:
                halves = (stack[:, ::2], stack[:, 1::2]) if is_gpt_oss else stack.chunk(2, 1)
                parts = {stem.replace("gate_up", kind) + suffix: halves[kind == "up"] for kind in ("gate", "up")}
        for own, part in parts.items():
            spelled = own.replace("dt_bias", "dt_proj.bias").replace("sinks", "sinks.weight")
            yield own, names.get_name(spelled, try_suffixes=(".weight", ".bias")), part


def _join(stored, joins):
    """Only tensors of one type can be joined."""
    for whole in joins:
        for key in [key for key in stored if f".{JOINS[whole][0]}." in key]:
            keys = [key.replace(JOINS[whole][0], part) for part in JOINS[whole]]
            if ".bias" not in key or whole == "attn_qkv":
                (kind,), parts = {stored[each][0] for each in keys}, [stored.pop(each)[1] for each in keys]
                stored[key.replace(JOINS[whole][0], whole)] = kind, np.concatenate(parts, int("exps" in key))


def write_gguf(model, path, type_of=lambda name: "F32", edit=lambda writer: None, joins=(), **writer_options):
    """`type_of` takes a matrix's name in the file. A quantised one gets random blocks, and the model their values."""
    config, stored = model.config, {}
    writer = gguf.GGUFWriter(path, ARCHITECTURES[config.model_type], **writer_options)
    _describe(writer, config)
    writer.add_tokenizer_model("no_vocab")
    writer.add_vocab_size(config.vocab_size)
    for name, key, tensor in _named_tensors(model):
        dim = 1 if "linear_attn.out_proj" in name else 0
        order = _stored_order(config, name, tensor.shape[dim])
        is_matrix = tensor.dim() > 1 and not any(word in key for word in ("conv1d", "gate_inp", "bias"))
        if (kind := type_of(key) if is_matrix else "F32") in ("F32", "F16"):
            values = _stored_values(config, name, tensor.index_select(dim, order)).numpy()
            stored[key] = kind, np.ascontiguousarray(values, np.float16 if kind == "F16" else np.float32)
        elif kind == "F8_E4M3":  # It has one scale for each matrix, in a tensor of its own.
            scales = tensor.abs().amax((-2, -1), keepdim=True) / 448
            codes = (tensor / scales).to(torch.float8_e4m3fn)
            tensor.copy_(codes.float() * scales)
            stored[key] = kind, codes.view(torch.int8).index_select(dim, order).contiguous().numpy()
            for suffix in ("scale", "input_scale"):
                stored[key.replace("weight", suffix)] = "F32", scales.flatten().numpy()
        else:
            stored[key] = kind, random_blocks(kind, tensor.shape, tensor.std())
            tensor.index_copy_(dim, order, dequantized(stored[key][1], kind))
    _join(stored, joins)
    for key, (kind, data) in stored.items():
        # The gguf package's release does not know FP8's number yet.
        writer.add_tensor(key, data, raw_dtype=43 if kind == "F8_E4M3" else gguf.GGMLQuantizationType[kind])
    if config.rope_parameters.get("rope_type") == "llama3":
        plain = config.rope_parameters["rope_theta"] ** -(torch.arange(0, config.head_dim, 2) / config.head_dim)
        writer.add_tensor("rope_freqs.weight", (plain / model.model.rotary_emb.inv_freq).numpy())
    edit(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
