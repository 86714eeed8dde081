"""What the decoder needs from a checkpoint's config. transformers reads the file's dialects and scales RoPE."""

import copy
import dataclasses
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fusedops.models.checkpoints import stored
from fusedops.models.checkpoints.fields import MAX_CONTEXT, check_fields, eos_ids_of, object_at, require
from fusedops.models.checkpoints.files import CONFIG_FILE, GENERATION_FILE, blaming, read_json
from fusedops.models.families import FAMILIES
from fusedops.models.families.family import DeltaSizes
from fusedops.ops.attention import MAX_HEAD_DIM

# Trainers and wrappers rename the class, so `architectures` is read only to refuse models that have another head.
_OTHER_HEADS = re.compile("For(SequenceClassification|TokenClassification|QuestionAnswering)")
_OUTER_FIELDS = ("quantization_config", "tie_word_embeddings", "dtype", "torch_dtype", "eos_token_id")


@dataclass(frozen=True)
class Config:
    fields: dict[str, Any]  # As the file has them, or its text_config.
    open_matrix: stored.Opener  # By the file's quantization_config.
    vocab: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    eps: float
    tied: bool
    dtype: torch.dtype | None
    eos_ids: frozenset[int]
    context: int  # The positions that the model was made for.
    dynamic_rope: bool  # Past `context`, it would rescale keys that are already in the cache.
    rope_frequencies: Tensor
    rope_gain: float
    # A family sets the fields from here on.
    windows: tuple[int | None, ...]  # For each layer, its sliding window.
    sparse: tuple[bool, ...]  # For each layer, whether it has experts in place of an MLP.
    recurrent: tuple[bool, ...]  # For each layer, whether it has a gated delta net in place of attention.
    qk_norm: bool = False
    gated_attention: bool = False  # Each head of q_proj has its queries, and then a gate for its result.
    zero_centred_norms: bool = False  # They multiply by 1 + weight.
    partial_rope: bool = False  # Whether partial_rotary_factor applies.
    biased: tuple[str, ...] = ()  # The projections that have a bias.
    experts: int = 0
    expert_intermediate: int = 0
    top_k: int = 0
    normalise_top_k: bool = False
    shared_intermediate: int = 0  # Of an expert that every token takes.
    delta: DeltaSizes = DeltaSizes()  # noqa: RUF009 (it is immutable)
    delta_by_key_head: bool = False  # Whether its projections are stored joined, and grouped by key head.


def read_config(folder: Path) -> Config:
    fields = read_json(folder / CONFIG_FILE)
    with blaming(folder / CONFIG_FILE):
        config = parse_config(fields)
    generation = read_json(folder / GENERATION_FILE) if (folder / GENERATION_FILE).exists() else {}
    with blaming(folder / GENERATION_FILE):
        eos_ids = eos_ids_of(generation)
    return config if eos_ids is None else dataclasses.replace(config, eos_ids=eos_ids)


def parse_config(fields: dict[str, Any]) -> Config:
    from transformers import AutoConfig

    architectures, fields = fields.get("architectures"), _text_fields(fields)
    family = FAMILIES[fields["model_type"]]
    require("architectures", architectures, not _OTHER_HEADS.search(str(architectures)), family.architecture)
    check_fields(fields)
    open_matrix, eos_ids = stored.opener_for(object_at(fields, "quantization_config")), eos_ids_of(fields)
    hf = AutoConfig.for_model(**copy.deepcopy(fields))  # It changes the objects within.

    heads, layers = hf.num_attention_heads, hf.num_hidden_layers
    kv_heads, head_dim = hf.num_key_value_heads or heads, getattr(hf, "head_dim", None) or hf.hidden_size // heads
    require("head_dim", head_dim, head_dim % 2 == 0 and 0 < head_dim <= MAX_HEAD_DIM, f"even, up to {MAX_HEAD_DIM}")
    require("num_key_value_heads", kv_heads, heads % kv_heads == 0, f"a divisor of the {heads} attention heads")
    own = {"windows": (None,) * layers, "sparse": (False,) * layers, "recurrent": (False,) * layers} | family.configure(
        hf
    )
    require("sliding_window", 0, 0 not in own["windows"], "at least 1")
    require(
        "layer_types",
        "list",
        len(own["windows"]) == len(own["recurrent"]) == layers,
        f"one for each of {layers} layers",
    )
    return Config(
        fields=fields,
        open_matrix=open_matrix,
        vocab=hf.vocab_size,
        hidden=hf.hidden_size,
        intermediate=getattr(hf, "intermediate_size", 0),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        eps=hf.rms_norm_eps,
        tied=hf.tie_word_embeddings,
        dtype=hf.dtype if isinstance(hf.dtype, torch.dtype) else None,
        eos_ids=eos_ids or frozenset(),
        **_rope_fields(hf, head_dim, own.get("partial_rope", False)),
        **own,
    )


def _text_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """A multimodal checkpoint's text model, with the settings that it keeps outside."""
    model_type = fields.get("model_type")
    names = [family.nested_in or name for name, family in FAMILIES.items()]
    require("model_type", model_type, model_type in (*names, *FAMILIES), f"one of {', '.join(names)}")
    for name, family in FAMILIES.items():
        if model_type == family.nested_in:
            check_fields(fields)
            outer = {key: fields[key] for key in _OUTER_FIELDS if fields.get(key) is not None}
            text = {key: value for key, value in object_at(fields, "text_config").items() if value is not None}
            return (
                outer
                | text
                | {"model_type": name}
                | ({"tie_word_embeddings": True} if outer.get("tie_word_embeddings") else {})
            )
    return fields


def _rope_fields(hf: Any, head_dim: int, may_be_partial: bool) -> dict[str, Any]:
    """The frequencies are the angle per position of each pair of features, and the gain is a factor on cos and sin."""
    rope, context = hf.rope_parameters, hf.max_position_embeddings
    partial = rope.get("partial_rotary_factor")
    require("partial_rotary_factor", partial, partial in (None, 1) or may_be_partial, "1")
    rotary_dim = int(head_dim * (partial or 1))
    require(
        "partial_rotary_factor", partial, 0 < rotary_dim <= head_dim and rotary_dim % 2 == 0, "an even share of a head"
    )
    if rope["rope_type"] in ("linear", "yarn"):
        original = rope.get("original_max_position_embeddings") or context
        context = min(max(context, int(original * (rope.get("factor") or 1))), MAX_CONTEXT)
    if rope["rope_type"] == "default":
        frequencies, gain = (
            1.0 / float(rope["rope_theta"]) ** (torch.arange(0, rotary_dim, 2).float() / rotary_dim),
            1.0,
        )
    else:
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        frequencies, gain = ROPE_INIT_FUNCTIONS[rope["rope_type"]](hf)
    require("rope_parameters", rope, (frequencies * gain).isfinite().all(), "such as give finite angles")
    dynamic = rope["rope_type"] == "dynamic"
    return {"context": context, "dynamic_rope": dynamic, "rope_frequencies": frequencies, "rope_gain": float(gain)}
