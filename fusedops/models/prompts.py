"""Checks the prompts that a caller passes."""

import operator
from collections.abc import Sequence
from typing import Any

Prompts = Sequence[Sequence[int]]


def refuse_unordered(name: str, given: Any) -> None:
    """Python would iterate over a dict's keys, a table's column names or the values of bytes without complaint."""
    has_keys = hasattr(given, "keys") and not hasattr(given, "tolist")
    if has_keys or isinstance(given, bytes | bytearray | set | frozenset):
        advice = '; of a tokenizer\'s result, pass ["input_ids"]' if has_keys and "input_ids" in given else ""
        raise TypeError(f"{name} cannot be a {type(given).__name__}{advice}")


def checked_prompts(prompts: Prompts, vocab: int) -> list[list[int]]:
    refuse_unordered("prompts", prompts)
    checked = []
    try:
        for prompt in prompts:
            refuse_unordered("a prompt", prompt)
            checked.append([operator.index(token) for token in prompt])
    except TypeError as error:
        raise ValueError(f"prompts must be lists of integer token ids, such as [[1, 2, 3]]: {error}") from error
    if not checked:
        raise ValueError("prompts must hold at least one prompt, got none")
    for row, prompt in enumerate(checked):
        if not prompt:
            raise ValueError(f"prompt {row} is empty")
        for token in (min(prompt), max(prompt)):
            if not 0 <= token < vocab:
                raise ValueError(f"token id {token} in row {row} is out of range 0 to {vocab - 1}")
    return checked
