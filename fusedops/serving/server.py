"""The listening socket, and the two threads behind it: uvicorn's, and the engine's."""

import ipaddress
import socket
import threading

import uvicorn

from fusedops.engine.engine import Engine
from fusedops.serving.app import Access, make_app
from fusedops.serving.worker import Worker

STALL_SECONDS = 30.0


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
            self.socket = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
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
        self._socket, self._worker = listener.socket, Worker(engine)
        app = make_app(self._worker, model, listener.access, max_requests)
        self._uvicorn = uvicorn.Server(uvicorn.Config(app, lifespan="off", ws="none", log_level="warning"))

    def run(self) -> None:
        """Runs the engine in this thread, until `stop` has been called and the open requests have their answers."""

        def serve() -> None:
            try:
                self._uvicorn.run([self._socket])
            finally:
                self._worker.stop()

        threading.Thread(target=serve, daemon=True).start()
        self._worker.run()

    def stop(self) -> None:
        self._uvicorn.should_exit = True
