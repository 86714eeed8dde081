"""Guesses a sequence's next tokens, so that one step can check several.

The step draws a token at each guessed position, just as it would have without the guess, and keeps them as far as they
agree. The answer is therefore the same whatever is guessed, for sampling as well as for greedy decoding.
"""

import weakref
from dataclasses import dataclass, field
from typing import Protocol

from fusedops.engine.sequence import Sequence
from fusedops.models.layers.span import Span
from fusedops.models.runtime.runner import Runner
from fusedops.models.runtime.sampling import Sampler
from fusedops.models.runtime.sampling_settings import Settings
from fusedops.models.runtime.snapshots import Snapshots

_MOST_GUESSES = 7
_LONGEST_REST = 32
_MATCHED_TOKENS = 3  # Shorter matches are mostly chance.
_GREEDY = Sampler(Settings())


@dataclass
class GuessBudget:
    """How much to guess for one sequence: more while guesses hold, and after misses nothing for ever longer."""

    guesses: int = 2
    rest: int = 0  # Steps to go without guessing.
    misses: int = 0  # The steps in a row in which no guess was right.

    def allowance(self) -> int:
        """Returns how many tokens to guess in this step, and counts the step."""
        self.rest -= 1
        return self.guesses if self.rest < 0 else 0

    def note(self, guessed: int, accepted: int) -> None:
        self.guesses = (
            min(2 * self.guesses, _MOST_GUESSES) if accepted == guessed else max(accepted, self.guesses // 2, 1)
        )
        self.misses = 0 if accepted else self.misses + 1
        self.rest = min(2**self.misses - 1, _LONGEST_REST)


class Proposer(Protocol):
    def guess(self, counts: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        """Up to so many tokens to follow each sequence, which has the pages for them."""


@dataclass
class _Index:
    ends: dict[bytes, int] = field(default_factory=dict)  # For each run of tokens, where it last ended.
    indexed: int = _MATCHED_TOKENS


class Lookup:
    """Guesses that what followed the last few tokens before, in the prompt or the answer, follows them again."""

    def __init__(self) -> None:
        self._indices: weakref.WeakKeyDictionary[Sequence, _Index] = weakref.WeakKeyDictionary()

    def guess(self, counts: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        return {sequence: self._what_followed(sequence, count) for sequence, count in counts.items()}

    def _what_followed(self, sequence: Sequence, count: int) -> list[int]:
        tokens, index = sequence.tokens, self._indices.setdefault(sequence, _Index())
        for end in range(index.indexed, len(tokens)):
            index.ends[tokens[end - _MATCHED_TOKENS : end].tobytes()] = end
        index.indexed = max(index.indexed, len(tokens))
        found = index.ends.get(tokens[-_MATCHED_TOKENS:].tobytes())
        if found is None:
            return []
        # A match near the end is a loop, which is guessed to go round again.
        return [tokens[found + i % (len(tokens) - found)] for i in range(count)]


class Draft:
    """Guesses what a smaller model finds likeliest. Its cache has the pages of the large model's first group."""

    def __init__(self, runner: Runner, vocab: int) -> None:
        """`vocab` counts the ids that both models have."""
        self._runner, self._vocab = runner, vocab
        # For each sequence: the pages that it had, how far the draft computed in them, and its guesses from there on.
        self._progress: weakref.WeakKeyDictionary[Sequence, tuple[object, int, list[int]]] = weakref.WeakKeyDictionary()
        # A recurrent draft gives a sequence a pair of slots: for the state after its own tokens, and after its guesses.
        # This has each pair's owner and states, least recently used first.
        self._pairs: dict[int, tuple[weakref.ref[Sequence] | None, Snapshots]] = {
            pair: (None, Snapshots()) for pair in range(runner.cheap_tokens // 2)
        }

    def guess(self, counts: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        guesses: dict[Sequence, list[int]] = {sequence: [] for sequence in counts}
        spans = {sequence: self._catch_up(sequence) for sequence in counts}
        while spans:
            chosen = self._runner.tokens(list(spans.values()), lambda _: _GREEDY)
            for sequence, token in zip(spans, chosen, strict=True):
                guesses[sequence].append(self._shared_id(token))
            spans = {
                sequence: self._span(sequence, span.end, guesses[sequence][-1:], len(guesses[sequence]) == 1)
                for sequence, span in spans.items()
                if len(guesses[sequence]) < counts[sequence]
            }
        for sequence, own in guesses.items():
            self._progress[sequence] = sequence.pages, len(sequence.tokens), own[:-1]
        return guesses

    def _catch_up(self, sequence: Sequence) -> Span:
        """The tokens that the draft has not computed. A preempted sequence has new pages, and starts again."""
        pages, done, guesses = self._progress.get(sequence, (None, 0, []))
        if pages is not sequence.pages:
            done, guesses = 0, []
        for guess in guesses:
            if done + 1 >= len(sequence.tokens) or sequence.tokens[done] != guess:
                break
            done += 1
        if self._runner.is_recurrent:
            _, snapshots = self._pair_of(sequence)
            snapshots.go_back_to(done)
            done = snapshots.length
        return self._span(sequence, done, [self._shared_id(token) for token in sequence.tokens[done:]], False)

    def _span(self, sequence: Sequence, start: int, tokens: list[int], is_first_guess: bool) -> Span:
        span = Span(sequence, start, tokens, sequence.pages)
        if not self._runner.is_recurrent:
            return span
        pair, snapshots = self._pair_of(sequence)
        return snapshots.attach_in_pair(span, pair, keeps_start=is_first_guess)

    def _pair_of(self, sequence: Sequence) -> tuple[int, Snapshots]:
        """A sequence that has no pair takes the one that has been idle for longest."""
        own = next((pair for pair, (owner, _) in self._pairs.items() if owner and owner() is sequence), None)
        pair = next(iter(self._pairs)) if own is None else own
        _, held = self._pairs.pop(pair)
        self._pairs[pair] = weakref.ref(sequence), Snapshots() if own is None else held
        return pair, self._pairs[pair][1]

    def _shared_id(self, token: int) -> int:
        """Models of one family pad their vocabularies differently. A wrong id can only spoil a guess."""
        return token if 0 <= token < self._vocab else 0
