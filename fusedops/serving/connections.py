"""Keeps connections that ask for nothing from using up the process's files."""

import asyncio
import contextlib
import resource
import socket
import time
from dataclasses import dataclass
from typing import Any

import psutil

IDLE_SECONDS = 10.0  # For the headers of a request to arrive.
MAX_CONNECTIONS = 16384
_SPARE_FILES = 32  # For the rest of the program.
_HEADROOM = 16  # A connection takes a few turns of the event loop to close, and others are accepted meanwhile.

Address = tuple[str, int]


@dataclass
class _Connection:
    socket: socket.socket
    idle_since: float | None  # None while a request is being read or answered.
    is_answered: bool = False
    is_closing: bool = False

    def close(self) -> None:
        """asyncio then reads the end of the input, sends what it still has to, and closes the socket."""
        self.is_closing = True
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RD)


class ListeningSocket(socket.socket):
    """uvicorn has no time limit for a request's headers, and asyncio accepts connections until the files run out.

    Near the limit, the oldest connection that is not being answered makes way for a new one.
    """

    def __init__(self, family: int) -> None:
        super().__init__(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
        self._connections: dict[Address, _Connection] = {}
        self._timer: asyncio.TimerHandle | None = None
        files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        free_files = MAX_CONNECTIONS if files == resource.RLIM_INFINITY else files - psutil.Process().num_fds()
        self._most = max(min(free_files - _SPARE_FILES, MAX_CONNECTIONS), 2 * _HEADROOM)

    def accept(self) -> tuple[socket.socket, Any]:
        if len(self._connections) >= self._most - _HEADROOM:
            self._make_room()
        accepted, address = super().accept()
        if len(self._connections) >= self._most:  # All are being answered, so this client is turned away.
            accepted.close()
            raise BlockingIOError
        self._connections.pop(address[:2], None)
        self._connections[address[:2]] = _Connection(accepted, time.monotonic())
        self._timer = self._timer or asyncio.get_running_loop().call_later(IDLE_SECONDS / 4, self._close_idle)
        return accepted, address

    def note_request(self, client: Address, *, is_whole: bool) -> None:
        if connection := self._connections.get(client):
            connection.idle_since, connection.is_answered = None, is_whole

    def note_response(self, client: Address) -> None:
        if connection := self._connections.pop(client, None):
            connection.idle_since, connection.is_answered = time.monotonic(), False
            self._connections[client] = connection

    def _forget_closed(self) -> None:
        self._connections = {client: each for client, each in self._connections.items() if each.socket.fileno() >= 0}

    def _make_room(self) -> None:
        self._forget_closed()
        staying = [each for each in self._connections.values() if not each.is_closing]
        oldest = next((each for each in staying if not each.is_answered), None)
        if oldest is not None and len(staying) >= self._most - _HEADROOM:
            oldest.close()
        if len(self._connections) >= self._most and not all(each.is_answered for each in self._connections.values()):
            raise BlockingIOError  # The event loop tries again once it has closed some.

    def _close_idle(self) -> None:
        self._forget_closed()
        for each in self._connections.values():
            if each.idle_since is not None and time.monotonic() - each.idle_since > IDLE_SECONDS:
                each.close()
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(IDLE_SECONDS / 4, self._close_idle) if self._connections else None
