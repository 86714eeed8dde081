"""Finds and checks all of a checkpoint, whether it is a folder or a GGUF, before any weight is read."""

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fusedops.checkpoints import hub
from fusedops.checkpoints.adapter import apply_adapter
from fusedops.checkpoints.checkpoint import Checkpoint
from fusedops.checkpoints.files import ADAPTER_CONFIG_FILE, GENERATION_FILE, blaming, read_json
from fusedops.checkpoints.gguf.header import is_gguf, read_header
from fusedops.checkpoints.gguf.tensors import GgufTensors, open_matrix
from fusedops.checkpoints.pooling import Pooling
from fusedops.dtypes import FLOAT_DTYPES
from fusedops.models.architecture import FINAL_NORM, HEAD, Architecture
from fusedops.models.layers.parallel import Ranks
from fusedops.models.loader import gguf_config, gguf_names
from fusedops.models.loader.checkpoint_source import CheckpointSource
from fusedops.models.loader.config import Config, read_config
from fusedops.models.loader.finding import resolve
from fusedops.models.loader.inventory import Inventory
from fusedops.models.loader.saving import Origin
from fusedops.models.loader.tokenizer_files import has_tokenizer


class Opened(NamedTuple):
    folder: Path
    repository: str | None  # See `Origin`.
    config: Config
    architecture: Architecture
    checkpoint: Checkpoint
    dtype: torch.dtype
    pooling: Pooling
    has_head: bool

    def origin(self, reader: CheckpointSource) -> Origin:
        """For the model that `reader` has loaded."""
        return Origin(
            config=self.config,
            generation_config=read_generation_config(self.folder),
            folder=self.folder.absolute(),
            had_tokenizer=has_tokenizer(self.folder),
            repository=self.repository,
            places=reader.packer.places,
            stacks=reader.stacks,
            vectors=reader.vectors,
            pooling=self.pooling,
            has_head=self.has_head,
        )


def open_model(
    source: hub.Source, revision: str | None, ranks: Ranks, dtype: torch.dtype | None, adapter: hub.Source | None = None
) -> Opened:
    """Raises for a tensor that is missing, malformed or unexpected."""
    folder = resolve(source, revision=revision)
    config, pooling = read_config(folder), _read_pooling(folder)
    checkpoint, architecture = open_checkpoint(folder, config), config.architecture
    # An embedding model may be published without its head. The embedding table then fills that place, unused.
    has_head = architecture.tied or checkpoint.has(f"{HEAD}.weight") or not pooling.is_declared
    architecture = architecture if has_head else dataclasses.replace(architecture, tied=True)
    architecture.load(Inventory(checkpoint.claim, ranks, checkpoint.tensors))
    checkpoint.refuse_unclaimed()
    if adapter is not None or (folder / ADAPTER_CONFIG_FILE).exists():
        apply_adapter(checkpoint, folder if adapter is None else hub.resolve_adapter(adapter))
    candidates = (dtype, config.dtype, checkpoint.tensors.dtype(f"{FINAL_NORM}.weight"), torch.float32)
    dtype = next(candidate for candidate in candidates if candidate in FLOAT_DTYPES and candidate is not None)
    repository = None if is_gguf(folder) or hub.local_folder(source) else str(source)
    return Opened(folder, repository, config, architecture, checkpoint, dtype, pooling, has_head)


def open_checkpoint(path: Path, config: Config) -> Checkpoint:
    if not is_gguf(path):
        return Checkpoint.of_folder(path, config.family.renames, config.open_matrix)
    header = read_header(path)
    with blaming(path):
        views = gguf_names.views_of(header, config.fields)
    return Checkpoint(GgufTensors(path, views), config.family.renames, open_matrix)


def read_generation_config(path: Path) -> dict[str, Any] | None:
    if is_gguf(path):
        return gguf_config.generation_fields(read_header(path)) or None
    return read_json(path / GENERATION_FILE) if (path / GENERATION_FILE).exists() else None


def _read_pooling(path: Path) -> Pooling:
    if not is_gguf(path):
        return Pooling.read(path)
    with blaming(path):
        return gguf_config.pooling_of(read_header(path))
