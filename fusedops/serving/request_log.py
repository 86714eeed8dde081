"""Gives each request an id, and one line in the log that has none of its text."""

import logging
import time
import uuid
from dataclasses import dataclass, field

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fusedops.serving.connections import ListeningSocket
from fusedops.serving.worker import Ticket

_log = logging.getLogger("fusedops.serving")

_PROBES = ("/health", "/metrics")  # Machines ask for these every few seconds, so only a failure is worth a line.


@dataclass
class Record:
    """The app finds this in the request's scope, and adds what it learns."""

    id: str = field(default_factory=lambda: f"req_{uuid.uuid4().hex}")
    began: float = field(default_factory=time.monotonic)
    status: int = 500
    code: str | None = None  # Of an error, which in a stream may come after the status.
    ticket: Ticket | None = None

    def line(self, route: str) -> str:
        words = [self.id, route, f"status={self.status}", *([f"error={self.code}"] if self.code else [])]
        if (ticket := self.ticket) is not None:
            words += [f"prompt_tokens={ticket.call.prompt_tokens}", f"completion_tokens={ticket.generated}"]
            words += [f"first_token={ticket.first_token_at - self.began:.3f}s"] if ticket.first_token_at else []
        return " ".join([*words, f"total={time.monotonic() - self.began:.3f}s"])


class RequestLog:
    """ASGI middleware. It also tells the listening socket which connections are in use."""

    def __init__(self, app: ASGIApp, listening: ListeningSocket) -> None:
        self._app, self._listening = app, listening

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record = scope["record"] = Record()
        client = tuple(scope["client"] or ())

        async def noted_receive() -> Message:
            message = await receive()
            if message["type"] == "http.request" and not message.get("more_body"):
                self._listening.note_request(client, is_whole=True)
            return message

        async def noted_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                record.status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", record.id.encode())]
            await send(message)

        self._listening.note_request(client, is_whole=False)
        try:
            await self._app(scope, noted_receive, noted_send)
        finally:
            self._listening.note_response(client)
            # The route's own path stands for the client's, which could hold any text.
            route = getattr(scope.get("route"), "path", "-")
            if route not in _PROBES or record.status != 200:
                _log.info(record.line(route))
