"""Reads a checkpoint's config. transformers settles the file's dialects, and the family describes the model."""

import copy
import dataclasses
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from fusedops.checkpoints import stored
from fusedops.checkpoints.files import CONFIG_FILE, GENERATION_FILE, blaming, read_json
from fusedops.checkpoints.gguf.header import is_gguf, read_header
from fusedops.checkpoints.settings import object_at, require
from fusedops.models.architecture import Architecture
from fusedops.models.families import FAMILIES
from fusedops.models.families.family import Family
from fusedops.models.families.fields import check_fields, eos_ids_of, size_of
from fusedops.models.families.rope_settings import LAYER_TYPES, check_rope_fields
from fusedops.models.loader import gguf_config

# Trainers and wrappers rename the class, so `architectures` is read only to refuse models that have another head.
_OTHER_HEADS = re.compile("For(SequenceClassification|TokenClassification|QuestionAnswering)")
_OUTER_FIELDS = ("quantization_config", "tie_word_embeddings", "dtype", "torch_dtype", "eos_token_id")
# As in transformers, the outer config decides where an answer ends and how the weights are stored. The head is tied
# if either config says so.
_OUTER_WINS = ("eos_token_id", "quantization_config", "tie_word_embeddings")


@dataclass(frozen=True)
class Config:
    fields: dict[str, Any]  # The file's own, or those of its text_config.
    architecture: Architecture
    open_matrix: stored.Opener  # The file's quantization_config chooses this reader.
    dtype: torch.dtype | None
    eos_ids: frozenset[int]
    context: int  # The number of positions that the model was made for.

    @property
    def family(self) -> Family:
        return FAMILIES[self.fields["model_type"]]


def read_config(folder: Path) -> Config:
    """Here and elsewhere, a GGUF file may stand in the place of the folder."""
    if is_gguf(folder):
        header = read_header(folder)
        with blaming(folder):
            return parse_config(gguf_config.config_fields(header))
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
    require("architectures", architectures, not _OTHER_HEADS.search(str(architectures)), family.class_name)
    pattern = () if fields.get("layer_types") else family.layer_pattern
    check_fields(fields, family.honoured + family.harmless, pattern)
    check_rope_fields(fields)
    open_matrix, eos_ids = stored.opener_for(object_at(fields, "quantization_config")), eos_ids_of(fields)
    hf = AutoConfig.for_model(**copy.deepcopy(fields))  # It changes the objects within.

    architecture = family.describe(hf)
    return Config(
        fields=fields,
        architecture=architecture,
        open_matrix=open_matrix,
        dtype=hf.dtype if isinstance(hf.dtype, torch.dtype) else None,
        eos_ids=eos_ids or frozenset(),
        context=_context(hf, architecture),
    )


def _text_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """A multimodal checkpoint's text model, with the settings that it keeps outside."""
    model_type = fields.get("model_type")
    names = [family.nested_in or name for name, family in FAMILIES.items()]
    require("model_type", model_type, model_type in (*names, *FAMILIES), f"one of {', '.join(names)}")
    for name, family in FAMILIES.items():
        if model_type == family.nested_in:
            check_fields(fields, family.harmless)
            outer = {key: fields[key] for key in _OUTER_FIELDS if fields.get(key) is not None}
            text = {key: value for key, value in object_at(fields, "text_config").items() if value is not None}
            decisive = {key: value for key, value in outer.items() if key in _OUTER_WINS and value is not False}
            return outer | text | decisive | {"model_type": name}
    return fields


def _context(hf: Any, architecture: Architecture) -> int:
    """transformers' cache obeys a sliding window even in a family whose attention does not, such as Llama. Its prefill
    and its decoding then disagree past that window, so the context ends there."""
    context = min((each.rope.context for each in architecture.attentions), default=hf.max_position_embeddings)
    kinds = getattr(hf, "layer_types", None) or ["sliding_attention"] * len(architecture.blocks)
    for kind in kinds if not hasattr(type(hf), "layer_types") else ():
        require("layer type", kind, kind in LAYER_TYPES, " or ".join(LAYER_TYPES))
    windows = (getattr(block.attention, "window", None) for block in architecture.blocks)
    is_unmatched = any(kind == "sliding_attention" and not window for kind, window in zip(kinds, windows, strict=False))
    return (
        min(context, size_of(hf, "sliding_window")) if is_unmatched and getattr(hf, "sliding_window", None) else context
    )
