"""Finds the files of a checkpoint's folder, and reads those in JSON."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

CONFIG_FILE, GENERATION_FILE = "config.json", "generation_config.json"
SINGLE_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
ADAPTER_CONFIG_FILE, ADAPTER_WEIGHT_FILES = "adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin")
TOKENIZER_FILES = ("tokenizer*", "vocab.json", "merges.txt", "*_tokens*.json", "chat_template.*", "*_chat_templates/*")
POOLING_FILES = ("modules.json", "*_Pooling/config.json", "config_sentence_transformers.json")

_WEIGHT_FILES = (SINGLE_FILE, INDEX_FILE, "pytorch_model.bin", "pytorch_model.bin.index.json")
_MAX_JSON_BYTES = 256 << 20  # The index of the largest mixtures has about a tenth of this.


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split())


@contextlib.contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Turns any error into a ValueError that names the file, since each reading library has exceptions of its own."""
    try:
        yield
    except Exception as error:
        raise ValueError(f"{path}: {one_line(error)}") from error


def read_json(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise missing_file(path.parent, path.name)
    if path.stat().st_size > _MAX_JSON_BYTES:
        raise ValueError(f"{path} is larger than the limit of {_MAX_JSON_BYTES >> 20} MiB")
    try:
        content = json.loads(path.read_bytes())  # From bytes, json copes with a BOM and with UTF-16.
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object, got a {type(content).__name__}")
    return content


def adapter_advice(folder: Path) -> str:
    """For a folder that has no config."""
    is_adapter = (folder / ADAPTER_CONFIG_FILE).exists() and not (folder / CONFIG_FILE).exists()
    return "; it holds an adapter, so load its base model and give this as `adapter`" * is_adapter


def missing_file(folder: Path, name: str) -> Exception:
    if files := sorted(folder.glob("*.gguf")):
        return ValueError(f"{folder} holds GGUF files; name one, such as {files[0]}")
    return FileNotFoundError(f"{folder} has no {name}{adapter_advice(folder)}")


def weight_candidates(folder: Path) -> tuple[str, ...]:
    """The files that may hold or index the weights. As in transformers, the first that exists is the one."""
    named = read_json(folder / CONFIG_FILE).get("transformers_weights")
    return _WEIGHT_FILES if named is None else (_in_own_folder(named, folder / CONFIG_FILE),)


def weight_map(index: Path) -> dict[str, str]:
    """The file of each tensor."""
    files = read_json(index).get("weight_map")
    if not isinstance(files, dict) or not files:
        raise ValueError(f"{index} has no weight_map")
    return {tensor: _in_own_folder(name, index) for tensor, name in files.items()}


def weight_files(folder: Path) -> tuple[list[str], dict[str, str]]:
    """Their names, and if there is an index, the file of each tensor."""
    candidates = weight_candidates(folder)
    for name in candidates:
        if (folder / name).is_file():
            files = weight_map(folder / name) if name.endswith(".json") else {}
            return sorted(set(files.values())) or [name], files
    raise missing_file(folder, candidates[0])


def _in_own_folder(name: Any, source: Path) -> str:
    if not isinstance(name, str) or Path(name).name != name or "\0" in name:
        raise ValueError(f"{source} must name files in its own folder, got {name!r:.80}")
    return name
