"""What a caller asks for and gets back."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fusedops.engine.text import is_unicode
from fusedops.models.runtime.sampling_settings import MAX_LOGIT_BIASES, Settings, as_integer, checked_setting, settled

MAX_STOPS, MAX_STOP_CHARACTERS = 256, 4096

# The settings that a caller may leave to the checkpoint.
_OPTIONAL = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_ADDED_PENALTIES = ("presence_penalty", "frequency_penalty")
_CONSTRAINTS = ("json_schema", "regex", "choices")


@dataclass(frozen=True)
class SamplingParams:
    """How to continue one prompt. A setting left None comes from the checkpoint's `generation_config.json`, and without
    that is greedy or off. A value out of range raises ValueError.

    Args:
        temperature: 0 picks the likeliest token. If nothing sets it, giving one of the three filters samples at 1.
        top_k: sample only from so many of the likeliest tokens; 0 or -1 for all.
        top_p: of those, keep the fewest that hold this much probability.
        min_p: of those, drop any that is less than this times as likely as the likeliest.
        repetition_penalty: divides the positive logits, and multiplies the negative ones, of tokens in the prompt or
            the answer so far.
        presence_penalty: is taken off the logits of tokens in the answer so far.
        seed: makes this request repeatable. Without it, one is drawn from torch's global generator.
        stop: strings that end the answer, and are left out of its text. In a chat, thinking and calls may have them.
        stop_token_ids: tokens that end it as the EOS does.
        ignore_eos: go on past the model's own EOS tokens.
        logprobs: for each new token, report its log-probability and those of so many of the likeliest, up to 20.
        json_schema: the answer is JSON that follows this schema, given as an object or as text.
        regex: the whole answer matches this.
        choices: the answer is one of these strings. Only one of these three constraints may be given.
        logit_bias: for each token id, a number from -100 to 100 that is added to its logit.
        min_tokens: nothing but `max_tokens` ends the answer before it has so many tokens.
        frequency_penalty: is taken off a token's logit for each time that the answer has it.
        prompt_logprobs: as `logprobs`, for the tokens of the prompt.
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
    json_schema: Mapping[str, Any] | str | None = None
    regex: str | None = None
    choices: Sequence[str] | None = None
    logit_bias: Mapping[int, float] | None = None
    min_tokens: int = 0
    frequency_penalty: float = 0.0
    prompt_logprobs: int | None = None

    def __post_init__(self) -> None:
        for name in (*_OPTIONAL, *_ADDED_PENALTIES, "seed", "max_tokens", "min_tokens", "logprobs", "prompt_logprobs"):
            value = getattr(self, name)
            keeps_all = name == "top_k" and as_integer(value) in (0, -1)
            object.__setattr__(self, name, int(value) if keeps_all else checked_setting(name, value))
        for name in ("max_tokens", "min_tokens"):
            if getattr(self, name) is None:
                raise ValueError(f"{name} must be an integer of at least 0, got None")
        if self.min_tokens > self.max_tokens:
            raise ValueError(f"min_tokens must be at most max_tokens, {self.max_tokens}, got {self.min_tokens}")
        if self.ignore_eos not in (False, True):
            raise ValueError(f"ignore_eos must be true or false, got {self.ignore_eos!r:.80}")
        stops = _as_tuple("stop", [self.stop] if isinstance(self.stop, str) else self.stop, _as_text, "strings")
        if len(stops) > MAX_STOPS:
            raise ValueError(f"stop may have up to {MAX_STOPS} strings, got {len(stops)}")
        for stop in stops:
            if not 0 < len(stop) <= MAX_STOP_CHARACTERS:
                raise ValueError(f"a stop string must have 1 to {MAX_STOP_CHARACTERS} characters, got {len(stop)}")
        object.__setattr__(self, "stop", stops)
        object.__setattr__(self, "stop_token_ids", _as_tuple("stop_token_ids", self.stop_token_ids, as_integer, "ids"))
        if self.logit_bias is not None:
            object.__setattr__(self, "logit_bias", _as_biases(self.logit_bias))
        self._check_constraint()

    def _check_constraint(self) -> None:
        """Only the types are checked here. A schema or a pattern that cannot be compiled fails its own request."""
        if not isinstance(self.json_schema, Mapping | str | None):
            raise ValueError(f"json_schema must be a dict or JSON text, got {self.json_schema!r:.80}")
        if self.regex is not None and _as_text(self.regex) is None:
            raise ValueError(f"regex must be a string, got {self.regex!r:.80}")
        if self.choices is not None:
            if isinstance(self.choices, str) or not (
                choices := _as_tuple("choices", self.choices, _as_text, "strings")
            ):
                raise ValueError(f"choices must be a list of at least one string, got {self.choices!r:.80}")
            object.__setattr__(self, "choices", choices)
        given = [name for name in _CONSTRAINTS if getattr(self, name) is not None]
        if len(given) > 1:
            raise ValueError(f"{given[0]} and {given[1]} cannot be combined")

    def _settings(self, defaults: Settings) -> Settings:
        return settled(defaults, **{name: getattr(self, name) for name in (*_OPTIONAL, *_ADDED_PENALTIES)})


def _as_biases(given: Any) -> dict[int, float]:
    """JSON can have only strings as keys, so an id may be given in digits."""
    if not isinstance(given, Mapping) or len(given) > MAX_LOGIT_BIASES:
        raise ValueError(f"logit_bias must be a dict of up to {MAX_LOGIT_BIASES} token ids, got {given!r:.80}")
    biases = {}
    for key, bias in given.items():
        token = int(key) if isinstance(key, str) and key.isdecimal() else as_integer(key)
        if token is None or bias is None:
            raise ValueError(f"logit_bias must map token ids to numbers, got {key!r:.80}: {bias!r:.80}")
        biases[token] = checked_setting("logit_bias", bias)
    return biases


def _as_text(value: Any) -> str | None:
    return value if isinstance(value, str) and is_unicode(value) else None


def _as_tuple(name: str, values: Any, convert: Callable[[Any], Any], plural: str) -> tuple[Any, ...]:
    """`convert` gives None for a bad item."""
    is_list = isinstance(values, Iterable) and not isinstance(values, Mapping | bytes)
    items = () if values is None else tuple(map(convert, values)) if is_list else (None,)
    if None in items:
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
        prompt_tokens: the length of the prompt, with any chat template.
        prompt_logprobs: if asked for, a dict like those of `logprobs` for each token of the prompt; None for the first.
        answer: the text without the thinking, and without the headers of gpt-oss's channels.
        reasoning: the thinking.
        tool_calls: the calls to a chat's `tools`, in the form that a conversation takes them back.
    """

    text: str | None
    token_ids: list[int]
    finish_reason: str | None
    logprobs: list[dict[int, float]] | None = None
    cached_tokens: int = 0
    error: str | None = None
    prompt_tokens: int = 0
    prompt_logprobs: list[dict[int, float] | None] | None = None
    answer: str | None = None
    reasoning: str | None = None
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
