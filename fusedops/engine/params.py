"""What a caller asks for and gets back, and the checkpoint's own sampling settings."""

import numbers
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fusedops.models.checkpoints.files import read_json
from fusedops.models.sampling import Settings, check_settings

MAX_STOPS, MAX_STOP_CHARACTERS = 256, 4096

# The settings that a caller may leave to the checkpoint.
_OPTIONAL = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


@dataclass(frozen=True)
class SamplingParams:
    """How to continue one prompt. A setting left None comes from the checkpoint's `generation_config.json`, and without
    that is greedy or off. A value out of range raises ValueError.

    Args:
        temperature: 0 picks the likeliest token.
        top_k: sample only from so many of the likeliest tokens; 0 or -1 for all.
        top_p: of those, keep the fewest that hold this much probability.
        min_p: of those, drop any that is less than this times as likely as the likeliest.
        repetition_penalty: divides the positive logits, and multiplies the negative ones, of tokens in the prompt or
            the answer so far.
        presence_penalty: is taken off the logits of tokens in the answer so far.
        seed: makes this request repeatable. Without it, one is drawn from torch's global generator.
        stop: strings that end the answer, and are left out of its text.
        stop_token_ids: tokens that end it as the EOS does.
        ignore_eos: go on past the model's own EOS tokens.
        logprobs: for each new token, report its log-probability and those of so many of the likeliest, up to 20.
    """

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0.0
    seed: int | None = None
    max_tokens: int = 256
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    logprobs: int | None = None

    def __post_init__(self) -> None:
        given = {name: getattr(self, name) for name in (*_OPTIONAL, "presence_penalty", "seed", "logprobs")}
        check_settings(**given | {"top_k": None if self.top_k in (0, -1) else self.top_k})
        if not isinstance(self.max_tokens, numbers.Integral) or self.max_tokens < 0:
            raise ValueError(f"max_tokens must be an integer of at least 0, got {self.max_tokens!r:.80}")
        if self.ignore_eos not in (False, True):
            raise ValueError(f"ignore_eos must be true or false, got {self.ignore_eos!r:.80}")
        stops = _as_tuple("stop", [self.stop] if isinstance(self.stop, str) else self.stop, str, "strings")
        if len(stops) > MAX_STOPS:
            raise ValueError(f"stop may have up to {MAX_STOPS} strings, got {len(stops)}")
        for stop in stops:
            if not 0 < len(stop) <= MAX_STOP_CHARACTERS:
                raise ValueError(f"a stop string must have 1 to {MAX_STOP_CHARACTERS} characters, got {len(stop)}")
        object.__setattr__(self, "stop", stops)
        object.__setattr__(
            self, "stop_token_ids", _as_tuple("stop_token_ids", self.stop_token_ids, numbers.Integral, "ids")
        )

    def _settings(self, defaults: Settings) -> Settings:
        given = {name: value for name in (*_OPTIONAL, "presence_penalty") if (value := getattr(self, name)) is not None}
        settings = defaults._replace(**given)
        return settings._replace(top_k=max(settings.top_k, 0))


def _as_tuple(name: str, values: Any, kind: type, plural: str) -> tuple[Any, ...]:
    items = () if values is None else tuple(values) if isinstance(values, Iterable) else None
    if items is None or not all(isinstance(item, kind) for item in items):
        raise ValueError(f"{name} must be a list of {plural}, got {values!r:.80}")
    return items


@dataclass(frozen=True)
class Completion:
    """What has come of a request.

    Attributes:
        text: without the EOS or the stop string; None if the model has no tokenizer.
        token_ids: the new tokens, with the EOS.
        finish_reason: `"stop"`, `"length"`, `"error"`, or None while it runs.
        logprobs: if asked for, a dict for each new token from id to log-probability, before any penalty or filter.
        cached_tokens: the prompt's tokens that an earlier request had already computed.
        error: the cause, with `"error"`.
    """

    text: str | None
    token_ids: list[int]
    finish_reason: str | None
    logprobs: list[dict[int, float]] | None = None
    cached_tokens: int = 0
    error: str | None = None


def checkpoint_settings(folder: Path) -> Settings:
    path = folder / "generation_config.json"
    fields = read_json(path) if path.exists() else {}
    given: dict[str, Any] = {name: fields.get(name) for name in _OPTIONAL}
    if fields.get("do_sample") is False:
        given["temperature"] = 0.0
    elif fields.get("do_sample") and given["temperature"] is None:
        given["temperature"] = 1.0
    try:
        return SamplingParams(**given)._settings(Settings())
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
