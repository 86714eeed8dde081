"""The settings of sampling: their ranges, and how a caller's combine with the defaults."""

import numbers
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

MAX_LOGPROBS = 20
MAX_LOGIT_BIASES = 1024


class Settings(NamedTuple):
    """The filters apply in the order of these fields, after the penalties, as in transformers."""

    temperature: float = 0.0
    top_k: int = 0  # 0 keeps all tokens.
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0

    @property
    def penalises(self) -> bool:
        return self.repetition_penalty != 1 or self.presence_penalty != 0 or self.frequency_penalty != 0


# For each setting that a caller can give: its type, its range, and those two in words.
_RULES: dict[str, tuple[type, Callable[[Any], bool], str]] = {
    "temperature": (float, lambda x: 0 <= x <= sys.float_info.max, "at least 0 and finite"),
    "top_k": (int, lambda x: x >= 1, "an integer of at least 1"),
    "top_p": (float, lambda x: 0 < x <= 1, "above 0 and at most 1"),
    "min_p": (float, lambda x: 0 <= x <= 1, "from 0 to 1"),
    "repetition_penalty": (float, lambda x: 1e-6 <= x <= 1e6, "from 1e-6 to 1e6"),
    "presence_penalty": (float, lambda x: abs(x) <= 1e6, "from -1e6 to 1e6"),
    "frequency_penalty": (float, lambda x: abs(x) <= 1e6, "from -1e6 to 1e6"),
    "logit_bias": (float, lambda x: abs(x) <= 100, "from -100 to 100"),
    "min_tokens": (int, lambda x: x >= 0, "an integer of at least 0"),
    "max_tokens": (int, lambda x: x >= 0, "an integer of at least 0"),
    "max_new_tokens": (int, lambda x: x >= 0, "an integer of at least 0"),
    "seed": (int, lambda x: 0 <= x < 2**64, "an integer from 0 to 2**64 - 1"),
    "logprobs": (int, lambda x: 0 <= x <= MAX_LOGPROBS, f"an integer from 0 to {MAX_LOGPROBS}"),
    "prompt_logprobs": (int, lambda x: 0 <= x <= MAX_LOGPROBS, f"an integer from 0 to {MAX_LOGPROBS}"),
}


def checked_setting(name: str, value: Any) -> Any:
    """Returns the value as Python's own int or float. None stands for a setting that was not given."""
    kind, is_in_range, expected = _RULES[name]
    if value is None:
        return None
    number = as_integer(value) if kind is int else value if isinstance(value, numbers.Real) else None
    if number is None or isinstance(value, bool) or not is_in_range(number):
        raise ValueError(f"{name} must be {expected}, got {value!r:.80}")
    return kind(number)


def as_integer(value: Any) -> int | None:
    """NumPy's integers would overflow in sums. A table with gaps writes its integers as floats, such as 2.0."""
    if isinstance(value, numbers.Integral):
        return int(value)
    is_exact = isinstance(value, float | np.floating) and float(value).is_integer() and abs(float(value)) <= 2**53
    return int(value) if is_exact else None


def settled(defaults: Settings, **given: Any) -> Settings:
    """Puts the checked settings that are not None over the defaults. Asking for a filter is asking to sample."""
    given = {name: value for name, value in given.items() if value is not None}
    filters = given.get("top_k", 0) > 0 or given.get("top_p", 1) < 1 or given.get("min_p", 0) > 0
    if filters:
        given.setdefault("temperature", defaults.temperature or 1.0)
    settings = defaults._replace(**given)
    return settings._replace(top_k=max(settings.top_k, 0))


def fresh_seed() -> int:
    """From torch's global generator, so that `torch.manual_seed` makes a program repeatable."""
    return int(torch.randint(2**63 - 1, (), device="cpu"))
