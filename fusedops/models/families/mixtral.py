"""Mixtral: Mistral with experts in every layer."""

from typing import Any

from fusedops.models.architecture import Architecture
from fusedops.models.blocks import PreNorm
from fusedops.models.families import family
from fusedops.models.families.family import Family
from fusedops.models.layers.norm import Norm


def _describe(hf: Any) -> Architecture:
    norm, attention = Norm(hf.rms_norm_eps), family.attention(hf, window=family.sliding_window(hf))
    experts = family.experts(
        hf, "num_local_experts", "intermediate_size", activation=family.activation(hf), name="block_sparse_moe",
        projections=("w1", "w3", "w2"),
    )  # fmt: skip
    return family.architecture(hf, [PreNorm(norm, attention, experts)] * hf.num_hidden_layers, norm)


# In memory, transformers has another name for the experts' layer than in the published files.
_RENAMES = [(r"\.mlp\.", ".block_sparse_moe.")]
FAMILIES = {"mixtral": Family("MixtralForCausalLM", _describe, harmless=("router_jitter_noise",), renames=_RENAMES)}
