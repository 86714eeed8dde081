"""Turns a folder or a hub id into a local folder."""

import contextlib
import glob
import importlib.util
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from fusedops.checkpoints import files
from fusedops.checkpoints.files import CONFIG_FILE, GENERATION_FILE, GGUF_REFUSAL, one_line

_ADAPTER_FILES = (files.ADAPTER_CONFIG_FILE, *files.ADAPTER_WEIGHT_FILES)

Source = str | os.PathLike[str]


def require_models_extra() -> None:
    for module in ("transformers", "huggingface_hub", "tqdm", "psutil", "llguidance", "pydantic"):
        if importlib.util.find_spec(module) is None:
            raise ImportError(f"fusedops.models needs {module}: install fusedops with its [models] extra")


def fetch(source: Source, revision: str | None, *, tokenizer: bool, check_config: Callable[[Path], object]) -> Path:
    """The folder `source`, or the hub model of that name with its configs, weights and perhaps tokenizer downloaded.

    `check_config` gets the folder once the configs are there, so that it can refuse a model before gigabytes follow.
    """
    if (folder := local_folder(source, revision)) is not None:
        return folder
    repository = str(source)
    folder = download(
        repository,
        [CONFIG_FILE, GENERATION_FILE, *files.POOLING_FILES, *(files.TOKENIZER_FILES if tokenizer else ())],
        revision,
    )
    if (folder / CONFIG_FILE).exists():
        check_config(folder)
        for name in files.weight_candidates(folder):
            if (download(repository, [glob.escape(name)], revision) / name).exists():
                shards = [glob.escape(shard) for shard in files.weight_files(folder)[0]]
                return download(repository, [*shards, *_ADAPTER_FILES], revision)
    if _holds_gguf(repository, revision):
        raise ValueError(f"{repository}: {GGUF_REFUSAL}")
    if (folder / CONFIG_FILE).exists():
        raise FileNotFoundError(f"{repository} has no {files.SINGLE_FILE}")
    download(repository, [files.ADAPTER_CONFIG_FILE], revision)
    raise FileNotFoundError(f"{repository} has no {CONFIG_FILE}{files.adapter_advice(folder)}")


def resolve_adapter(source: Source) -> Path:
    return local_folder(source) or download(str(source), _ADAPTER_FILES, None)


def local_folder(source: Source, revision: str | None = None) -> Path | None:
    """None if `source` can only be an id on the hub."""
    require_models_extra()
    path = Path(source).expanduser()
    if path.is_dir():
        if revision is not None:
            raise ValueError(f"revision is for a model on the hub, but {source} is a folder")
        return path
    if path.suffix.lower() == ".gguf":
        raise ValueError(f"{source}: {GGUF_REFUSAL}")
    if path.exists():
        raise NotADirectoryError(f"{source} is a file; give the checkpoint's folder")
    if not isinstance(source, str) or source.startswith((".", "/", "~")) or source.count("/") > 1:
        raise FileNotFoundError(f"there is no folder {source}")
    return None


def download(repository: str, patterns: Sequence[str], revision: str | None) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

    try:
        return Path(snapshot_download(repository, revision=revision, allow_patterns=list(patterns)))
    except Exception as error:  # The hub's client raises its HTTP library's own types as well as OSError.
        # For a gated or private repository, the hub's own error says how to get access.
        advice = next(
            (e for e in (error, error.__cause__) if isinstance(e, (GatedRepoError, RepositoryNotFoundError))), None
        )
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        if advice is not None:
            cause = f"{one_line(advice)} To log in, run `hf auth login` or set HF_TOKEN"
        raise OSError(f"{repository} is not a folder, and the hub did not serve it ({cause})") from error


def _holds_gguf(repository: str, revision: str | None) -> bool:
    from huggingface_hub import list_repo_files

    with contextlib.suppress(Exception):  # This only chooses the words of an error.
        return any(name.endswith(".gguf") for name in list_repo_files(repository, revision=revision))
    return "gguf" in repository.lower()
