"""One prompt on its way through the engine: its draws, its answer so far, and when it ends."""

from array import array
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from fusedops.engine.params import Completion
from fusedops.engine.scheduler import Sequence
from fusedops.engine.text import TextStream
from fusedops.models.runner import Chosen
from fusedops.models.sampling import Sampler
from fusedops.models.sampling_settings import Settings


@dataclass(eq=False)
class Request:
    sequence: Sequence
    prompt_length: int
    settings: Settings = field(default_factory=Settings)
    seed: int = 0
    stop_ids: Collection[int] = ()
    new_text: Callable[[], TextStream] | None = None  # If the model has a tokenizer.
    has_stop_strings: bool = False
    logprob_count: int | None = None
    # The tokens after the prompt are given, and this request only reports their log-probabilities.
    scores: bool = False
    error_at_max_length: str | None = None  # If it is the pool of pages that sets `max_length`.
    id: int | None = None  # If `LLM.add` made it.

    sampler: Sampler = field(init=False)
    _text: TextStream | None = None
    logprobs: list[dict[int, float]] = field(default_factory=list)
    finish_reason: str | None = None
    error: str | None = None

    def __post_init__(self) -> None:
        self.sampler = Sampler(
            self.settings, self.seed, self.prompt_length, self.sequence.tokens,
            logprobs=self.logprob_count is not None, scores=self.scores,
        )  # fmt: skip

    @classmethod
    def refused(cls, error: str) -> "Request":
        return cls(Sequence(array("i"), 0, 0), 0, finish_reason="error", error=error)

    @property
    def answered(self) -> int:
        """The tokens after the prompt that have been chosen, or scored."""
        return len(self.logprobs) if self.scores else len(self.sequence.tokens) - self.prompt_length

    def restart(self) -> None:
        """Forgets all that was scheduled, and keeps the answer so far.

        An interrupt may have come anywhere in the delivery of a token. The token counts once it is in the sequence, and
        all else is worked out again from that.
        """
        old = self.sequence
        del self.logprobs[self.answered :]
        if self.answered:
            self.follow(old.tokens[self.prompt_length + self.answered - 1], self.prompt_length + self.answered)
        next_logits = self.prompt_length + self.answered - 1
        self.sequence = Sequence(
            old.tokens, old.max_length, next_logits, old.prompt_length, cached_tokens=old.cached_tokens
        )

    def note_logprobs(self, chosen: Chosen, row: int) -> None:
        assert self.logprob_count is not None
        self.logprobs.append(
            dict(zip(chosen.reported_ids[row][: 1 + self.logprob_count], chosen.logprobs[row], strict=False))
        )

    def follow(self, token: int, length: int) -> None:
        """Takes the token that has made the sequence so long, and ends the request if it should."""
        if token in self.stop_ids or (self.has_stop_strings and self._read_text().stopped):
            self.finish("stop")
        elif length == self.sequence.max_length:
            self.finish("length" if self.error_at_max_length is None else "error", self.error_at_max_length)

    def finish(self, reason: str, error: str | None = None) -> None:
        self.error = error
        # This comes last: another thread, or the recovery from an interrupt, takes it to mean that all is done.
        self.finish_reason = reason

    def pieces(self) -> list[str]:
        """The text so far, in a list that only grows."""
        return [] if self.new_text is None else self._read_text().pieces

    def _read_text(self) -> TextStream:
        """Text is made only when it is asked for, which costs far less than a token of every request in every step."""
        assert self.new_text is not None
        text, self._text = self._text or self.new_text(), None  # After an interrupt in here, it starts afresh.
        for token in self.sequence.tokens[self.prompt_length + text.token_count :]:
            if token not in self.stop_ids:
                text.add(token)
        if self.finish_reason is not None:
            text.finish()
        self._text = text
        return text

    def completion(self, has_tokenizer: bool) -> Completion:
        return Completion(
            text="".join(self.pieces()) if has_tokenizer else None,
            token_ids=self.sequence.tokens[self.prompt_length :].tolist(),
            finish_reason=self.finish_reason,
            logprobs=None if self.logprob_count is None else list(self.logprobs),
            cached_tokens=self.sequence.cached_tokens or 0,
            error=self.error,
        )
