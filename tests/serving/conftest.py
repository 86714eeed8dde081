import contextlib
import threading

import openai
import pytest
from support.chat_models import write_babbler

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


@pytest.fixture(params=["whole", "streamed"])
def chat(request):
    """Asks for a chat completion, whole or put together from its chunks by the client."""
    ask = {"model": "small", "messages": [{"role": "user", "content": "Hi"}]}
    if request.param == "whole":
        return lambda client, **body: client.chat.completions.create(**ask | body)

    def from_chunks(client, **body):
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in client.chat.completions.create(**ask | body, stream=True, stream_options={"include_usage": True}):
            state.handle_chunk(chunk)
        return state.current_completion_snapshot

    return from_chunks


@pytest.fixture(scope="module")
def tireless(tmp_path_factory):
    """Its context is too long for an answer to fill it within a test."""
    folder = tmp_path_factory.mktemp("tireless")
    write_babbler(folder, max_position_embeddings=10**6)
    return folder
