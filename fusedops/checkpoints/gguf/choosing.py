"""Picks one model from among the GGUF files of a folder or a repository."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from fusedops.checkpoints.gguf.header import SHARD


def models_among(names: Iterable[str]) -> list[str]:
    """Without later shards, vision towers and importance matrices."""

    def is_model(name: str) -> bool:
        shard, base = SHARD.search(name), PurePosixPath(name).name.lower()
        return (
            base.endswith(".gguf") and not re.search("mmproj|imatrix[^-]*$", base) and (not shard or int(shard[1]) == 1)
        )

    return sorted(filter(is_model, names))


def chosen(names: Iterable[str], tag: str, source: str) -> str:
    """`tag` is a file's name, or how it ends, in any case. Of `Q4_0` and `UD-Q4_0`, the tag `Q4_0` means the first."""
    models, ending = models_among(names), re.compile(rf"(^|[-._/]){re.escape(tag)}(\.gguf)?$", re.IGNORECASE)
    matching = [name for name in models if ending.search(name) or ending.search(SHARD.sub("", name))]
    if len(matching) > 1:
        matching = [
            name for name in matching if not re.search(rf"UD-{re.escape(tag)}", name, re.IGNORECASE)
        ] or matching
    if len(matching) != 1:
        choices = ", ".join(matching or models) or "none"
        raise ValueError(
            f"{source} must match one GGUF file, and matches {len(matching)}; to choose from: {choices:.2000}"
        )
    return matching[0]
