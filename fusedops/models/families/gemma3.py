"""Gemma 3: norms on both sides of each layer, GeGLU, and five sliding layers to each full one, with their own RoPE."""

from typing import Any

from fusedops.models.architecture import Architecture
from fusedops.models.blocks import Sandwich
from fusedops.models.families import family
from fusedops.models.families.family import Family
from fusedops.models.families.fields import factor_of, size_of
from fusedops.models.layers.mlp import MLP
from fusedops.models.layers.norm import Norm


def _describe(hf: Any) -> Architecture:
    norm = Norm(hf.rms_norm_eps, zero_centred=True)
    settings = {"qk_norm": norm, "scale": factor_of(hf, "query_pre_attn_scalar") ** -0.5, **family.attention_biases(hf)}
    windows = dict(zip(hf.layer_types, family.windows(hf), strict=True))
    attention = {kind: family.attention(hf, layer_type=kind, window=windows[kind], **settings) for kind in windows}
    mlp = MLP(size_of(hf, "intermediate_size"), family.activation(hf, "hidden_activation"))
    blocks = [Sandwich(norm, attention[kind], mlp) for kind in hf.layer_types]
    return family.architecture(hf, blocks, norm, embedding_scale=hf.hidden_size**0.5)


FAMILIES = {
    "gemma3_text": Family(
        "Gemma3ForCausalLM",
        _describe,
        honoured=("hidden_activation", "query_pre_attn_scalar", "rope_local_base_freq", "sliding_window_pattern"),
        harmless=("boi_token_index", "eoi_token_index", "image_token_index", "mm_tokens_per_image"),
        layer_pattern=("sliding_window_pattern",),
        nested_in="gemma3",
        renames=[(r"^(vision_tower|multi_modal_projector)\.", None)],
    )
}
