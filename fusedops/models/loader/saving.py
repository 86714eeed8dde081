"""Saves a loaded model as a checkpoint, with its config and its tokenizer."""

import itertools
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from fusedops.checkpoints import files, hub
from fusedops.checkpoints.packing import Place
from fusedops.checkpoints.pooling import Pooling
from fusedops.checkpoints.writing.layers import LayerWriter, Stack
from fusedops.checkpoints.writing.shards import as_os_error, write_json, write_shards
from fusedops.checkpoints.writing.staging import staged
from fusedops.models.architecture import EMBEDDING, HEAD
from fusedops.models.decoder import Decoder
from fusedops.models.loader.config import Config
from fusedops.models.loader.tokenizer_files import has_tokenizer, load_tokenizer
from fusedops.weights.formats import GGUF_FORMATS

_OUTDATED_FIELDS = ("quantization_config", "torch_dtype", "transformers_weights")


class Origin(NamedTuple):
    """What a loaded model remembers of its checkpoint, so that it can be saved as one."""

    config: Config
    generation_config: dict[str, Any] | None
    folder: Path  # The tokenizer's files are too large to hold, so they are read from here again.
    had_tokenizer: bool
    repository: str | None  # The model's id on the hub, from which those files may still have to be downloaded.
    places: list[Place]
    stacks: list[Stack]
    vectors: dict[str, Tensor]  # The norms and biases as they were stored, on the CPU.
    pooling: Pooling
    has_head: bool

    def require_head(self) -> None:
        if not self.has_head:
            raise ValueError("this checkpoint has no head, so it can only embed")


def save(decoder: Decoder, origin: Origin, folder: Path, *, with_tokenizer: bool) -> None:
    if decoder.ranks.count > 1:
        raise ValueError("save: each rank holds only its share of the model; load it without process_group")
    if not all(place.is_in_order for place in origin.places):
        raise ValueError("save: compressed-tensors cannot hold this model's activation order (desc_act)")
    # Few loaders take a quantised embedding or head, and `quant` leaves a GGUF's small layers as they were.
    in_blocks = [place for place in origin.places if place.weight.quant in GGUF_FORMATS]
    in_float = {EMBEDDING, HEAD, *(place.layer for place in in_blocks if place.is_sensitive)}
    for place in in_blocks:
        if place.layer not in in_float:
            raise ValueError(f"save: compressed-tensors cannot hold GGUF's {place.weight.quant}; load it with quant")
    hf_tokenizer = _tokenizer_of(origin) if with_tokenizer else None
    layers = LayerWriter(origin.places, origin.stacks, decoder.dtype, in_float)
    with staged(folder) as stage:
        write_shards(stage, itertools.chain(layers.tensors(), [origin.vectors]))
        write_json(stage / files.CONFIG_FILE, _config(decoder, origin, layers.quantization_config(HEAD)))
        if origin.generation_config is not None:
            write_json(stage / files.GENERATION_FILE, origin.generation_config)
        origin.pooling.write(stage)
        if hf_tokenizer is not None:
            with as_os_error():
                hf_tokenizer.save_pretrained(stage)


def _tokenizer_of(origin: Origin) -> Any:
    """It is loaded and saved again rather than copied, since what its files mean depends on the config beside them."""
    if origin.repository is not None:
        hub.download(origin.repository, files.TOKENIZER_FILES, origin.folder.name)  # It is named after its commit.
    if has_tokenizer(origin.folder):
        return load_tokenizer(origin.folder)
    if origin.had_tokenizer:
        raise FileNotFoundError(f"save: the tokenizer in {origin.folder} is gone; pass tokenizer=False to do without")
    return None


def _config(decoder: Decoder, origin: Origin, quantization: dict[str, Any] | None) -> dict[str, Any]:
    fields = {name: value for name, value in origin.config.fields.items() if name not in _OUTDATED_FIELDS}
    fields["architectures"] = [origin.config.family.class_name]
    fields["dtype"] = str(decoder.dtype).removeprefix("torch.")
    fields["tie_word_embeddings"] = origin.has_head and decoder.head.weight is decoder.embedding
    return fields if quantization is None else fields | {"quantization_config": quantization}
