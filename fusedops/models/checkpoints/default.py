"""The model that the commands run when none is named."""

import sys
from pathlib import Path

from fusedops.models.checkpoints import hub

DEFAULT_MODEL = "Qwen/Qwen3-0.6B"
_SUBSTITUTE = "HuggingFaceTB/SmolLM2-135M-Instruct"


def default_checkpoint() -> Path:
    """The folder that `fusedops generate` uses when no model is named: Qwen3-0.6B, with its tokenizer.

    If the hub does not serve it, this says so on stderr and gives SmolLM2-135M-Instruct. Without either, it raises
    OSError.
    """
    try:
        return hub.resolve(DEFAULT_MODEL, tokenizer=True)
    except OSError as refusal:
        try:
            folder = hub.resolve(_SUBSTITUTE, tokenizer=True)
        except OSError:
            raise OSError(f"{refusal}; name a model that is on this machine") from refusal
        print(f"fusedops: {refusal}; using {_SUBSTITUTE}", file=sys.stderr)
        return folder
