"""Runs the engine for the server's calls. It only says that a call has news; the call's own task reads them."""

import asyncio
import contextlib
import itertools
import logging
import queue
import time
from dataclasses import dataclass

from fusedops.engine.engine import Engine
from fusedops.engine.request import Request
from fusedops.serving import limits
from fusedops.serving.calls import Call, error_of
from fusedops.serving.errors import ApiError, client_has_left
from fusedops.serving.metrics import Metrics

_log = logging.getLogger("fusedops.serving")


class Ticket:
    """Wakes the task that made it when its call has news."""

    def __init__(self, call: Call, arrived_at: float) -> None:
        self.call, self.arrived_at, self.event_loop = call, arrived_at, asyncio.get_running_loop()
        self.has_news = asyncio.Event()
        self.error: ApiError | None = None  # Once this is set, the call's requests are freed before the next step.
        self.unfinished, self.generated = len(call.requests), 0
        self.first_token_at = self.last_token_at = 0.0

    async def wait(self) -> None:
        """Raises ApiError if the call has failed."""
        await self.has_news.wait()
        self.has_news.clear()
        if self.error is not None:
            raise self.error

    def close(self) -> None:
        self.error = self.error or client_has_left()
        self.has_news.set()


@dataclass(slots=True)
class _Followed:
    ticket: Ticket
    answered: int = 0


class Worker:
    def __init__(self, engine: Engine, metrics: Metrics) -> None:
        self.engine, self._metrics, self._ids = engine, metrics, itertools.count()
        self._arriving: queue.SimpleQueue[Ticket | None] = queue.SimpleQueue()
        self._tickets: list[Ticket] = []
        self._followed: dict[Request, _Followed] = {}

    def submit(self, call: Call, arrived_at: float) -> Ticket:
        self._arriving.put(ticket := Ticket(call, arrived_at))
        return ticket

    def stop(self) -> None:
        self._arriving.put(None)

    def run(self) -> None:
        """Returns after `stop`. This should be the thread that loaded the model, which has the kernels' thread pool."""
        while self._admit():
            self._step()

    def _admit(self) -> bool:
        """Waits if there is nothing to do. Returns whether to go on."""
        while not self._arriving.empty() or not (self._tickets or self.engine.loop.has_work):
            if (ticket := self._arriving.get()) is None:
                return False
            self._tickets.append(ticket)
            with self.engine.lock:
                for request in ticket.call.requests:
                    request.id, self._followed[request] = next(self._ids), _Followed(ticket)
                    self.engine.loop.add(request)
        return True

    def _step(self) -> None:
        try:
            with self.engine.lock:
                self.engine.loop.advance()
        except Exception:
            _log.exception("a step failed")
            for ticket in self._tickets:
                ticket.error = ApiError(500, "the model failed; the server's log has the cause")
        woken = self._follow_changes()
        self._limit_logprobs()
        for ticket in self._tickets:
            if ticket.error is not None:
                woken.add(ticket)
                self._drop(ticket)
        self._tickets = [ticket for ticket in self._tickets if ticket.unfinished]
        if woken:
            with contextlib.suppress(RuntimeError):  # A forced shutdown has closed the event loop.
                next(iter(woken)).event_loop.call_soon_threadsafe(_wake, woken)

    def _follow_changes(self) -> set[Ticket]:
        """Returns the tickets that have news."""
        changed, self.engine.loop.unreported = self.engine.loop.unreported, {}
        now, generated, woken = time.monotonic(), 0, set()
        for request in changed.values():
            if (followed := self._followed.get(request)) is None:
                continue
            ticket, new, has_ended = followed.ticket, request.answered - followed.answered, bool(request.finish_reason)
            if not followed.answered and (new or has_ended):
                self._metrics.note_prompt(request, now - ticket.arrived_at)
            if new and ticket.last_token_at != now:
                if ticket.last_token_at:
                    self._metrics.note_pause(now - ticket.last_token_at)
                ticket.first_token_at, ticket.last_token_at = ticket.first_token_at or now, now
            followed.answered, ticket.generated, generated = request.answered, ticket.generated + new, generated + new
            if has_ended:
                self._end(request, now)
                ticket.error = ticket.error or error_of(request)
            if ticket.call.streams or not ticket.unfinished:
                woken.add(ticket)
        self._metrics.note_step(generated)
        return woken

    def _limit_logprobs(self) -> None:
        """How many an answer will have is not known beforehand. If all have too many, the largest call ends."""
        held = {ticket: ticket.call.held_logprobs() for ticket in self._tickets if ticket.call.has_logprobs}
        largest = max(held, key=held.__getitem__, default=None)
        if largest is not None and held[largest] > limits.MAX_LOGPROBS_HELD:
            cause = f"the answers have more than {limits.MAX_LOGPROBS_HELD} log-probabilities; stream them"
            largest.error = ApiError(400, cause, code="limit_exceeded")
        elif largest is not None and sum(held.values()) > limits.MAX_OPEN_LOGPROBS:
            largest.error = ApiError(429, f"the server has its limit of {limits.MAX_OPEN_LOGPROBS} log-probabilities")

    def _drop(self, ticket: Ticket) -> None:
        for request in ticket.call.requests:
            if request in self._followed:
                self.engine.loop.cancel(request)
                self._end(request, time.monotonic())

    def _end(self, request: Request, now: float) -> None:
        ticket = self._followed.pop(request).ticket
        ticket.unfinished -= 1
        self._metrics.note_end(request, now - ticket.arrived_at)


def _wake(tickets: set[Ticket]) -> None:
    for ticket in tickets:
        ticket.has_news.set()
