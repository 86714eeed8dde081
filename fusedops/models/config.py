"""What the decoder needs from a checkpoint's config. transformers reads the file's dialects and scales RoPE."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fusedops.models.files import one_line, read_json
from fusedops.ops.attention import MAX_HEAD_DIM
from fusedops.ops.packed_weight import SCALE_BLOCK

_ARCHITECTURES = {"qwen3": "Qwen3ForCausalLM", "qwen2": "Qwen2ForCausalLM", "llama": "LlamaForCausalLM"}
_ROPE_TYPES = ("default", "linear", "dynamic", "yarn", "llama3")


@dataclass(frozen=True)
class Config:
    vocab: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    windows: tuple[int | None, ...]  # For each layer, its sliding window.
    eps: float
    qk_norm: bool
    biased: tuple[str, ...]  # The projections that have a bias.
    tied: bool
    dtype: torch.dtype | None
    eos_ids: frozenset[int]
    context: int  # The positions that the model was made for.
    dynamic_rope: bool  # Past `context`, it would rescale keys that are already in the cache.
    rope_frequencies: Tensor
    rope_gain: float

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor of an untied, unquantised checkpoint."""
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        projections = {
            "self_attn.q_proj": (queries, self.hidden),
            "self_attn.k_proj": (keys, self.hidden),
            "self_attn.v_proj": (keys, self.hidden),
            "self_attn.o_proj": (self.hidden, queries),
            "mlp.gate_proj": (self.intermediate, self.hidden),
            "mlp.up_proj": (self.intermediate, self.hidden),
            "mlp.down_proj": (self.hidden, self.intermediate),
        }
        layer: dict[str, tuple[int, ...]] = {f"{name}.weight": shape for name, shape in projections.items()}
        layer |= {f"{name}.bias": shape[:1] for name, shape in projections.items() if name.endswith(self.biased)}
        layer |= {"input_layernorm.weight": (self.hidden,), "post_attention_layernorm.weight": (self.hidden,)}
        if self.qk_norm:
            layer |= {"self_attn.q_norm.weight": (self.head_dim,), "self_attn.k_norm.weight": (self.head_dim,)}
        return {
            "model.embed_tokens.weight": (self.vocab, self.hidden),
            **{f"model.layers.{i}.{name}": shape for i in range(len(self.windows)) for name, shape in layer.items()},
            "model.norm.weight": (self.hidden,),
            "lm_head.weight": (self.vocab, self.hidden),
        }


def read_config(folder: Path) -> Config:
    path, generation = folder / "config.json", folder / "generation_config.json"
    fields = read_json(path)
    eos = read_json(generation).get("eos_token_id") if generation.exists() else None
    try:
        return parse_config(fields, fields.get("eos_token_id") if eos is None else eos)
    except Exception as error:  # transformers validates with exception types of its own.
        raise ValueError(f"{path}: {one_line(error)}") from error


def parse_config(fields: dict[str, Any], eos: int | list[int] | None) -> Config:
    from transformers import AutoConfig

    _check_supported(fields)
    hf = AutoConfig.for_model(**fields)
    head_dim = getattr(hf, "head_dim", None) or hf.hidden_size // hf.num_attention_heads
    _require("head_dim", head_dim, head_dim % 2 == 0 and head_dim <= MAX_HEAD_DIM, f"even, up to {MAX_HEAD_DIM}")
    _require(
        "num_key_value_heads",
        hf.num_key_value_heads,
        hf.num_attention_heads % hf.num_key_value_heads == 0,
        f"a divisor of the {hf.num_attention_heads} attention heads",
    )
    _require("hidden_act", hf.hidden_act, hf.hidden_act in ("silu", "swish"), "silu")
    eos_ids = [] if eos is None else eos if isinstance(eos, list) else [eos]
    _require("eos_token_id", eos, all(isinstance(token, int) for token in eos_ids), "an id or a list of ids")

    biased: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    if hf.model_type != "qwen2":
        biased = (*biased, "o_proj") if hf.attention_bias else ()
    if hf.model_type == "llama" and hf.mlp_bias:
        biased += ("gate_proj", "up_proj", "down_proj")

    rope = hf.rope_parameters
    context = hf.max_position_embeddings
    if rope["rope_type"] in ("linear", "yarn"):
        original = rope.get("original_max_position_embeddings", context)
        context = max(context, int(original * (rope.get("factor") or 1)))
    frequencies, gain = _rope(hf, head_dim)
    return Config(
        vocab=hf.vocab_size,
        hidden=hf.hidden_size,
        intermediate=hf.intermediate_size,
        heads=hf.num_attention_heads,
        kv_heads=hf.num_key_value_heads,
        head_dim=head_dim,
        windows=_windows(hf),
        eps=hf.rms_norm_eps,
        qk_norm=hf.model_type == "qwen3",
        biased=biased,
        tied=hf.tie_word_embeddings,
        dtype=hf.dtype if isinstance(hf.dtype, torch.dtype) else None,
        eos_ids=frozenset(eos_ids),
        context=context,
        dynamic_rope=rope["rope_type"] == "dynamic",
        rope_frequencies=frequencies,
        rope_gain=gain,
    )


def _require(option: str, value: Any, supported: bool, expected: str) -> None:
    if not supported:
        raise ValueError(f"unsupported {option} {value!r}; it must be {expected}")


def _check_supported(fields: dict[str, Any]) -> None:
    """The checks that come before transformers sees the fields."""
    model_type = fields.get("model_type")
    _require("model_type", model_type, model_type in _ARCHITECTURES, "qwen3, qwen2 or llama")
    expected = _ARCHITECTURES[fields["model_type"]]
    architectures = fields.get("architectures") or [expected]
    _require("architectures", architectures, expected in architectures, expected)
    for size in ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"):
        _require(size, fields.get(size), isinstance(fields.get(size), int) and fields[size] > 0, "a positive integer")
    for size in ("num_key_value_heads", "head_dim"):
        value = fields.get(size)
        _require(size, value, value is None or (isinstance(value, int) and value > 0), "a positive integer")
    _require("rope_interleaved", True, not fields.get("rope_interleaved"), "false")

    rope = fields.get("rope_scaling") or fields.get("rope_parameters") or {}
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    _require("rope_type", rope_type, rope_type in _ROPE_TYPES, f"one of {', '.join(_ROPE_TYPES)}")
    partial = rope.get("partial_rotary_factor", fields.get("partial_rotary_factor"))
    _require("partial_rotary_factor", partial, partial in (None, 1), "1")

    if quantisation := fields.get("quantization_config"):
        method, blocks = quantisation.get("quant_method"), quantisation.get("weight_block_size")
        _require("quant_method", method, method == "fp8", "fp8")
        _require("weight_block_size", blocks, blocks == [SCALE_BLOCK, SCALE_BLOCK], "[128, 128]")


def _windows(hf: Any) -> tuple[int | None, ...]:
    if hf.model_type == "llama":
        return (None,) * hf.num_hidden_layers
    for kind in hf.layer_types:
        _require("layer type", kind, kind in ("full_attention", "sliding_attention"), "full or sliding attention")
    return tuple(hf.sliding_window if kind == "sliding_attention" else None for kind in hf.layer_types)


def _rope(hf: Any, head_dim: int) -> tuple[Tensor, float]:
    """The angle per position of each pair of features, and the factor on cos and sin."""
    rope_type = hf.rope_parameters["rope_type"]
    if rope_type == "default":
        return 1.0 / hf.rope_parameters["rope_theta"] ** (torch.arange(0, head_dim, 2).float() / head_dim), 1.0
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    return ROPE_INIT_FUNCTIONS[rope_type](hf)
