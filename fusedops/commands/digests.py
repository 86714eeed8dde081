"""What an answer of `fusedops batch` came from, so that `--resume` never joins the answers of two different jobs."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fusedops.checkpoints import files
from fusedops.checkpoints.gguf.header import is_gguf, read_header

_BLOCK_BYTES = 1 << 20


def digest_of(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def settings_digest(folder: Path, adapter: Path | None, flags: Mapping[str, Any]) -> str:
    """The model counts by its files' contents, so it may be moved, but not trained further in place."""
    patterns = (files.CONFIG_FILE, files.GENERATION_FILE, files.ADAPTER_CONFIG_FILE, *files.ADAPTER_WEIGHT_FILES)
    paths = {
        path for pattern in (*patterns, *files.POOLING_FILES, *files.TOKENIZER_FILES) for path in folder.glob(pattern)
    }
    weights = (
        read_header(folder).paths if is_gguf(folder) else [folder / name for name in files.weight_files(folder)[0]]
    )
    adapters = [adapter / name for name in (files.ADAPTER_CONFIG_FILE, *files.ADAPTER_WEIGHT_FILES)] if adapter else []
    contents = hashlib.sha256()
    for path in filter(Path.is_file, [*sorted({*paths, *weights}), *adapters]):
        with path.open("rb") as file:
            while block := file.read(_BLOCK_BYTES):
                contents.update(block)
    return digest_of([contents.hexdigest(), flags])
