"""The model that the scripts run when none is named."""

import atexit
import shutil
import string
import sys
import tempfile
from pathlib import Path

from fusedops.models.checkpoints import hub, seeded

_PREFERRED = "Qwen/Qwen3-0.6B"
_SUBSTITUTE = "HuggingFaceTB/SmolLM2-135M-Instruct"


def default_checkpoint() -> Path:
    """A folder with Qwen3-0.6B and its tokenizer.

    If the hub does not serve it, this says so on stderr and gives SmolLM2-135M-Instruct, or failing that a
    small Qwen3 with random weights.
    """
    fallbacks = {_PREFERRED: _SUBSTITUTE, _SUBSTITUTE: "a small Qwen3 with RANDOM weights, whose output is noise"}
    for repository, fallback in fallbacks.items():
        try:
            return hub.resolve(repository, tokenizer=True)
        except OSError as error:
            print(f"fusedops: {error}; using {fallback}", file=sys.stderr)

    folder = Path(tempfile.mkdtemp(prefix="fusedops-random-qwen3-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    letters = " " + string.ascii_letters + string.digits + string.punctuation
    sizes = {"vocab_size": len(letters), "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 4}
    seeded.write_seeded_checkpoint(folder, seeded.QWEN3_0_6B | sizes)
    seeded.write_letter_tokenizer(folder, letters)
    return folder
