"""What sets one family of models apart from another, and what several have in common."""

from collections.abc import Callable
from typing import Any, NamedTuple

from fusedops.models.checkpoints.fields import size_of
from fusedops.models.checkpoints.settings import require

QKV = ("q_proj", "k_proj", "v_proj")


class Family(NamedTuple):
    architecture: str  # The name of transformers' class for it.
    configure: Callable[[Any], dict[str, Any]]  # From transformers' config to the fields of Config that differ.
    nested_in: str | None = None  # The model_type of a multimodal config that has this one as its text_config.
    layer_pattern: tuple[str, ...] = ()  # The sizes from which transformers works out `layer_types`.


class DeltaSizes(NamedTuple):
    """Of a gated delta net."""

    key_heads: int = 0
    heads: int = 0
    key_dim: int = 0
    value_dim: int = 0
    taps: int = 0  # The tokens that its convolution spans.

    @property
    def keys(self) -> int:
        return self.key_heads * self.key_dim

    @property
    def values(self) -> int:
        return self.heads * self.value_dim

    @property
    def channels(self) -> int:
        """Of q, k and v together."""
        return 2 * self.keys + self.values


def attention_biases(hf: Any) -> tuple[str, ...]:
    return (*QKV, "o_proj") if hf.attention_bias else ()


def sliding_window(hf: Any) -> int | None:
    return None if hf.sliding_window is None else size_of(hf, "sliding_window")


def windows_by_layer_type(hf: Any) -> tuple[int | None, ...]:
    for kind in hf.layer_types:
        require("layer type", kind, kind in ("full_attention", "sliding_attention"), "full or sliding attention")
    return tuple(sliding_window(hf) if kind == "sliding_attention" else None for kind in hf.layer_types)


def expert_fields(hf: Any) -> dict[str, Any]:
    if size_of(hf, "num_experts") == 0:
        return {}
    top_k = size_of(hf, "num_experts_per_tok")
    require("num_experts_per_tok", top_k, top_k <= hf.num_experts, f"at most the {hf.num_experts} experts")
    dense, step = (), 1
    if hasattr(type(hf), "decoder_sparse_step"):  # A family that does not declare these fields has experts everywhere.
        dense, step = hf.mlp_only_layers or (), size_of(hf, "decoder_sparse_step")
    return {
        "sparse": tuple(i not in dense and (i + 1) % step == 0 for i in range(hf.num_hidden_layers)),
        "experts": hf.num_experts,
        "expert_intermediate": size_of(hf, "moe_intermediate_size"),
        "top_k": top_k,
        "normalise_top_k": hf.norm_topk_prob if hasattr(type(hf), "norm_topk_prob") else True,
    }
