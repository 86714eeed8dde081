"""Log-probabilities in OpenAI's two forms: a chat's, and the older one of a completion."""

from collections.abc import Sequence
from typing import Any

from fusedops.engine.request import Logprobs
from fusedops.engine.request_builder import RequestBuilder

_IMPOSSIBLE = -9999.0  # JSON has no infinity, and this is what OpenAI writes for it.


def _bytes_of(token: int, builder: RequestBuilder) -> bytes:
    """As it reads after other text. Only llguidance knows the bytes of a token that holds part of a character."""
    vocabulary = builder.tokenizer_for("logprobs").vocabulary
    if not vocabulary.has_text(token):
        return vocabulary.special.get(token, "").encode()
    whole = vocabulary.whole_token(token)
    return whole[1].encode() if whole else builder.compiler.tokens.decode_bytes([token])


def _entry(token: int, logprob: float, builder: RequestBuilder) -> dict[str, Any]:
    spelling = _bytes_of(token, builder)
    text = spelling.decode(errors="backslashreplace")
    return {"token": text, "logprob": max(logprob, _IMPOSSIBLE), "bytes": list(spelling)}


def of_chat(logprobs: Sequence[Logprobs], likeliest: int, builder: RequestBuilder) -> dict[str, Any]:
    content = []
    for each in logprobs:
        entries = [_entry(*item, builder) for item in each.items()]
        content.append(entries[0] | {"top_logprobs": sorted(entries, key=lambda e: -e["logprob"])[:likeliest]})
    return {"content": content, "refusal": None}


def of_completion(
    logprobs: Sequence[Logprobs | int], offset: int, builder: RequestBuilder
) -> tuple[dict[str, list[Any]], int]:
    """A prompt's first token has no log-probability, and is given as its id. The text starts at `offset`, and
    where it ends is returned too."""
    form: dict[str, list[Any]] = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
    for each in logprobs:
        is_scored = not isinstance(each, int)
        entries = [_entry(*item, builder) for item in ({each: 0.0} if isinstance(each, int) else each).items()]
        form["tokens"].append(entries[0]["token"])
        form["token_logprobs"].append(entries[0]["logprob"] if is_scored else None)
        form["top_logprobs"].append({e["token"]: e["logprob"] for e in entries} if is_scored else None)
        form["text_offset"].append(offset)
        offset += _characters_in(next(iter(each)) if isinstance(each, dict) else each, builder)
    return form, offset


def _characters_in(token: int, builder: RequestBuilder) -> int:
    """Those that it begins. Every byte of UTF-8 begins one, unless its top bits are 10."""
    has_text = builder.tokenizer_for("logprobs").vocabulary.has_text(token)
    return sum(byte >> 6 != 2 for byte in _bytes_of(token, builder)) if has_text else 0
