"""The keys that the makers of GPTQ and AWQ checkpoints write beside those that describe the format.

None changes what the stored tensors mean: they say how the codes were found, which layers have them, or which kernel
another library should run.
"""

HARMLESS_KEYS = {
    # transformers, Optimum, AutoGPTQ and GPTQModel
    "act_group_aware", "batch_size", "block_name_to_quantize", "cache_block_outputs", "damp_auto_increment",
    "damp_percent", "dataset", "disable_exllama", "exllama_config", "lm_head", "max_input_length", "meta",
    "model_file_base_name", "model_name_or_path", "model_seqlen", "module_name_preceding_first_block",
    "modules_in_block_to_quantize", "mse", "pad_token_id", "static_groups", "tokenizer", "true_sequential",
    "use_cuda_fp16", "use_exllama",
    # AutoAWQ
    "do_fuse", "fuse_max_seq_len", "modules_to_fuse", "modules_to_not_convert",
    # AutoRound
    "act_bits", "act_data_type", "act_dynamic", "act_group_size", "act_sym", "amp", "autoround_version", "data_type",
    "enable_minmax_tuning", "enable_norm_bias_tuning", "enable_quanted_input", "gradient_accumulate_steps", "iters",
    "low_gpu_mem_usage", "lr", "minmax_lr", "nsamples", "provider", "quant_block_list", "scale_dtype", "seqlen",
    "to_quant_block_names",
}  # fmt: skip

# These name the format, in one maker's words or another's. The tensors' own dtype is checked against `pack_dtype`.
FORMAT_KEYS = {
    "quant_method", "method", "bits", "group_size", "sym", "desc_act", "format", "checkpoint_format", "backend",
    "pack_dtype", "dynamic",
}  # fmt: skip
