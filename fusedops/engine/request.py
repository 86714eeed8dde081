"""One prompt on its way through the engine: its draws, its answer so far, and when it ends."""

from array import array
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

import numpy as np

from fusedops.engine.constraints.masks import GrammarMask
from fusedops.engine.params import Completion
from fusedops.engine.replies.reply import Reply
from fusedops.engine.sequence import Sequence
from fusedops.models.runtime.runner import Chosen
from fusedops.models.runtime.sampling import Sampler
from fusedops.models.runtime.sampling_settings import Settings

Logprobs = dict[int, float]  # The token itself comes first, and then those of the likeliest that are others.


@dataclass(eq=False)
class Request:
    sequence: Sequence
    prompt_length: int
    sampler: Sampler
    stop_ids: Collection[int] = ()
    new_reply: Callable[[], Reply] | None = None  # If the model has a tokenizer.
    is_read_each_step: bool = False  # Its text can end it, as a stop string does.
    constraint: GrammarMask | None = None
    fault_in: Callable[[Reply], str | None] | None = None  # Checks the finished reply against its constraint.
    logprob_count: int | None = None
    prompt_logprob_count: int | None = None
    first_scored: int = 1  # The first of the prompt's tokens that gets a log-probability.
    error_at_max_length: str | None = None  # If it is the pool of pages that sets `max_length`.
    id: int | None = None  # If someone follows it from step to step.

    _reply: Reply | None = None
    logprobs: list[Logprobs] = field(default_factory=list)
    prompt_logprobs: list[Logprobs] = field(default_factory=list)
    final_state: "array[float] | None" = None  # If it embeds.
    finish_reason: str | None = None
    error: str | None = None

    def __post_init__(self) -> None:
        self.wants_only_tokens = self.logprob_count is self.prompt_logprob_count is None and not self.sampler.embeds
        self.sequence.next_logits = self._next_logits()
        self._end_if_all_is_scored()

    @classmethod
    def refused(cls, error: str) -> "Request":
        return cls(Sequence(array("i"), 0, 0), 0, Sampler(Settings()), finish_reason="error", error=error)

    @property
    def answered(self) -> int:
        return len(self.sequence.tokens) - self.prompt_length

    def _next_logits(self) -> int:
        """The first position whose logits it has not seen."""
        scored = self.first_scored + len(self.prompt_logprobs)
        return (self.prompt_length if self.prompt_logprob_count is None else scored) + self.answered - 1

    def _end_if_all_is_scored(self) -> None:
        """A request that has no room for an answer needs no logits after its last token."""
        if self.finish_reason is None and self.sequence.max_length == self.prompt_length == self._next_logits() + 1:
            self.finish("length")

    def restart(self) -> None:
        """Forgets all that was scheduled, and keeps the answer so far.

        An interrupt may have come anywhere in the delivery of a token. The token counts once it is in the sequence, and
        all else is worked out again from that.
        """
        old = self.sequence
        del self.logprobs[self.answered :]
        if self.answered:
            self.follow(old.tokens[-1], len(old.tokens))
        self._end_if_all_is_scored()
        kept = old.tokens, old.max_length, self._next_logits(), old.prompt_length
        self.sequence = Sequence(*kept, cached_tokens=old.cached_tokens, call=old.call)

    def note_logprobs(self, chosen: Chosen, row: int) -> None:
        if self.logprob_count is not None:
            self.logprobs.append(_logprobs_at(chosen, row, self.logprob_count))

    def note_prompt_logprobs(self, chosen: Chosen, row: int) -> None:
        assert self.prompt_logprob_count is not None
        self.prompt_logprobs.append(_logprobs_at(chosen, row, self.prompt_logprob_count))
        self._end_if_all_is_scored()

    def note_final_state(self, chosen: Chosen, row: int) -> None:
        self.final_state = array("f", chosen.states[row])
        self.finish("stop")

    def follow(self, token: int, length: int) -> None:
        """Takes the token that has made the sequence so long, and ends the request if it should."""
        if self.constraint is not None and self.constraint.error is not None:
            self.finish("error", self.constraint.error)
            return
        is_last = token in self.stop_ids or length == self.sequence.max_length
        if (self.is_read_each_step and self._read(is_last=is_last).stopped) or token in self.stop_ids:
            self.finish("stop")
        elif is_last:
            self.finish("length" if self.error_at_max_length is None else "error", self.error_at_max_length)

    def finish(self, reason: str, error: str | None = None) -> None:
        self.error = error
        if self.constraint is not None:
            self.constraint.release()
        # This comes last: another thread, or the recovery from an interrupt, takes it to mean that all is done.
        self.finish_reason = reason

    def embedding(self, dimensions: int | None = None) -> np.ndarray:
        """The final state, or its first dimensions, scaled to a length of 1."""
        state = np.array(self.final_state, np.float32)[:dimensions]
        return state / max(float(np.linalg.norm(state)), 1e-12)

    @property
    def is_unchecked(self) -> bool:
        return self.finish_reason == "stop" and self.fault_in is not None

    def check(self) -> None:
        """Turns a "stop" that breaks its constraint into an error. Whoever reports the end calls this first.

        The loop does not, since a check may take long enough to hold up the other requests.
        """
        if self.fault_in is not None and self.finish_reason == "stop":
            if fault := self.fault_in(self.reply()):
                self.finish("error", fault)
            self.fault_in = None

    def pieces(self) -> list[str]:
        """The text so far, in a list that only grows."""
        return [] if self.new_reply is None else self.reply().pieces

    def reply(self) -> Reply:
        """Text is made only when it is asked for, which costs far less than a token of every request in every step.

        One other thread may call this while the loop runs. If the loop reads the text itself, that thread only looks.
        """
        assert self.new_reply is not None
        if self.is_read_each_step and self.finish_reason is None:
            return self._reply or self.new_reply()
        return self._read(is_last=self.finish_reason is not None)

    def _read(self, *, is_last: bool) -> Reply:
        assert self.new_reply is not None
        reply = self._reply
        if reply is None or reply.is_changing:  # An interrupt came while it was reading, so it starts afresh.
            reply = self.new_reply()
        reply.read(self.sequence.tokens[self.prompt_length + reply.token_count :], self.stop_ids, is_last=is_last)
        self._reply = reply
        return reply

    def completion(self, has_tokenizer: bool) -> Completion:
        self.check()
        reply = self.reply() if self.new_reply is not None else None
        text = "".join(reply.pieces) if reply else "" if has_tokenizer else None
        return Completion(
            text=text,
            token_ids=self.sequence.tokens[self.prompt_length :].tolist(),
            finish_reason=self.finish_reason,
            logprobs=None if self.logprob_count is None else list(self.logprobs),
            cached_tokens=self.sequence.cached_tokens or 0,
            error=self.error,
            prompt_tokens=self.prompt_length,
            prompt_logprobs=None if self.prompt_logprob_count is None else [None, *self.prompt_logprobs],
            answer=reply.answer if reply else text,
            reasoning=reply.reasoning if reply else text,
            tool_calls=[call.as_message_part() for call in reply.calls] if reply else [],
        )


def _logprobs_at(chosen: Chosen, row: int, likeliest: int) -> Logprobs:
    return dict(zip(chosen.reported_ids[row][: 1 + likeliest], chosen.logprobs[row], strict=False))
