"""Writes tensors as safetensors files, with an index if there are several."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from fusedops.checkpoints import files

_SHARD_BYTES = 2 << 30  # One shard is in memory at a time.


@contextlib.contextmanager
def as_os_error() -> Iterator[None]:
    """safetensors and tokenizers report a full disk with exceptions of their own."""
    try:
        yield
    except Exception as error:
        raise OSError(f"cannot write the checkpoint: {files.one_line(error)}") from error


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def write_shards(folder: Path, layers: Iterator[dict[str, Tensor]]) -> None:
    written: list[list[str]] = []
    shard: dict[str, Tensor] = {}
    size = total = 0

    def write() -> None:
        with as_os_error():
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
        write_json(folder / files.INDEX_FILE, {"metadata": {"total_size": total}, "weight_map": weight_map})
