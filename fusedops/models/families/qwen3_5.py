"""Qwen3.5 and Qwen3-Next: three gated delta nets to each layer of gated attention, dense or with a shared expert."""

from collections.abc import Sequence
from typing import Any

from fusedops.checkpoints.settings import require
from fusedops.models.architecture import Architecture
from fusedops.models.blocks import PreNorm
from fusedops.models.families import family, qwen3
from fusedops.models.families.family import Family
from fusedops.models.families.fields import size_of
from fusedops.models.layers.delta_net import DeltaNet
from fusedops.models.layers.experts import Experts
from fusedops.models.layers.mlp import MLP
from fusedops.models.layers.norm import Norm


def _hybrid(hf: Any, mlps: Sequence[Experts | MLP], by_key_head: bool = False) -> Architecture:
    kinds = family.layer_types(hf, ("full_attention", "linear_attention"))
    norm = Norm(hf.rms_norm_eps, zero_centred=True)
    attention = family.attention(hf, partial_rope=True, qk_norm=norm, gated=True, **family.attention_biases(hf))
    key_heads, heads = size_of(hf, "linear_num_key_heads"), size_of(hf, "linear_num_value_heads")
    require("linear_num_value_heads", heads, heads % key_heads == 0, f"a multiple of the {key_heads} key heads")
    key_dim, value_dim, taps = (size_of(hf, f"linear_{name}_dim") for name in ("key_head", "value_head", "conv_kernel"))
    delta_net = DeltaNet(key_heads, heads, key_dim, value_dim, taps, hf.rms_norm_eps, by_key_head)
    blocks = [
        PreNorm(norm, delta_net if kind == "linear_attention" else attention, mlp)
        for kind, mlp in zip(kinds, mlps, strict=True)
    ]
    return family.architecture(hf, blocks, norm)


def _dense(hf: Any) -> Architecture:
    return _hybrid(hf, [family.mlp(hf)] * hf.num_hidden_layers)


def _mixture(hf: Any) -> Architecture:
    experts = qwen3.experts(hf, shared_width=size_of(hf, "shared_expert_intermediate_size"))
    return _hybrid(hf, [experts] * hf.num_hidden_layers)


def _next(hf: Any) -> Architecture:
    mlps = qwen3.experts_or_mlps(hf, shared_width=size_of(hf, "shared_expert_intermediate_size"))
    return _hybrid(hf, mlps, by_key_head=True)


_PATTERN = ("full_attention_interval",)
FAMILIES = {
    "qwen3_5_text": Family("Qwen3_5ForCausalLM", _dense, _PATTERN, layer_pattern=_PATTERN, nested_in="qwen3_5"),
    "qwen3_5_moe_text": Family(
        "Qwen3_5MoeForCausalLM", _mixture, _PATTERN, layer_pattern=_PATTERN, nested_in="qwen3_5_moe"
    ),
    "qwen3_next": Family("Qwen3NextForCausalLM", _next, _PATTERN, layer_pattern=_PATTERN),
}
