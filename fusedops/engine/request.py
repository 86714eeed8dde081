"""One prompt on its way through the engine: its draws, its answer so far, and when it ends."""

from array import array
from collections.abc import Collection
from dataclasses import dataclass, field

import torch

from fusedops.engine.params import Completion
from fusedops.engine.scheduler import Piece, Sequence
from fusedops.engine.text import TextStream
from fusedops.models.runner import Choice
from fusedops.models.sampling import Draw, Settings, draw_uniforms

_UNIFORMS_AT_ONCE = 64


@dataclass(eq=False)
class Request:
    sequence: Sequence
    prompt_length: int
    settings: Settings = field(default_factory=Settings)
    seed: int = 0
    stop_ids: Collection[int] = ()
    text: TextStream | None = None
    logprob_count: int | None = None
    # The tokens after the prompt are given, and this request only reports their log-probabilities.
    scores: bool = False
    error_at_max_length: str | None = None  # If it is the pool of pages that sets `max_length`.

    logprobs: list[dict[int, float]] = field(default_factory=list)
    finish_reason: str | None = None
    error: str | None = None
    _generator: torch.Generator | None = None
    _uniforms: list[float] = field(default_factory=list)

    @classmethod
    def refused(cls, error: str) -> "Request":
        return cls(Sequence(array("i"), 0, 0), 0, finish_reason="error", error=error)

    @property
    def answered(self) -> int:
        """The tokens after the prompt that have been chosen, or scored."""
        return len(self.logprobs) if self.scores else len(self.sequence.tokens) - self.prompt_length

    def restart(self) -> None:
        """Forgets all that was scheduled, and keeps the answer so far."""
        old = self.sequence
        self.sequence = Sequence(
            old.tokens, old.max_length, self.prompt_length + self.answered - 1, cached_tokens=old.cached_tokens
        )

    def draws(self, piece: Piece) -> list[Draw]:
        """One for each of the piece's rows of logits."""
        tokens, end = self.sequence.tokens, piece.start + len(piece.tokens)
        positions = range(end - piece.logits + 1, end + 1)  # Of the tokens that those logits predict.
        if self.scores:
            return [Draw(logprobs=True, scored_token=tokens[position]) for position in positions]
        guesses = array("i", piece.tokens[len(piece.tokens) - piece.guesses :])
        return [
            Draw(
                self.settings,
                self._uniform(position - self.prompt_length) if self.settings.temperature else 0.0,
                tokens + guesses[:index] if self.settings.penalises else (),
                self.prompt_length,
                self.logprob_count is not None,
            )
            for index, position in enumerate(positions)
        ]

    def _uniform(self, index: int) -> float:
        """Each token of the answer has its own, so neither preemption nor a rejected guess changes the answer."""
        if self._generator is None:
            self._generator = torch.Generator().manual_seed(self.seed)
        while index >= len(self._uniforms):
            self._uniforms += draw_uniforms(_UNIFORMS_AT_ONCE, self._generator)
        return self._uniforms[index]

    def note(self, choice: Choice) -> None:
        """Follows the choice that has just joined the sequence, and ends the request if it should."""
        if self.logprob_count is not None:
            self.logprobs.append(dict(choice.logprobs[: 1 + self.logprob_count]))
        if choice.token in self.stop_ids:
            return self.finish("stop")
        if self.text is not None:
            self.text.add(choice.token)
        if self.text is not None and self.text.stopped:
            self.finish("stop")
        elif self.prompt_length + self.answered == self.sequence.max_length:
            self.finish("length" if self.error_at_max_length is None else "error", self.error_at_max_length)

    def finish(self, reason: str, error: str | None = None) -> None:
        if self.text is not None:
            self.text.finish()
        self.finish_reason, self.error = reason, error
        self._generator, self._uniforms = None, []

    def completion(self, has_tokenizer: bool) -> Completion:
        return Completion(
            text="".join(self.text.pieces if self.text else ()) if has_tokenizer else None,
            token_ids=self.sequence.tokens[self.prompt_length :].tolist(),
            finish_reason=self.finish_reason,
            logprobs=None if self.logprob_count is None else list(self.logprobs),
            cached_tokens=self.sequence.cached_tokens or 0,
            error=self.error,
        )
