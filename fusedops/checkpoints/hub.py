"""Turns a folder or a hub id into a local folder, and a file or `owner/repo:TYPE` into a local GGUF."""

import contextlib
import glob
import importlib.util
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from fusedops.checkpoints import files
from fusedops.checkpoints.files import CONFIG_FILE, GENERATION_FILE, one_line
from fusedops.checkpoints.gguf import choosing
from fusedops.checkpoints.gguf.header import SHARD, is_gguf

_ADAPTER_FILES = (files.ADAPTER_CONFIG_FILE, *files.ADAPTER_WEIGHT_FILES)

Source = str | os.PathLike[str]


def require_models_extra() -> None:
    for module in ("transformers", "huggingface_hub", "tqdm", "psutil", "gguf", "llguidance", "pydantic"):
        if importlib.util.find_spec(module) is None:
            raise ImportError(f"fusedops.models needs {module}: install fusedops with its [models] extra")


def fetch(source: Source, revision: str | None, *, tokenizer: bool, check_config: Callable[[Path], object]) -> Path:
    """The folder `source`, or the hub model of that name with its configs, weights and perhaps tokenizer downloaded.

    `check_config` gets the folder once the configs are there, so that it can refuse a model before gigabytes follow.
    """
    if (folder := local_folder(source, revision)) is not None:
        return folder
    repository, has_tag, tag = str(source).partition(":")
    if has_tag:
        return _fetch_gguf(repository, tag, revision)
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
    with contextlib.suppress(OSError):  # This only chooses the words of an error.
        if models := choosing.models_among(_files_of(repository, revision)):
            raise ValueError(f"{repository} holds GGUF files; name one, as in {repository}:{models[0]}")
    if (folder / CONFIG_FILE).exists():
        raise FileNotFoundError(f"{repository} has no {files.SINGLE_FILE}")
    download(repository, [files.ADAPTER_CONFIG_FILE], revision)
    raise FileNotFoundError(f"{repository} has no {CONFIG_FILE}{files.adapter_advice(folder)}")


def _fetch_gguf(repository: str, tag: str, revision: str | None) -> Path:
    name = choosing.chosen(_files_of(repository, revision), tag, f"{repository}:{tag}")
    return download(repository, [SHARD.sub(r"-?????-of-\2", glob.escape(name))], revision) / name


def resolve_adapter(source: Source) -> Path:
    folder = local_folder(source) or download(str(source), _ADAPTER_FILES, None)
    if is_gguf(folder):
        raise ValueError(f"adapter {source} is a GGUF file; give the folder that PEFT saved")
    return folder


def local_folder(source: Source, revision: str | None = None) -> Path | None:
    """The folder or the GGUF file. None if `source` can only be an id on the hub."""
    require_models_extra()
    path = Path(source).expanduser()
    if path.is_dir() or (is_gguf(path) and path.exists()):
        if revision is not None:
            raise ValueError(f"revision is for a model on the hub, but {source} is on this machine")
        return path
    if is_gguf(path) and ":" not in str(source):
        raise FileNotFoundError(f"there is no file {source}")
    if path.exists():
        raise NotADirectoryError(f"{source} is a file, and not a GGUF; give the checkpoint's folder")
    if not isinstance(source, str) or source.startswith((".", "/", "~")) or source.partition(":")[0].count("/") > 1:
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


def _files_of(repository: str, revision: str | None) -> list[str]:
    """If the hub cannot be reached, those that have been downloaded."""
    from huggingface_hub import list_repo_files

    with contextlib.suppress(Exception):  # `download` then says why, unless it has the files already.
        return list_repo_files(repository, revision=revision)
    folder = download(repository, [], revision)  # Offline, asking for any file that it lacks is an error.
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*"))
