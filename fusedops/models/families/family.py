"""What a family's file declares, and readers for the fields that most of transformers' configs have in common."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fusedops.checkpoints.names import Renames
from fusedops.checkpoints.settings import require
from fusedops.models.architecture import Architecture
from fusedops.models.blocks import PreNorm, Sandwich
from fusedops.models.families.fields import size_of
from fusedops.models.families.rope_settings import LAYER_TYPES, read_rope
from fusedops.models.layers.attention import Attention
from fusedops.models.layers.experts import Experts
from fusedops.models.layers.mlp import MLP
from fusedops.models.layers.norm import Norm
from fusedops.ops.attention import MAX_HEAD_DIM

_ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh"}


class Family(NamedTuple):
    class_name: str  # The name of transformers' class for it.
    describe: Callable[[Any], Architecture]  # This takes transformers' config.
    # Its config's fields that fields.py does not list: those that it honours, and those that cannot change a result.
    honoured: tuple[str, ...] = ()
    harmless: tuple[str, ...] = ()
    layer_pattern: tuple[str, ...] = ()  # transformers divides by these sizes, so they are checked before it sees them.
    nested_in: str | None = None  # The model_type of a multimodal config that has this one as its text_config.
    renames: Renames = ()  # For other names that its tensors are saved under.


def architecture(
    hf: Any, blocks: Sequence[PreNorm | Sandwich], final_norm: Norm, embedding_scale: float = 1.0
) -> Architecture:
    return Architecture(hf.vocab_size, hf.hidden_size, hf.tie_word_embeddings, blocks, final_norm, embedding_scale)


def attention(hf: Any, *, partial_rope: bool = False, layer_type: str | None = None, **settings: Any) -> Attention:
    """Attention with the config's heads and RoPE. The settings are the other fields of `Attention`."""
    heads = hf.num_attention_heads
    kv_heads, head_dim = hf.num_key_value_heads or heads, getattr(hf, "head_dim", None) or hf.hidden_size // heads
    require("head_dim", head_dim, head_dim % 2 == 0 and 0 < head_dim <= MAX_HEAD_DIM, f"even, up to {MAX_HEAD_DIM}")
    require("num_key_value_heads", kv_heads, heads % kv_heads == 0, f"a divisor of the {heads} attention heads")
    rope = read_rope(hf, head_dim, may_be_partial=partial_rope, layer_type=layer_type)
    return Attention(heads, kv_heads, head_dim, rope, **settings)


def attention_biases(hf: Any) -> dict[str, Any]:
    return {"qkv_bias": hf.attention_bias, "out_bias": hf.attention_bias}


def activation(hf: Any, field: str = "hidden_act") -> str:
    name = getattr(hf, field)
    require(field, name, name in _ACTIVATIONS, "silu or gelu_pytorch_tanh")
    return _ACTIVATIONS[name]


def mlp(hf: Any, **settings: Any) -> MLP:
    return MLP(size_of(hf, "intermediate_size"), activation(hf), **settings)


def experts(hf: Any, count_field: str, width_field: str, **settings: Any) -> Experts:
    count, top_k = size_of(hf, count_field), size_of(hf, "num_experts_per_tok")
    require("num_experts_per_tok", top_k, top_k <= count, f"at most the {count} experts")
    return Experts(count, size_of(hf, width_field), top_k, **settings)


def sliding_window(hf: Any) -> int | None:
    return None if hf.sliding_window is None else size_of(hf, "sliding_window")


def layer_types(hf: Any, known: Sequence[str] = LAYER_TYPES) -> list[str]:
    layers = hf.num_hidden_layers
    require("layer_types", "list", len(hf.layer_types) == layers, f"one for each of {layers} layers")
    for kind in hf.layer_types:
        require("layer type", kind, kind in known, " or ".join(known))
    return hf.layer_types


def windows(hf: Any) -> list[int | None]:
    """Returns each layer's sliding window, going by its type."""
    return [sliding_window(hf) if kind == "sliding_attention" else None for kind in layer_types(hf)]
