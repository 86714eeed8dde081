"""Sample texts as token ids, all of one length: from a file, or written by the model itself."""

import random
from pathlib import Path
from typing import Any

from fusedops.models.model import Model

MAX_CHARACTERS = 1 << 22  # Read from a file. That is far more than the samples need.
_COMMON_TOKENS = 20_000  # Tokenizers number their commonest words first.


def written_by(model: Model, tokenizer: Any, count: int, length: int, seed: int) -> list[list[int]]:
    """Each goes on from one random token, past any EOS."""
    from tqdm import tqdm

    rng, start = random.Random(seed), _start_of_text(tokenizer)
    prompts = [[*start, rng.randrange(min(model.vocab_size, _COMMON_TOKENS))] for _ in range(count)]
    new_tokens, eos_ids = max(min(length, model.context_length) - len(prompts[0]), 0), model.eos_token_ids
    model.eos_token_ids = frozenset()
    with tqdm(total=count * new_tokens, desc="writing sample text", unit="token", leave=False) as bar:
        answers = model.generate(prompts, new_tokens, temperature=1.0, seed=seed, on_token=lambda *_: bar.update())
    model.eos_token_ids = eos_ids
    return [prompt + answer for prompt, answer in zip(prompts, answers, strict=True)]


def from_file(path: Path, tokenizer: Any, count: int, length: int) -> list[list[int]]:
    """Up to `count`, spread evenly over the text."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_CHARACTERS)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    ids, start = tokenizer.encode(text, add_special_tokens=False, verbose=False), _start_of_text(tokenizer)
    if not (count := min(count, len(ids) // length)):
        raise ValueError(f"{path} has {len(ids)} tokens, and calibration needs at least {length}")
    return [
        [*start, *ids[first : first + length - len(start)]]
        for first in range(0, len(ids) // count * count, len(ids) // count)
    ]


def _start_of_text(tokenizer: Any) -> list[int]:
    return [] if tokenizer is None else [token for token in tokenizer.encode("") if token == tokenizer.bos_token_id][:1]
