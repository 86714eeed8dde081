"""Picks one model from among the GGUF files of a folder or a repository."""

import re
from collections.abc import Iterable, Sequence
from pathlib import PurePosixPath

from fusedops.checkpoints.gguf.header import SHARD

# Vision towers, draft models and importance matrices lie beside a model, and may have its tag in their names.
_COMPANIONS = re.compile(r"(?i:mmproj)|mtp-|dflash-|eagle3-|dspark-|(?i:imatrix)[^-]*$")


def _can_be_opened(name: str) -> bool:
    shard = SHARD.search(name)
    return name.lower().endswith(".gguf") and (not shard or int(shard[1]) == 1)


def models_among(names: Iterable[str]) -> list[str]:
    """Leaves out later shards and a model's companions, and keeps the order."""
    return [name for name in names if _can_be_opened(name) and not _COMPANIONS.search(PurePosixPath(name).name)]


def chosen(names: Sequence[str], tag: str, source: str) -> str:
    """`tag` is a file's name, or a part of one such as `Q4_K_M`, in any case.

    Where several files have the tag, this takes the first that the hub lists, as llama.cpp's `-hf` does.
    """
    if tag in names and _can_be_opened(tag):
        return tag
    models, escaped = models_among(names), re.escape(tag)
    of_llama_cpp = [name for name in models if "imatrix" not in PurePosixPath(name).name]
    # The second search finds what llama.cpp's does not, such as `model_Q4_0.gguf` and the end of a file's name.
    for candidates, pattern in ((of_llama_cpp, rf"(^|[-./]){escaped}[.-]"), (models, rf"(^|[-._/]){escaped}([.-]|$)")):
        for name in candidates if tag else ():
            if re.search(pattern, name, re.IGNORECASE):
                return name
    raise ValueError(f"{source} matches no GGUF file; to choose from: {', '.join(models) or 'none':.2000}")
