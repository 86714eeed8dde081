"""Granite: Llama with constant factors on the embedding, the scores, each layer's result and the logits."""

from dataclasses import replace
from typing import Any

from fusedops.models.architecture import Architecture
from fusedops.models.blocks import PreNorm
from fusedops.models.families import family
from fusedops.models.families.family import Family
from fusedops.models.families.fields import factor_of
from fusedops.models.layers.norm import Norm

_FACTORS = ("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling")


def _describe(hf: Any) -> Architecture:
    embedding_scale, score_scale, layer_scale, logits_divisor = (factor_of(hf, name) for name in _FACTORS)
    # The residual is held divided by the layers' factor, so that each layer's GEMM can add to it as usual. Only norms
    # read it, and they give the same result if their epsilon is scaled to match.
    norm = Norm(hf.rms_norm_eps / layer_scale**2)
    attention = family.attention(hf, scale=score_scale, **family.attention_biases(hf))
    blocks = [PreNorm(norm, attention, family.mlp(hf, bias=hf.mlp_bias))] * hf.num_hidden_layers
    return family.architecture(hf, blocks, replace(norm, gain=1 / logits_divisor), embedding_scale / layer_scale)


FAMILIES = {"granite": Family("GraniteForCausalLM", _describe, honoured=_FACTORS)}
