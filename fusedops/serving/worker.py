"""Runs the engine for the server's calls. Only its own thread touches a request that has started."""

import asyncio
import contextlib
import logging
import queue

from fusedops.engine.engine import Engine
from fusedops.serving.calls import Call, Json
from fusedops.serving.errors import ApiError

_log = logging.getLogger(__name__)


class Ticket:
    """Carries a call's news to the event loop that made it."""

    def __init__(self, call: Call) -> None:
        self.call, self.is_closed = call, False
        self._event_loop = asyncio.get_running_loop()
        self._news: asyncio.Queue[tuple[list[Json] | ApiError, bool]] = asyncio.Queue()

    def post(self, news: list[Json] | ApiError, *, is_last: bool) -> None:
        with contextlib.suppress(RuntimeError):  # A forced shutdown has closed the event loop.
            self._event_loop.call_soon_threadsafe(self._news.put_nowait, (news, is_last))

    async def next(self) -> tuple[list[Json], bool]:
        """Waits for news, and says whether it is the last. Raises ApiError if the call has failed."""
        news, is_last = await self._news.get()
        if isinstance(news, ApiError):
            raise news
        return news, is_last

    def close(self) -> None:
        """Frees the call's requests before the next step, and wakes whoever waits for it."""
        self.is_closed = True
        self._news.put_nowait((ApiError(499, "the client has left"), True))


class Worker:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._arriving: queue.SimpleQueue[Ticket | None] = queue.SimpleQueue()
        self._tickets: list[Ticket] = []

    def submit(self, call: Call) -> Ticket:
        self._arriving.put(ticket := Ticket(call))
        return ticket

    def stop(self) -> None:
        self._arriving.put(None)

    def run(self) -> None:
        """Returns after `stop`. This should be the thread that loaded the model, which has the kernels' thread pool."""
        while self._admit():
            try:
                with self.engine.lock:
                    self.engine.loop.advance()
            except Exception:
                _log.exception("a step failed")
                for ticket in self._tickets:
                    self._fail(ticket, ApiError(500, "the model failed; the server's log has the cause"))
            self._tickets = [ticket for ticket in self._tickets if self._report(ticket)]

    def _admit(self) -> bool:
        """Waits if there is nothing to do. Returns whether to go on."""
        while not self._arriving.empty() or not (self._tickets or self.engine.loop.has_work):
            if (ticket := self._arriving.get()) is None:
                return False
            self._tickets.append(ticket)
            with self.engine.lock:
                for request in ticket.call.requests:
                    self.engine.loop.add(request)
        return True

    def _report(self, ticket: Ticket) -> bool:
        """Returns whether the call goes on."""
        try:
            if not ticket.is_closed:
                news, has_ended = ticket.call.news(), ticket.call.has_ended()
                if news or has_ended:
                    ticket.post(news, is_last=has_ended)
                return not has_ended
        except ApiError as error:
            self._fail(ticket, error)
        except Exception:
            _log.exception("a response could not be made")
            self._fail(ticket, ApiError(500, "the response could not be made; the server's log has the cause"))
        for request in ticket.call.requests:
            self.engine.loop.cancel(request)
        return False

    def _fail(self, ticket: Ticket, error: ApiError) -> None:
        ticket.post(error, is_last=True)
        ticket.is_closed = True
