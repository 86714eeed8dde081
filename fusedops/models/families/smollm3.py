"""SmolLM3: Llama with no RoPE in every fourth layer."""

from dataclasses import replace
from typing import Any

from fusedops.checkpoints.settings import require
from fusedops.models.architecture import Architecture
from fusedops.models.blocks import PreNorm
from fusedops.models.families import family
from fusedops.models.families.family import Family
from fusedops.models.layers.norm import Norm


def _describe(hf: Any) -> Architecture:
    # Despite its name, this list has a 1 for each layer that uses RoPE.
    uses_rope, layers = hf.no_rope_layers, hf.num_hidden_layers
    require("no_rope_layers", uses_rope, len(uses_rope) >= layers, f"a list with an entry for each of {layers} layers")
    norm, mlp = Norm(hf.rms_norm_eps), family.mlp(hf, bias=hf.mlp_bias)
    attention = family.attention(hf, **family.attention_biases(hf))
    no_rope = attention.rope.switched_off()
    blocks = [
        PreNorm(norm, replace(attention, window=window, rope=attention.rope if uses_rope[i] else no_rope), mlp)
        for i, window in enumerate(family.windows(hf))
    ]
    return family.architecture(hf, blocks, norm)


_PATTERN = ("no_rope_layer_interval",)
FAMILIES = {"smollm3": Family("SmolLM3ForCausalLM", _describe, ("no_rope_layers", *_PATTERN), layer_pattern=_PATTERN)}
