"""Finds the folder of a model: one that is named, or the one that the commands run when none is."""

import sys
from pathlib import Path

from fusedops.checkpoints import hub
from fusedops.models.loader.config import read_config

DEFAULT_MODEL = "Qwen/Qwen3-0.6B"
_SUBSTITUTE = "HuggingFaceTB/SmolLM2-135M-Instruct"


def resolve(source: hub.Source, revision: str | None = None, *, tokenizer: bool = False) -> Path:
    """Downloads a model from the hub, unless `source` is a folder or its config is one that `load` would refuse."""
    return hub.fetch(source, revision, tokenizer=tokenizer, check_config=read_config)


def default_checkpoint() -> Path:
    """The folder that `fusedops generate` uses when no model is named: Qwen3-0.6B, with its tokenizer.

    If the hub does not serve it, this says so on stderr and gives SmolLM2-135M-Instruct. Without either, it raises
    OSError.
    """
    try:
        return resolve(DEFAULT_MODEL, tokenizer=True)
    except OSError as refusal:
        try:
            folder = resolve(_SUBSTITUTE, tokenizer=True)
        except OSError:
            raise OSError(f"{refusal}; name a model that is on this machine") from refusal
        print(f"fusedops: {refusal}; using {_SUBSTITUTE}", file=sys.stderr)
        return folder
