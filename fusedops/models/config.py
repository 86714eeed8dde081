"""What the decoder needs from a checkpoint's config. transformers reads the file's dialects and scales RoPE."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fusedops.models.checkpoints.files import one_line, read_json
from fusedops.ops.attention import MAX_HEAD_DIM
from fusedops.weights.packed_weight import SCALE_BLOCK

_ARCHITECTURES = {
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "llama": "LlamaForCausalLM",
}
_MAX_EXPERTS, _MAX_TOP_K = 4096, 32
_ROPE_TYPES = ("default", "linear", "dynamic", "yarn", "llama3")

Shapes = dict[str, tuple[int, ...]]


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
    sparse: tuple[bool, ...]  # For each layer, whether it has experts in place of an MLP.
    experts: int = 0
    expert_intermediate: int = 0
    top_k: int = 0
    normalise_top_k: bool = False

    def tensor_shapes(self, *, stacked_experts: bool = False) -> Shapes:
        """Every tensor of an untied, unquantised checkpoint."""
        dense, sparse = (
            self._layer_shapes(self._mlp_shapes("mlp", self.intermediate)),
            self._layer_shapes(self._expert_shapes(stacked_experts)),
        )
        layers = (sparse if has_experts else dense for has_experts in self.sparse)
        return {
            "model.embed_tokens.weight": (self.vocab, self.hidden),
            **{f"model.layers.{i}.{name}": shape for i, layer in enumerate(layers) for name, shape in layer.items()},
            "model.norm.weight": (self.hidden,),
            "lm_head.weight": (self.vocab, self.hidden),
        }

    def _layer_shapes(self, feed_forward: Shapes) -> Shapes:
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        matrices: Shapes = {
            "self_attn.q_proj.weight": (queries, self.hidden),
            "self_attn.k_proj.weight": (keys, self.hidden),
            "self_attn.v_proj.weight": (keys, self.hidden),
            "self_attn.o_proj.weight": (self.hidden, queries),
            **feed_forward,
        }
        projections = {name.removesuffix(".weight"): shape for name, shape in matrices.items()}
        layer = matrices | {
            f"{name}.bias": shape[:1] for name, shape in projections.items() if name.endswith(self.biased)
        }
        layer |= {"input_layernorm.weight": (self.hidden,), "post_attention_layernorm.weight": (self.hidden,)}
        if self.qk_norm:
            layer |= {"self_attn.q_norm.weight": (self.head_dim,), "self_attn.k_norm.weight": (self.head_dim,)}
        return layer

    def _mlp_shapes(self, prefix: str, width: int) -> Shapes:
        return {
            f"{prefix}.gate_proj.weight": (width, self.hidden),
            f"{prefix}.up_proj.weight": (width, self.hidden),
            f"{prefix}.down_proj.weight": (self.hidden, width),
        }

    def _expert_shapes(self, stacked: bool) -> Shapes:
        width = self.expert_intermediate
        shapes: Shapes = {"mlp.gate.weight": (self.experts, self.hidden)}
        if stacked:
            shapes["mlp.experts.gate_up_proj"] = (self.experts, 2 * width, self.hidden)
            shapes["mlp.experts.down_proj"] = (self.experts, self.hidden, width)
        for expert in () if stacked else range(self.experts):
            shapes |= self._mlp_shapes(f"mlp.experts.{expert}", width)
        return shapes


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
        qk_norm=hf.model_type in ("qwen3", "qwen3_moe"),
        biased=biased,
        tied=hf.tie_word_embeddings,
        dtype=hf.dtype if isinstance(hf.dtype, torch.dtype) else None,
        eos_ids=frozenset(eos_ids),
        context=context,
        dynamic_rope=rope["rope_type"] == "dynamic",
        rope_frequencies=frequencies,
        rope_gain=gain,
        **_expert_fields(hf),
    )


def _require(option: str, value: Any, supported: bool, expected: str) -> None:
    if not supported:
        raise ValueError(f"unsupported {option} {value!r}; it must be {expected}")


def _check_supported(fields: dict[str, Any]) -> None:
    """The checks that come before transformers sees the fields."""
    model_type = fields.get("model_type")
    _require("model_type", model_type, model_type in _ARCHITECTURES, "qwen3, qwen3_moe, qwen2 or llama")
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


def _expert_fields(hf: Any) -> dict[str, Any]:
    layers = range(hf.num_hidden_layers)
    if hf.model_type != "qwen3_moe" or hf.num_experts == 0:
        return {"sparse": (False,) * len(layers)}
    for option, most in (("num_experts", _MAX_EXPERTS), ("num_experts_per_tok", min(hf.num_experts, _MAX_TOP_K))):
        _require(option, getattr(hf, option), 1 <= getattr(hf, option) <= most, f"from 1 to {most}")
    for option in ("moe_intermediate_size", "decoder_sparse_step"):
        _require(option, getattr(hf, option), getattr(hf, option) > 0, "a positive integer")
    return {
        "sparse": tuple(i not in hf.mlp_only_layers and (i + 1) % hf.decoder_sparse_step == 0 for i in layers),
        "experts": hf.num_experts,
        "expert_intermediate": hf.moe_intermediate_size,
        "top_k": hf.num_experts_per_tok,
        "normalise_top_k": hf.norm_topk_prob,
    }


def _windows(hf: Any) -> tuple[int | None, ...]:
    if hf.model_type == "qwen3_moe":
        return (hf.sliding_window,) * hf.num_hidden_layers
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
