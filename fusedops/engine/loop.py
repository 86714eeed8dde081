"""The engine's loop: schedule a step, start it, and give its choices to the requests."""

import collections
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from fusedops.engine.request import Request
from fusedops.engine.scheduler import Scheduler
from fusedops.engine.sequence import Sequence
from fusedops.engine.speculation import GuessBudget, Proposer
from fusedops.models.layers.span import Span
from fusedops.models.runtime.runner import Choices, Chosen, Runner
from fusedops.models.runtime.sampling import NOT_FINITE


class StepReport(NamedTuple):
    prompt_tokens: int  # That the step computed.
    decoded_tokens: int  # That it chose, apart from the first of each answer.
    lengths: list[int]
    seconds: float


@dataclass
class _Started:
    spans: list[Span]
    requests: list[Request]
    choices: Choices


class Loop:
    def __init__(self, runner: Runner, make_scheduler: Callable[[], Scheduler], proposer: Proposer | None) -> None:
        self._runner, self._make_scheduler, self._proposer = runner, make_scheduler, proposer
        self.scheduler = make_scheduler()
        self.on_step: Callable[[StepReport], None] | None = None
        self._requests: dict[Request, None] = {}  # Those that have not ended, oldest first.
        self._by_sequence: dict[Sequence, Request] = {}
        self._constrained: set[Request] = set()
        self._budgets: weakref.WeakKeyDictionary[Request, GuessBudget] = weakref.WeakKeyDictionary()
        self._cancelled: collections.deque[Request] = collections.deque()
        self._started: _Started | None = None  # On a GPU: the step whose choices have not been read.
        # By id, the requests of `LLM.add` that have changed since `LLM.step` last returned them.
        self.unreported: dict[int, Request] = {}
        # An exception such as Ctrl-C may come at any instruction. This stays set if one came in the middle of a change.
        self._is_changing = False

    @property
    def has_work(self) -> bool:
        return bool(self._requests or self._cancelled or self._started)

    def add(self, request: Request) -> None:
        self._begin_change()
        if request.finish_reason is None:
            self._requests[request] = None
            self._schedule(request)
        elif request.id is not None:
            self.unreported[request.id] = request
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
            self._constrained.clear()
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
        if request.constraint is not None:
            self._constrained.add(request)

    def _advance(self) -> None:
        began = time.perf_counter()
        while self._cancelled:
            self._remove(self._cancelled[0])
            self._cancelled.popleft()
        # A guess follows from the last token, and so does a grammar's mask, so those have to wait for it.
        if self._runner.runs_ahead and self._proposer is None and not self._constrained:
            step, self._started = self._started, self._start_step()
        else:
            step, self._started = self._started or self._start_step(), None
        if step is None:
            return
        chosen, row = step.choices.wait(), 0
        answered = None if self.on_step is None else [request.answered for request in step.requests]
        for span, request in zip(step.spans, step.requests, strict=True):
            if span.logits and request in self._requests:
                self._deliver(span, request, chosen, row)
            row += span.logits
        if self.on_step is not None and answered is not None:
            self.on_step(_report(step, answered, time.perf_counter() - began))

    def _start_step(self) -> _Started | None:
        spans = self.scheduler.schedule()
        if not spans:
            return None
        if self._proposer is not None:
            spans = self._with_guesses(spans, self._proposer)
        requests = [self._by_sequence[span.owner] for span in spans]
        return _Started(spans, requests, self._runner.start(spans, [request.sampler for request in requests]))

    def _with_guesses(self, spans: list[Span], proposer: Proposer) -> list[Span]:
        """Guesses are nearly free only in a small decode step, whose time goes to reading the weights."""
        share = self._runner.cheap_tokens // len(spans) - 1
        if share < 1 or any(len(span.tokens) > 1 for span in spans):
            return spans
        counts = {}
        for span in spans:
            request = self._by_sequence[span.owner]
            if span.logits and span.end == len(request.sequence.tokens):
                wanted = min(self._budgets.setdefault(request, GuessBudget()).allowance(), share)
                if count := self.scheduler.reserve_guesses(span.owner, wanted):
                    counts[span.owner] = count
        guesses = proposer.guess(counts)
        return [self.scheduler.with_guesses(span, own) if (own := guesses.get(span.owner)) else span for span in spans]

    def _deliver(self, span: Span, request: Request, chosen: Chosen, row: int) -> None:
        if request.id is not None:
            self.unreported[request.id] = request
        if span.guesses or not request.wants_only_tokens or (token := chosen.tokens[row]) < 0:
            self._deliver_each_row(span, request, chosen, row)
        else:  # Nearly every span takes this short way, which lets the host keep up with a GPU.
            sequence = request.sequence
            self.scheduler.append(sequence, token, False)
            request.follow(token, len(sequence.tokens))
        if request.finish_reason is not None:
            self._remove(request)

    def _deliver_each_row(self, span: Span, request: Request, chosen: Chosen, first_row: int) -> None:
        accepted = 0
        for row, length in enumerate(range(span.end - span.logits + 1, span.end + 1), first_row):
            if (token := chosen.tokens[row]) < 0:
                request.finish("error", NOT_FINITE)
            elif length < request.prompt_length:
                request.note_prompt_logprobs(chosen, row)
                continue
            elif request.sampler.embeds:
                request.note_final_state(chosen, row)
            else:
                request.note_logprobs(chosen, row)
                was_guessed = accepted < span.guesses and token == span.tokens[accepted - span.guesses]
                self.scheduler.append(request.sequence, token, was_guessed)
                request.follow(token, length + 1)
                accepted += was_guessed
                if was_guessed and request.finish_reason is None:
                    continue
            break  # After a wrong guess, the later logits follow a token that was not chosen.
        if span.guesses:
            self._budgets[request].note(span.guesses, accepted)

    def _remove(self, request: Request) -> None:
        if request in self._requests:
            del self._requests[request], self._by_sequence[request.sequence]
            self._constrained.discard(request)
            self.scheduler.remove(request.sequence)


def _report(step: _Started, answered_before: list[int], seconds: float) -> StepReport:
    prompt_tokens = decoded = 0
    for span, request, before in zip(step.spans, step.requests, answered_before, strict=True):
        prompt_tokens += max(min(span.end, request.prompt_length) - span.start, 0)
        decoded += max(request.answered - max(before, 1), 0)
    return StepReport(prompt_tokens, decoded, [span.end for span in step.spans], seconds)
