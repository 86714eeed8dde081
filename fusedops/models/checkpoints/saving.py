"""Writes a loaded model as a checkpoint that transformers and vLLM load: quantised layers in compressed-tensors."""

import collections
import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from fusedops.models.checkpoints import files, hub, names
from fusedops.models.checkpoints.origin import Origin, Place
from fusedops.models.checkpoints.staging import staged
from fusedops.models.checkpoints.tokenizer_files import has_tokenizer, load_tokenizer
from fusedops.models.checkpoints.writer import Scheme, quantization_config, stored_tensors
from fusedops.models.decoder import Decoder
from fusedops.models.families import FAMILIES
from fusedops.weights.formats import WeightRows, joined

_SHARD_BYTES = 2 << 30  # One shard is in memory at a time.
_FLOAT_ROWS = 4096  # Widened to fp32 at a time.


def save(decoder: Decoder, origin: Origin, folder: Path, *, with_tokenizer: bool) -> None:
    if decoder.ranks.count > 1:
        raise ValueError("save: each rank holds only its share of the model; load it without process_group")
    if not all(place.is_in_order for place in origin.places):
        raise ValueError("save: compressed-tensors cannot hold this model's activation order (desc_act)")
    hf_tokenizer = _tokenizer_of(origin) if with_tokenizer else None
    with staged(folder) as stage:
        schemes: dict[str, Scheme | None] = {}
        _write_shards(stage, _tensors(decoder, origin, schemes))
        _write_json(stage / files.CONFIG_FILE, _config(decoder, schemes))
        if origin.generation_config is not None:
            _write_json(stage / files.GENERATION_FILE, origin.generation_config)
        if hf_tokenizer is not None:
            with _as_os_error():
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


@contextlib.contextmanager
def _as_os_error() -> Iterator[None]:
    """safetensors and tokenizers report a full disk with exceptions of their own."""
    try:
        yield
    except Exception as error:
        raise OSError(f"cannot write the checkpoint: {files.one_line(error)}") from error


def _tensors(decoder: Decoder, origin: Origin, schemes: dict[str, Scheme | None]) -> Iterator[dict[str, Tensor]]:
    """Those of one layer at a time. Each layer's scheme goes into `schemes`, or None if it stays in float."""
    by_layer = collections.defaultdict(list)
    for place in origin.places:
        by_layer[place.layer].append(place)
    schemes[names.HEAD] = None
    for layer, places in by_layer.items():
        places.sort(key=lambda place: place.first_row)
        # Few loaders take a quantised embedding or head.
        if places[0].weight.quant is None or layer in (names.EMBEDDING, names.HEAD):
            spans = (
                (place, place.rows[i : i + _FLOAT_ROWS])
                for place in places
                for i in range(0, len(place.rows), _FLOAT_ROWS)
            )
            schemes[layer] = None
            yield {f"{layer}.weight": torch.cat([_rows(*span).real().to(decoder.dtype) for span in spans])}
        else:
            schemes[layer], tensors = stored_tensors(
                joined([_rows(place, place.rows) for place in places]), decoder.dtype
            )
            yield {f"{layer}.{name}": tensor.contiguous() for name, tensor in tensors.items()}
    del schemes[names.EMBEDDING]  # It is no linear layer.
    yield origin.vectors


def _rows(place: Place, rows: range) -> WeightRows:
    ids = torch.arange(rows.start, rows.stop, device=place.weight.device)
    return place.weight._unpacked(ids, place.expert).to("cpu")


def _write_shards(folder: Path, layers: Iterator[dict[str, Tensor]]) -> None:
    written: list[list[str]] = []
    shard: dict[str, Tensor] = {}
    size = total = 0

    def write() -> None:
        with _as_os_error():
            save_file(shard, folder / str(len(written)), {"format": "pt"})
        written.append(list(shard))
        shard.clear()

    for tensors in layers:
        added = sum(tensor.nbytes for tensor in tensors.values())
        if shard and size + added > _SHARD_BYTES:
            write()
            size = 0
        shard |= tensors
        size, total = size + added, total + added
    write()

    count = len(written)
    shards = [f"model-{i + 1:05}-of-{count:05}.safetensors" for i in range(count)] if count > 1 else [files.SINGLE_FILE]
    for index, name in enumerate(shards):
        # safetensors makes files that only their owner can read.
        (folder / str(index)).rename(folder / name).chmod(folder.stat().st_mode & 0o666)
    if count > 1:
        weight_map = {tensor: name for name, tensors in zip(shards, written, strict=True) for tensor in tensors}
        _write_json(folder / files.INDEX_FILE, {"metadata": {"total_size": total}, "weight_map": weight_map})


def _config(decoder: Decoder, schemes: dict[str, Scheme | None]) -> dict[str, Any]:
    outdated = ("quantization_config", "torch_dtype", "transformers_weights")
    fields = {name: value for name, value in decoder.config.fields.items() if name not in outdated}
    fields["architectures"] = [FAMILIES[fields["model_type"]].architecture]
    fields["dtype"] = str(decoder.dtype).removeprefix("torch.")
    fields["tie_word_embeddings"] = decoder.head.weight is decoder.embedding
    return fields | ({"quantization_config": quantization_config(schemes)} if any(schemes.values()) else {})


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")
