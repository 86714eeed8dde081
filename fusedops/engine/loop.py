"""The engine's loop: schedule a step, start it, and give its choices to the requests."""

import collections
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from fusedops.engine.request import Request
from fusedops.engine.scheduler import Piece, Scheduler, Sequence
from fusedops.engine.speculation import Guesser, Pace
from fusedops.models.batch import Span
from fusedops.models.runner import Choice, Choices, Runner
from fusedops.models.sampling import NOT_FINITE


class StepReport(NamedTuple):
    prompt_tokens: int  # That the step computed.
    decoded_tokens: int  # That it chose, apart from the first of each answer.
    lengths: list[int]
    seconds: float


@dataclass
class _Started:
    pieces: list[Piece]
    requests: list[Request]
    choices: Choices


class Loop:
    def __init__(self, runner: Runner, make_scheduler: Callable[[], Scheduler], guesser: Guesser | None) -> None:
        self._runner, self._make_scheduler, self._guesser = runner, make_scheduler, guesser
        self.scheduler = make_scheduler()
        self.on_step: Callable[[StepReport], None] | None = None
        self._requests: dict[Request, None] = {}  # Those that have not ended, oldest first.
        self._by_sequence: dict[Sequence, Request] = {}
        self._paces: weakref.WeakKeyDictionary[Request, Pace] = weakref.WeakKeyDictionary()
        self._cancelled: collections.deque[Request] = collections.deque()
        self._started: _Started | None = None  # On a GPU: the step whose choices have not been read.
        # By id, the requests of `LLM.add` that have changed since `LLM.step` last returned them.
        self.unreported: dict[int, Request] = {}
        # An exception such as Ctrl-C may come at any instruction. This stays set if one came in the middle of a change.
        self._is_changing = False

    def add(self, request: Request) -> None:
        self._begin_change()
        if request.finish_reason is None:
            self._requests[request] = None
            self._schedule(request)
        else:
            self._mark_unreported(request)
        self._is_changing = False

    def cancel(self, request: Request) -> None:
        """Takes effect before the next step. A stream that is garbage collected may call this in the middle of one."""
        self._cancelled.append(request)

    def advance(self) -> None:
        """Runs one step. If it raises, no request is lost."""
        self._begin_change()
        self._advance()
        self._is_changing = False

    def _begin_change(self) -> None:
        """After an interrupted change the cache may be half written, so all of it is dropped."""
        if self._is_changing:
            self.scheduler, self._by_sequence, self._started = self._make_scheduler(), {}, None
            for request in list(self._requests):
                if request.finish_reason is None:
                    request.restart()
                if request.finish_reason is None:
                    self._schedule(request)
                else:
                    del self._requests[request]
        self._is_changing = True

    def _schedule(self, request: Request) -> None:
        self._by_sequence[request.sequence] = request
        self.scheduler.add(request.sequence)

    def _mark_unreported(self, request: Request) -> None:
        if request.id is not None:
            self.unreported[request.id] = request

    def _advance(self) -> None:
        began = time.perf_counter()
        while self._cancelled:
            self._remove(self._cancelled[0])
            self._cancelled.popleft()
        step = self._start_step()
        # A guess follows from the last token, so speculation has to wait for it.
        if self._runner.runs_ahead and self._guesser is None:
            step, self._started = self._started, step
        if step is None:
            return
        choices, decoded = iter(step.choices.wait()), 0
        for piece, request in zip(step.pieces, step.requests, strict=True):
            own, before = [next(choices) for _ in range(piece.logits)], request.answered
            if own and request in self._requests:
                self._mark_unreported(request)
                self._deliver(piece, request, own)
                decoded += max(request.answered - max(before, 1), 0)
        if self.on_step is not None:
            ends = [piece.start + len(piece.tokens) for piece in step.pieces]
            prompt_tokens = sum(
                max(min(end, request.prompt_length) - piece.start, 0)
                for piece, request, end in zip(step.pieces, step.requests, ends, strict=True)
            )
            self.on_step(StepReport(prompt_tokens, decoded, ends, time.perf_counter() - began))

    def _start_step(self) -> _Started | None:
        pieces = self.scheduler.schedule()
        if not pieces:
            return None
        if self._guesser is not None:
            pieces = self._with_guesses(pieces, self._guesser)
        requests = [self._by_sequence[piece.sequence] for piece in pieces]
        spans = [
            Span(piece.start, piece.tokens, piece.sequence.pages, piece.logits, piece.state, piece.saves)
            for piece in pieces
        ]
        draws = [draw for piece, request in zip(pieces, requests, strict=True) for draw in request.draws(piece)]
        return _Started(pieces, requests, self._runner.start(spans, draws))

    def _with_guesses(self, pieces: list[Piece], guesser: Guesser) -> list[Piece]:
        """Guesses are nearly free only in a small decode step, whose time goes to reading the weights."""
        share = self._runner.cheap_tokens // len(pieces) - 1
        if share < 1 or any(len(piece.tokens) > 1 for piece in pieces):
            return pieces
        counts = {}
        for piece in pieces:
            request = self._by_sequence[piece.sequence]
            if piece.logits and not request.scores:
                wanted = min(self._paces.setdefault(request, Pace()).allowance(), share)
                if count := self.scheduler.reserve_guesses(piece.sequence, wanted):
                    counts[piece.sequence] = count
        guesses = guesser.guess(counts)
        return [
            self.scheduler.with_guesses(piece, own) if (own := guesses.get(piece.sequence)) else piece
            for piece in pieces
        ]

    def _deliver(self, piece: Piece, request: Request, choices: list[Choice]) -> None:
        guesses, accepted = piece.tokens[len(piece.tokens) - piece.guesses :], 0
        for choice in choices:
            if choice.token < 0:
                request.finish("error", NOT_FINITE)
                break
            was_guessed = accepted < len(guesses) and choice.token == guesses[accepted]
            request.note_logprobs(choice)
            if not request.scores:
                self.scheduler.append(request.sequence, choice.token, was_guessed=was_guessed)
            request.follow(choice.token, request.answered)
            accepted += was_guessed
            # After a wrong guess, the later logits follow a token that was not chosen.
            if request.finish_reason is not None or not (was_guessed or request.scores):
                break
        if guesses:
            self._paces[request].note(len(guesses), accepted)
        if request.finish_reason is not None:
            self._remove(request)

    def _remove(self, request: Request) -> None:
        if request in self._requests:
            del self._requests[request], self._by_sequence[request.sequence]
            self.scheduler.remove(request.sequence)
