"""Qwen3, dense or with experts: Llama with a norm on each head of q and k."""

from dataclasses import replace
from typing import Any

from fusedops.models.architecture import Architecture
from fusedops.models.blocks import PreNorm
from fusedops.models.families import family
from fusedops.models.families.family import Family
from fusedops.models.families.fields import size_of
from fusedops.models.layers.experts import Experts
from fusedops.models.layers.mlp import MLP
from fusedops.models.layers.norm import Norm


def _dense(hf: Any) -> Architecture:
    norm = Norm(hf.rms_norm_eps)
    attention, mlp = family.attention(hf, qk_norm=norm, **family.attention_biases(hf)), family.mlp(hf)
    blocks = [PreNorm(norm, replace(attention, window=window), mlp) for window in family.windows(hf)]
    return family.architecture(hf, blocks, norm)


def _mixture(hf: Any) -> Architecture:
    norm = Norm(hf.rms_norm_eps)
    attention = family.attention(hf, qk_norm=norm, window=family.sliding_window(hf), **family.attention_biases(hf))
    return family.architecture(hf, [PreNorm(norm, attention, mlp) for mlp in experts_or_mlps(hf)], norm)


def experts(hf: Any, **settings: Any) -> Experts:
    return family.experts(hf, "num_experts", "moe_intermediate_size", activation=family.activation(hf), **settings)


def experts_or_mlps(hf: Any, **settings: Any) -> list[Experts | MLP]:
    """Every so many layers have experts, except for those that the config lists."""
    if size_of(hf, "num_experts") == 0:
        return [family.mlp(hf)] * hf.num_hidden_layers
    sparse = experts(hf, normalize=hf.norm_topk_prob, **settings)
    dense_layers, step = hf.mlp_only_layers or (), size_of(hf, "decoder_sparse_step")
    return [family.mlp(hf) if i in dense_layers or (i + 1) % step else sparse for i in range(hf.num_hidden_layers)]


FAMILIES = {"qwen3": Family("Qwen3ForCausalLM", _dense), "qwen3_moe": Family("Qwen3MoeForCausalLM", _mixture)}
