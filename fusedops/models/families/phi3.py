"""Phi-3 and Phi-4: Llama with joined projections, whose RoPE may cover only part of a head."""

from typing import Any

from fusedops.models.architecture import Architecture
from fusedops.models.blocks import PreNorm
from fusedops.models.families import family
from fusedops.models.families.family import Family
from fusedops.models.layers.norm import Norm


def _describe(hf: Any) -> Architecture:
    norm = Norm(hf.rms_norm_eps)
    attention = family.attention(hf, partial_rope=True, window=family.sliding_window(hf), inputs=("qkv_proj",))
    block = PreNorm(norm, attention, family.mlp(hf, inputs=("gate_up_proj",)))
    return family.architecture(hf, [block] * hf.num_hidden_layers, norm)


FAMILIES = {"phi3": Family("Phi3ForCausalLM", _describe, harmless=("embd_pdrop", "resid_pdrop"))}
