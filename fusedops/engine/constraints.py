"""The masks that keep an answer within its grammar, or keep it from ending early."""

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fusedops.engine.thinking import CLOSING, OPENING, Thinking
from fusedops.engine.tokenizer import Tokenizer

_KEPT_GRAMMARS = 16
_MOST_LINE_BREAKS = 2  # The tokens that may lie between the thinking and the answer.


def _set_bits(row: np.ndarray, tokens: Collection[int], *, allowed: bool) -> None:
    octets = row.view(np.uint8)
    for token in tokens:
        bit = 1 << token % 8
        octets[token // 8] = octets[token // 8] | bit if allowed else octets[token // 8] & (255 - bit)


class MinTokens(NamedTuple):
    least: int
    stop_ids: Collection[int]

    def fill(self, rows: np.ndarray, index: int, guesses: Sequence[int]) -> None:
        for row in rows[: max(self.least - index, 0)]:
            _set_bits(row, self.stop_ids, allowed=False)


class GrammarCompiler:
    """Compiles grammars for one model's tokens. The last few are kept, since a job's requests mostly share one."""

    def __init__(self, tokenizer: Tokenizer, eos_ids: Collection[int], vocab: int) -> None:
        self._hf, self._vocab = tokenizer.hf, vocab
        self.eos_ids = sorted(token for token in eos_ids if 0 <= token < vocab)
        self.opening, self.closing = map(tokenizer.vocabulary.marks.get, (OPENING, CLOSING))
        self.compiled = functools.lru_cache(_KEPT_GRAMMARS)(self._compile)

    @functools.cached_property
    def line_breaks(self) -> list[int]:
        encoded = (self._hf.encode(text, add_special_tokens=False) for text in ("\n", "\n\n"))
        return [ids[0] for ids in encoded if len(ids) == 1]

    @functools.cached_property
    def tokens(self) -> Any:
        """llguidance's table of each token's bytes, which takes seconds to build for a large vocabulary."""
        import llguidance.hf

        try:
            return llguidance.hf.from_tokenizer(self._hf, max(self._vocab, len(self._hf)), self.eos_ids or None)
        except ValueError as error:
            raise ValueError(f"llguidance cannot read this model's tokenizer: {error}") from error

    def _compile(self, grammar: str) -> Any:
        from llguidance import LLMatcher, LLParserLimits

        if not self.eos_ids:
            raise ValueError("a constraint needs an EOS token to end the answer, and the model has none")
        matcher = LLMatcher(self.tokens, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        matcher.compute_bitmask()  # Some faults show only now.
        if matcher.is_error():
            raise ValueError(f"the constraint cannot be compiled: {_cause(matcher)}")
        return matcher


def _cause(matcher: Any) -> str:
    """llguidance ends a message with an excerpt of the grammar, which the caller never wrote."""
    message = matcher.get_error().partition("\n   1 |")[0].partition("\n<")[0]
    words = " ".join(message.split()).replace("NoExtensionBias", "no text can satisfy it")
    return words if len(words) <= 400 else f"{words[:200]} ... {words[-200:]}"


class _Place(NamedTuple):
    thinking: Thinking
    line_breaks: int = 0  # That may still come before the grammar's first token.
    matched: int = 0  # The tokens that the grammar has taken.


@dataclass
class _Progress:
    matcher: Any
    place: _Place
    tokens: int = 0


class Constraint:
    """Follows one answer through any thinking, which is free, and then through its grammar.

    It reads the answer from the sequence's own tokens, so neither preemption nor a rejected guess can mislead it.
    """

    def __init__(
        self, compiler: GrammarCompiler, grammar: str, thinking: Thinking, tokens: Sequence[int], prompt_length: int
    ) -> None:
        self._compiler, self._tokens, self._prompt_length = compiler, tokens, prompt_length
        compiled = compiler.compiled(grammar)
        self._start: Callable[[], _Progress] = lambda: _Progress(compiled.deep_copy(), _Place(thinking))
        self._progress: _Progress | None = None
        self.error: str | None = None  # Once this is set, only an EOS is allowed.

    def fill(self, rows: np.ndarray, index: int, guesses: Sequence[int]) -> None:
        progress, self._progress = self._progress or self._start(), None  # After an interrupt, it starts afresh.
        matcher = progress.matcher
        for token in self._tokens[self._prompt_length + progress.tokens : self._prompt_length + index]:
            progress.place = self._take(matcher, progress.place, token)
        progress.tokens, place = index, progress.place
        self._fill_row(rows[0], matcher, place)
        for earlier, row, guess in zip(rows, rows[1:], guesses, strict=False):
            if guess in self._compiler.eos_ids or not earlier[guess // 32] >> guess % 32 & 1:
                break  # No later row will be read.
            place = self._take(matcher, place, guess)
            self._fill_row(row, matcher, place)
        if place.matched > progress.place.matched:
            matcher.rollback(place.matched - progress.place.matched)
        if matcher.is_error():
            self.error = f"the constraint could not be followed: {_cause(matcher)}"
        self._progress = progress

    def _take(self, matcher: Any, place: _Place, token: int) -> _Place:
        if place.thinking is Thinking.OPEN:
            return _Place(Thinking.OVER, _MOST_LINE_BREAKS) if token == self._compiler.closing else place
        if place.thinking is Thinking.POSSIBLE and token == self._compiler.opening:
            return _Place(Thinking.OPEN)
        if place.line_breaks and token in self._compiler.line_breaks:
            return _Place(Thinking.OVER, place.line_breaks - 1)
        matcher.consume_token(token)
        return _Place(Thinking.OVER, 0, place.matched + 1)

    def _fill_row(self, row: np.ndarray, matcher: Any, place: _Place) -> None:
        if place.thinking is Thinking.OPEN:  # It must not end before it has answered.
            _set_bits(row, self._compiler.eos_ids, allowed=False)
            return
        row[:] = np.frombuffer(matcher.compute_bitmask(), np.int32, len(row))
        if place.thinking is Thinking.POSSIBLE and self._compiler.opening is not None:
            _set_bits(row, [self._compiler.opening], allowed=True)
        if place.line_breaks:
            _set_bits(row, self._compiler.line_breaks, allowed=True)
