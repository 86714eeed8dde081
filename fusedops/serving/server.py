"""The listening socket, and the two threads behind it: uvicorn's, and the engine's."""

import asyncio
import ctypes
import gc
import ipaddress
import socket
import threading
from typing import Any

import uvicorn
from starlette.types import Receive, Scope, Send

from fusedops.engine.engine import Engine
from fusedops.serving.access import Access
from fusedops.serving.app import Intake, make_app
from fusedops.serving.connections import ListeningSocket
from fusedops.serving.lanes import Lanes
from fusedops.serving.metrics import Metrics
from fusedops.serving.request_log import RequestLog
from fusedops.serving.worker import Worker

STALL_SECONDS = 30.0
_TIDYING_SECONDS = 2.0


class Listener:
    """Making one takes the port, so that a bad address is refused before a model loads."""

    def __init__(self, host: str, port: int, api_key: str | None) -> None:
        if api_key is not None and not (
            api_key.isascii() and api_key.isprintable() and api_key.strip() == api_key != ""
        ):
            raise ValueError("the API key must be printable ASCII, with no space at either end")
        try:
            family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            is_loopback = ipaddress.ip_address(address[0]).is_loopback
            if not is_loopback and api_key is None:
                raise ValueError(f"other machines can reach {host}, so it needs --api-key or FUSEDOPS_API_KEY")
            self.socket = ListeningSocket(family)
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self.socket.bind(address)
            self.socket.listen()
        except OSError as error:
            raise OSError(f"cannot listen on {host}, port {port}: {error}") from error
        # Linux then ends a connection whose client has stopped reading, which to the app is a client that has left.
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(STALL_SECONDS * 1000))
        names = {"localhost", "127.0.0.1", "::1", host.lower(), str(address[0])}
        self.access = Access(names if is_loopback else None, api_key)
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self.socket.getsockname()[1]}/v1"


class Server:
    def __init__(self, listener: Listener, engine: Engine, model: str, max_requests: int) -> None:
        metrics = Metrics(engine, model)
        self._socket, self._worker, self._lanes = (
            listener.socket,
            Worker(engine, metrics),
            Lanes(engine.requests, model),
        )
        self._intake = Intake(self._worker, self._lanes, max_requests)
        self._app = RequestLog(make_app(self._intake, metrics, model, listener.access), listener.socket)
        self._tidying: asyncio.TimerHandle | None = None
        # Only asyncio's own event loop calls our socket's `accept`, and a connection is known by its true address.
        options: dict[str, Any] = {"loop": "asyncio", "proxy_headers": False, "interface": "asgi3"}
        config = uvicorn.Config(self._serve, lifespan="off", ws="none", log_level="error", **options)
        self._uvicorn = uvicorn.Server(config)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._app(scope, receive, send)
        finally:
            if scope["method"] == "POST" and self._tidying is None:
                self._tidying = asyncio.get_running_loop().call_later(_TIDYING_SECONDS, self._tidy)

    def _tidy(self) -> None:
        """Once no request is open, what the last ones took goes back to the system. glibc would keep it."""
        self._tidying = None
        if not self._intake.requests.used:
            gc.collect()
            if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
                trim(0)

    def run(self) -> None:
        """Runs the engine in this thread, until `stop` has been called and the open requests have their answers."""

        def serve() -> None:
            try:
                self._uvicorn.run([self._socket])
            finally:
                self._lanes.close()
                self._worker.stop()

        threading.Thread(target=serve, daemon=True).start()
        self._worker.run()

    def stop(self) -> None:
        self._uvicorn.should_exit = True
