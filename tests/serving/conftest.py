import contextlib
import threading

import openai
import pytest

from fusedops.engine.engine import Engine
from fusedops.serving.server import Listener, Server


@contextlib.contextmanager
def _running(folder, api_key=None, max_requests=64, **options):
    listener = Listener("127.0.0.1", 0, api_key)
    server = Server(listener, Engine(folder, **options), "small", max_requests)
    (thread := threading.Thread(target=server.run, daemon=True)).start()
    with openai.OpenAI(base_url=listener.url, api_key=api_key or "unused", max_retries=0, timeout=120) as client:
        yield client
    server.stop()
    thread.join(120)
    assert not thread.is_alive()


@pytest.fixture(scope="module")
def client(babbler):
    """The official client, on a real server."""
    with _running(babbler) as client:
        yield client


@pytest.fixture
def client_of():
    """The same for a server of the test's own."""
    with contextlib.ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(_running(*args, **options))
