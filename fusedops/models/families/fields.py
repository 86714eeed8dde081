"""The fields of a model's config: their limits, and which of them may be left unread."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from fusedops.checkpoints.settings import is_integer, is_number, refuse_unknown, require
from fusedops.ops.attention import MAX_HEAD_DIM
from fusedops.ops.delta_rule import MAX_DELTA_DIM

MAX_CONTEXT = 2**31 - 1

# The least and the most of each size, which docs/models.md states. Every model has these. They are checked before
# transformers sees them, since it builds lists as long as some of them say.
_COMMON_SIZES = {
    "vocab_size": (1, 2**22),
    "hidden_size": (1, 2**17),
    "num_hidden_layers": (1, 1024),
    "num_attention_heads": (1, 4096),
    "num_key_value_heads": (1, 4096),
    "head_dim": (1, MAX_HEAD_DIM),
    "max_position_embeddings": (1, MAX_CONTEXT),
    "num_labels": (0, 2**16),
}
# The others are checked where they are used. Published configs hold zeros for the parts that their model lacks.
_SIZES = _COMMON_SIZES | {
    "intermediate_size": (1, 2**20),
    "original_max_position_embeddings": (1, MAX_CONTEXT),
    "sliding_window": (1, MAX_CONTEXT),
    "num_experts": (0, 4096),
    "num_local_experts": (1, 4096),
    "num_experts_per_tok": (1, 32),
    "moe_intermediate_size": (1, 2**20),
    "decoder_sparse_step": (1, MAX_CONTEXT),
    "shared_expert_intermediate_size": (0, 2**20),
    "linear_num_key_heads": (1, 4096),
    "linear_num_value_heads": (1, 4096),
    "linear_key_head_dim": (1, MAX_DELTA_DIM),
    "linear_value_head_dim": (1, MAX_DELTA_DIM),
    "linear_conv_kernel_dim": (1, 64),
}

# These are the fields that several families have. A family lists its others itself.
HONOURED = {
    *_SIZES, "architectures", "attention_bias", "dtype", "eos_token_id", "hidden_act", "layer_types",
    "max_window_layers", "mlp_bias", "mlp_only_layers", "model_type", "norm_topk_prob", "quantization_config",
    "rms_norm_eps", "rope_parameters", "text_config", "tie_word_embeddings", "transformers_weights",
    "use_sliding_window", "partial_rotary_factor", "rope_theta",
}  # fmt: skip
# transformers reads these, but they cannot change the logits of text in inference.
HARMLESS = {
    "attention_dropout", "bos_token_id", "chunk_size_feed_forward", "fusion_config", "id2label", "image_token_id",
    "initializer_range", "label2id", "output_attentions", "output_hidden_states", "output_router_logits",
    "pad_token_id", "pretraining_tp", "problem_type", "return_dict", "router_aux_loss_coef", "transformers_version",
    "use_cache", "video_token_id", "vision_config", "vision_end_token_id", "vision_start_token_id",
    # It looks for these in every config, on behalf of other architectures.
    "auto_map", "decoder", "generator", "gradient_checkpointing", "mlp_layer_types", "mtp_layer_types", "num_heads",
    "vision_aspect_ratio", "vision_feature_layer", "vision_feature_select_strategy",
}  # fmt: skip
# Each has one value that is supported. Code that all of transformers' models share looks for them, so they count even
# where no config class declares them. The last is from the trainer that made SmolLM2.
FIXED = {
    "is_causal": True,
    "is_encoder_decoder": False,
    "attention_chunk_size": None,
    "kv_sharing_modes": None,
    "num_kv_shared_layers": 0,
    "number_of_conv_states": 1,
    "per_layer_config": None,
    "rope_interleaved": False,
}


def checked_size(name: str, value: Any) -> int:
    least, most = _SIZES.get(name, (1, MAX_CONTEXT))
    require(name, value, is_integer(value) and least <= value <= most, f"an integer from {least} to {most}")
    return value


def size_of(hf: Any, name: str) -> int:
    """Reads a size from transformers' config, and checks its limits."""
    return checked_size(name, getattr(hf, name))


def factor_of(hf: Any, name: str) -> float:
    """Reads a positive number from transformers' config."""
    value = getattr(hf, name)
    require(name, value, is_number(value) and 1e-15 <= value <= 1e15, "a number from 1e-15 to 1e15")
    return float(value)


def eos_ids_of(fields: dict[str, Any]) -> frozenset[int] | None:
    if (eos := fields.get("eos_token_id")) is None:
        return None
    ids = eos if isinstance(eos, list) else [eos]
    require("eos_token_id", eos, all(map(is_integer, ids)), "an id or a list of ids")
    return frozenset(ids)


def check_fields(fields: dict[str, Any], other_fields: Iterable[str], other_sizes: Iterable[str] = ()) -> None:
    """Refuses what transformers would act on and we would not. Fields that it never reads are left alone."""
    for name in (*_COMMON_SIZES, *other_sizes):
        if fields.get(name) is not None:
            checked_size(name, fields[name])
    for name, expected in FIXED.items():
        require(name, fields.get(name), fields.get(name) in (None, expected, {}), f"{expected} or absent")
    eps = fields.get("rms_norm_eps", 0.0)
    require("rms_norm_eps", eps, is_number(eps) and eps >= 0, "a number of at least 0")
    refuse_unknown("config", _declared_and_changed(fields), {*HONOURED, *HARMLESS, *FIXED, *other_fields})


def _declared_and_changed(fields: dict[str, Any]) -> dict[str, Any]:
    """A later transformers may give a family a new option. A checkpoint that uses it must not load without it."""
    from transformers import CONFIG_MAPPING

    defaults = {field.name: field.default for field in dataclasses.fields(CONFIG_MAPPING[fields["model_type"]])}
    return {name: value for name, value in fields.items() if value != defaults.get(name, value)}
