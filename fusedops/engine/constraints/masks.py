"""The masks that keep an answer within its grammar, or keep it from ending early."""

import functools
import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusedops.engine.constraints import trial
from fusedops.engine.constraints.constraint import Constraint
from fusedops.engine.constraints.grammars import grammar_of, trial_grammar
from fusedops.engine.replies.formats import Thinking
from fusedops.engine.tokenizer import Tokenizer

_KEPT_GRAMMARS = 16
_EXCERPT, _POSITION = re.compile(r"\n *\d+ \||\n<"), re.compile(r"^at \d+\(\d+\): ")


class MinTokens:
    """The sequences of a call share this."""

    def __init__(self, least: int, stop_ids: Collection[int], vocab: int) -> None:
        allowed = np.ones(-(-vocab // 32) * 32, bool)
        allowed[[token for token in stop_ids if 0 <= token < vocab]] = False
        self._least, self._allowed = least, np.packbits(allowed, bitorder="little").view(np.int32)

    def fill(self, rows: np.ndarray, index: int, guesses: Sequence[int]) -> None:
        rows[: max(self._least - index, 0)] &= self._allowed


class GrammarCompiler:
    """Compiles grammars for one model's tokens. The last few are kept, since a job's requests mostly share one."""

    def __init__(self, tokenizer: Tokenizer, eos_ids: Collection[int], vocab: int) -> None:
        self._tokenizer, self._vocab = tokenizer, vocab
        self.eos_ids = sorted(token for token in eos_ids if 0 <= token < vocab)
        self._compiled = functools.lru_cache(_KEPT_GRAMMARS)(self._compile)
        self._check_cost = functools.lru_cache(_KEPT_GRAMMARS)(trial.check_cost)

    @functools.cached_property
    def tokens(self) -> Any:
        """llguidance's table of each token's bytes, which takes seconds to build for a large vocabulary."""
        import llguidance

        hf = self._tokenizer.hf
        fields = json.loads(hf.backend_tokenizer.to_str()) | {"padding": None, "truncation": None}
        for token in fields["added_tokens"]:  # A special token comes only where a grammar names it, never as text.
            token["special"] |= token["id"] in self._tokenizer.vocabulary.marks
        try:
            return llguidance.LLTokenizer(json.dumps(fields), max(self._vocab, len(hf)), self.eos_ids or None)
        except ValueError as error:
            raise ValueError(f"llguidance cannot read this model's tokenizer: {error}") from error

    def compiled(self, constraint: Constraint, thinking: Thinking) -> Any:
        """A matcher that stands at the start of the reply, for each answer to copy."""
        self._check_cost(trial_grammar(constraint))
        return self._compiled(grammar_of(constraint, self._tokenizer.reply_format, thinking))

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
    """llguidance's message has a position in the grammar and an excerpt of it, which the caller never wrote."""
    message = _POSITION.sub("", _EXCERPT.split(matcher.get_error(), 1)[0])
    words = " ".join(message.split()).replace("NoExtensionBias", "no text can satisfy it")
    return words if len(words) <= 400 else f"{words[:200]} ... {words[-200:]}"


@dataclass
class _Progress:
    matcher: Any
    tokens: int = 0


class GrammarMask:
    """Follows one answer through its grammar.

    It reads the answer from the sequence's own tokens, so neither preemption nor a rejected guess can mislead it.
    """

    def __init__(self, compiled: Any, eos_ids: Collection[int], tokens: Sequence[int]) -> None:
        """`tokens` holds the prompt, and grows with the answer."""
        self._compiled, self._eos_ids, self._tokens, self._prompt_length = compiled, eos_ids, tokens, len(tokens)
        self._progress: _Progress | None = None
        self.error: str | None = None  # Once this is set, only an EOS is allowed.

    def fill(self, rows: np.ndarray, index: int, guesses: Sequence[int]) -> None:
        # After an interrupt, it starts afresh.
        progress, self._progress = self._progress or _Progress(self._compiled.deep_copy()), None
        matcher, guessed = progress.matcher, 0
        for token in self._tokens[self._prompt_length + progress.tokens : self._prompt_length + index]:
            matcher.consume_token(token)
        progress.tokens = index
        rows[0] = np.frombuffer(matcher.compute_bitmask(), np.int32, rows.shape[1])
        for earlier, row, guess in zip(rows, rows[1:], guesses, strict=False):
            if guess in self._eos_ids or not earlier[guess // 32] >> guess % 32 & 1:
                break  # No later row will be read.
            matcher.consume_token(guess)
            guessed += 1
            row[:] = np.frombuffer(matcher.compute_bitmask(), np.int32, len(row))
        if guessed:
            matcher.rollback(guessed)
        if matcher.is_error():
            self.error = f"the constraint could not be followed: {_cause(matcher)}"
        self._progress = progress

    def release(self) -> None:
        """A matcher takes megabytes, and an answer that has ended may wait long for the others of its call."""
        self._progress = None
