"""gpt-oss: attention with sinks, sliding in every second layer, and experts with biases and a clamped activation."""

from dataclasses import replace
from typing import Any

from fusedops.models.architecture import Architecture
from fusedops.models.blocks import PreNorm
from fusedops.models.families import family
from fusedops.models.families.family import Family
from fusedops.models.families.fields import factor_of
from fusedops.models.layers.norm import Norm


def _describe(hf: Any) -> Architecture:
    norm, attention = Norm(hf.rms_norm_eps), family.attention(hf, sinks=True, **family.attention_biases(hf))
    experts = family.experts(
        hf, "num_local_experts", "intermediate_size", activation="gpt_oss", clamp=factor_of(hf, "swiglu_limit"),
        bias=True, router="router", interleaved=True,
    )  # fmt: skip
    blocks = [PreNorm(norm, replace(attention, window=window), experts) for window in family.windows(hf)]
    return family.architecture(hf, blocks, norm)


FAMILIES = {"gpt_oss": Family("GptOssForCausalLM", _describe, honoured=("swiglu_limit",))}
