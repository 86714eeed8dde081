"""Turns a GGUF's RoPE settings into the `rope_parameters` of transformers' config."""

from typing import Any

from fusedops.checkpoints.gguf.tensors import View
from fusedops.checkpoints.settings import require
from fusedops.models.loader.gguf_settings import Settings

# Each of these tensors has a divisor for each frequency.
_LLAMA_3, _SHORT, _LONG = FACTOR_TENSORS = (
    "rope_freqs.weight",
    "rope_factors_short.weight",
    "rope_factors_long.weight",
)
_KINDS = ("none", "linear", "yarn", "longrope")


def rope_parameters(setting: Settings, head_dim: int, is_partial: bool) -> dict[str, Any]:
    """With `is_partial`, the share of a head that rotates is always stated, since the family's default is not 1."""
    rope = {"rope_type": "default", "rope_theta": setting("rope.freq_base", 10_000.0, float)}
    width = setting("rope.dimension_count", head_dim)
    if width != head_dim or is_partial:
        # transformers rounds the share down to whole features, so it must not fall short by a rounding error.
        share = width / head_dim
        rope["partial_rotary_factor"] = share if int(share * head_dim) == width else (width + 0.5) / head_dim
    kind = setting("rope.scaling.type", "linear", str)
    require("rope.scaling.type", kind, kind in _KINDS, f"one of {', '.join(_KINDS)}")
    factor = setting("rope.scaling.factor", setting("rope.scale_linear", 0.0, float), float)
    context = setting("context_length")
    original = setting("rope.scaling.original_context_length", 0) or context
    is_scaled, stored = kind in ("linear", "yarn") and factor not in (0, 1), setting.header.tensors.keys()
    # The converter copies these from any config that has them, but they count only where YaRN stretches something.
    yarn = _yarn(setting)

    if kind == "longrope" or stored & FACTOR_TENSORS:
        require("rope.scaling.factor", factor, not is_scaled, "1 in a file that has a factor for each frequency")
        # Llama 3's scaling is stored as divisors that hold at every length, which LongRoPE can express.
        names, limit = ((_LLAMA_3, _LLAMA_3), context) if _LLAMA_3 in stored else ((_SHORT, _LONG), original)
        short, long = (_divisors(setting, name, width // 2) for name in names)
        gain = setting("rope.scaling.attn_factor", 1.0, float)
        lengths = {"factor": context / max(limit, 1), "original_max_position_embeddings": limit}
        scaling = {"rope_type": "longrope", "short_factor": short, "long_factor": long, "attention_factor": gain}
        return rope | lengths | scaling
    if is_scaled and kind == "yarn":
        gain = setting("rope.scaling.attn_factor", 1.0, float) * yarn.pop("attn_factor", 1)
        scaling = {"rope_type": kind, "factor": factor, "original_max_position_embeddings": original}
        return rope | scaling | yarn | ({} if gain == 1 else {"attn_factor": gain})
    return rope | {"rope_type": kind, "factor": factor} if is_scaled else rope


def _yarn(setting: Settings) -> dict[str, Any]:
    yarn = {
        "beta_fast": setting("rope.scaling.yarn_beta_fast", 32.0, float),
        "beta_slow": setting("rope.scaling.yarn_beta_slow", 1.0, float),
        # Older files do not say that gpt-oss leaves the ends of YaRN's ramp unrounded.
        "truncate": setting("rope.scaling.yarn_truncate", setting.architecture != "gpt-oss", bool),
    }
    # The converter writes two of a config's keys here. `attention_factor` is the whole gain, which YaRN makes larger
    # than 1. `attn_factor` multiplies the usual gain, and models use it to take that gain back.
    gain = setting("rope.scaling.yarn_attn_factor", 1.0, float)
    return yarn | {"attention_factor" if gain > 1 else "attn_factor": gain}


def _divisors(setting: Settings, name: str, count: int) -> list[float]:
    if (stored := setting.header.tensors.get(name)) is None:
        raise ValueError(f"missing tensor {name}, which its RoPE scaling needs")
    require(name, stored.shape, stored.shape == (count,), f"{count} factors")
    return View(name, stored, stored.shape).values().tolist()
