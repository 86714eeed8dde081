"""Turns a folder or a hub id into a local folder."""

import importlib.util
import os
from collections.abc import Sequence
from pathlib import Path

from fusedops.models.checkpoints.files import INDEX_FILE, shard_names
from fusedops.models.config import read_config

TOKENIZER_FILES = ("tokenizer*", "vocab.json", "merges.txt", "*_tokens*.json", "chat_template.*")


def require_models_extra() -> None:
    for module in ("transformers", "huggingface_hub", "tqdm", "psutil"):
        if importlib.util.find_spec(module) is None:
            raise ImportError(f"fusedops.models needs {module}: install fusedops with its [models] extra")


def resolve(source: str | os.PathLike[str], extra_files: Sequence[str] = (), revision: str | None = None) -> Path:
    """The folder `source`, or the hub model of that name with its config, weights and `extra_files` downloaded."""
    require_models_extra()
    path = Path(source).expanduser()
    if path.is_dir():
        if revision is not None:
            raise ValueError(f"revision is for a model on the hub, but {source} is a folder")
        return path
    if path.exists():
        raise NotADirectoryError(f"{source} is a file; give the checkpoint's folder")
    if not isinstance(source, str) or source.startswith((".", "/", "~")) or source.count("/") > 1:
        raise FileNotFoundError(f"there is no folder {source}")
    folder = _download(source, ["config.json", "generation_config.json", INDEX_FILE, *extra_files], revision)
    read_config(folder)  # Refuses an unsupported model before gigabytes of it are fetched.
    return _download(source, shard_names(folder), revision)


def _download(repository: str, files: list[str], revision: str | None) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(repository, revision=revision, allow_patterns=files))
    except Exception as error:  # The hub's client raises its HTTP library's own types as well as OSError.
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise OSError(f"{repository} is not a folder, and the hub did not serve it ({cause})") from error
