"""What the decoder needs from a checkpoint's config. transformers reads the file's dialects."""

import copy
import dataclasses
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fusedops.models.checkpoints import stored
from fusedops.models.checkpoints.fields import check_fields, eos_ids_of, size_of
from fusedops.models.checkpoints.files import CONFIG_FILE, GENERATION_FILE, blaming, read_json
from fusedops.models.checkpoints.settings import object_at, require
from fusedops.models.families import FAMILIES
from fusedops.models.families.family import DeltaSizes
from fusedops.models.rope import check_rope_fields, rope_of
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
    check_fields(fields, () if fields.get("layer_types") else family.layer_pattern)
    check_rope_fields(fields)
    open_matrix, eos_ids = stored.opener_for(object_at(fields, "quantization_config")), eos_ids_of(fields)
    hf = AutoConfig.for_model(**copy.deepcopy(fields))  # It changes the objects within.

    heads, layers = hf.num_attention_heads, hf.num_hidden_layers
    kv_heads, head_dim = hf.num_key_value_heads or heads, getattr(hf, "head_dim", None) or hf.hidden_size // heads
    require("head_dim", head_dim, head_dim % 2 == 0 and 0 < head_dim <= MAX_HEAD_DIM, f"even, up to {MAX_HEAD_DIM}")
    require("num_key_value_heads", kv_heads, heads % kv_heads == 0, f"a divisor of the {heads} attention heads")
    own = {"windows": (None,) * layers, "sparse": (False,) * layers, "recurrent": (False,) * layers} | family.configure(
        hf
    )
    require(
        "layer_types",
        "list",
        len(own["windows"]) == len(own["recurrent"]) == layers,
        f"one for each of {layers} layers",
    )
    rope = rope_of(hf, head_dim, own.get("partial_rope", False))
    return Config(
        fields=fields,
        open_matrix=open_matrix,
        vocab=hf.vocab_size,
        hidden=hf.hidden_size,
        intermediate=0 if all(own["sparse"]) else size_of(hf, "intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        eps=hf.rms_norm_eps,
        tied=hf.tie_word_embeddings,
        dtype=hf.dtype if isinstance(hf.dtype, torch.dtype) else None,
        eos_ids=eos_ids or frozenset(),
        context=min(rope.context, _cached_tokens(hf, own["windows"]) or rope.context),
        rope_frequencies=rope.frequencies,
        rope_gain=rope.gain,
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


def _cached_tokens(hf: Any, windows: tuple[int | None, ...]) -> int | None:
    """transformers' cache obeys a sliding window even in a family whose attention does not, such as Llama. Its prefill
    and its decoding then disagree past that window, so the context ends there."""
    kinds = getattr(hf, "layer_types", None) or ["sliding_attention"] * len(windows)
    for kind in kinds if not hasattr(type(hf), "layer_types") else ():
        require("layer type", kind, kind in ("full_attention", "sliding_attention"), "full or sliding attention")
    is_unmatched = any(kind == "sliding_attention" and not window for kind, window in zip(kinds, windows, strict=False))
    return size_of(hf, "sliding_window") if is_unmatched and getattr(hf, "sliding_window", None) else None
