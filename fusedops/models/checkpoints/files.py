"""Reads the JSON files of a checkpoint's folder."""

import json
from pathlib import Path
from typing import Any

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split())


def read_json(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise FileNotFoundError(f"{path.parent} has no {path.name}")
    try:
        content = json.loads(path.read_bytes())  # From bytes, json copes with a BOM and with UTF-16.
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object, got a {type(content).__name__}")
    return content


def shard_names(folder: Path) -> list[str]:
    """The weight files of a checkpoint: those that its index names, if it has one."""
    index = folder / INDEX_FILE
    if not index.exists():
        return [SINGLE_FILE]
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise ValueError(f"{index} has no weight_map")
    for name in weight_map.values():
        if not isinstance(name, str) or Path(name).name != name:
            raise ValueError(f"{index} must name files in its own folder, got {name!r}")
    return sorted(set(weight_map.values()))
