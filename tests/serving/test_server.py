"""The server's guards and limits, clients that leave, and how it starts and stops."""

import json
import os
import re
import signal
import subprocess
import sys
from unittest import mock

import openai
import pytest
import torch
from support.serving import ENDLESS, JSON, SHORT, exchange, is_idle, wait_until, waiting

from fusedops import cli
from fusedops.serving import limits, server


@pytest.mark.parametrize(
    ("host", "status"),
    [("localhost:1", 200), ("[::1]:80", 200), ("127.0.0.1", 200), ("site.example", 403), ("localhost.example:1", 403)],
)
def test_the_host_header(client, host, status):
    for path, body in (("/health", None), ("/v1/models", None), ("/v1/completions", SHORT)):
        assert exchange(client, path, body, JSON | {"Host": host})[0] == status


def test_the_api_key(client_of, babbler):
    client = client_of(babbler, api_key="secret")
    assert client.completions.create(model="small", **SHORT).usage.completion_tokens == 1
    for key in ({}, {"Authorization": "Bearer secre"}, {"Authorization": "Bearer é"}, {"Authorization": "secret"}):
        for path, body in (("/v1/models", None), ("/v1/models/small", None), ("/v1/completions", SHORT)):
            assert exchange(client, path, body, JSON | key)[0] == 401
    assert exchange(client, "/health")[0] == 200


@pytest.mark.parametrize(
    ("options", "cause"), [(["--host", "0.0.0.0"], "needs --api-key"), (["--api-key", ""], "must be printable")]
)
def test_an_unsafe_start_is_refused_before_the_model_is_looked_for(capsys, monkeypatch, options, cause):
    monkeypatch.delenv("FUSEDOPS_API_KEY", raising=False)
    assert cli.main(["serve", "--model", "./absent", *options]) == 1
    assert cause in capsys.readouterr().err


def test_a_port_that_is_taken(client, capsys):
    assert cli.main(["serve", "--model", "./absent", "--port", str(client.base_url.port)]) == 1
    assert "cannot listen on 127.0.0.1" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("body", "headers", "status"),
    [
        (b"{", JSON, 400),
        (b"[]", JSON, 400),
        (b"\xff", JSON, 400),
        (b"[" * 100_000, JSON, 400),
        (b'{"prompt": "\\ud800"}', JSON, 400),
        (b'{"prompt": "a", "\\ud800": 1}', JSON, 400),
        (b'{"prompt": "a", "top_p": NaN}', JSON, 400),
        ({"prompt": [1, "a"]}, JSON, 400),
        ({"prompt": [None, {}]}, JSON, 400),
        ({"prompt": ["a"] * 17, "n": 128}, JSON, 400),
        (SHORT, {"Content-Type": "text/plain"}, 415),
        (b"", JSON | {"Content-Length": str(limits.MAX_BODY_BYTES + 1)}, 413),  # It does not wait for the rest.
        ([b" " * limits.MAX_BODY_BYTES, b" "], JSON, 413),
        (b"\xef\xbb\xbf" + json.dumps(SHORT).encode(), JSON, 200),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_bodies(client, body, headers, status):
    actual, response = exchange(client, "/v1/completions", body, headers)
    assert (actual, "error" in response) == (status, status != 200)


def test_a_body_that_never_comes(client, monkeypatch):
    monkeypatch.setattr(limits, "BODY_SECONDS", 0.05)
    assert exchange(client, "/v1/completions", b"{", JSON | {"Content-Length": "9"})[0] == 408


def test_an_unknown_route(client):
    assert exchange(client, "/docs") == (404, {"error": mock.ANY})


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_and_clients_that_leave(client_of, tireless, stream):
    client = client_of(tireless, max_requests=2, max_batch=1)
    with waiting(client, ENDLESS | {"stream": stream}), waiting(client, ENDLESS | {"stream": stream}):
        wait_until(client, lambda health: health["requests"] == 2 and health["pages"])
        with pytest.raises(openai.RateLimitError, match="2 open requests"):
            client.completions.create(model="small", **SHORT)
    wait_until(client, is_idle)
    assert exchange(client, "/v1/completions", SHORT)[0] == 200


def test_the_limit_on_open_sequences(client_of, tireless, monkeypatch):
    monkeypatch.setattr(limits, "MAX_OPEN_SEQUENCES", 4)
    client = client_of(tireless)
    with waiting(client, ENDLESS | {"n": limits.FREE_SEQUENCES + 4}):
        wait_until(client, lambda health: health["pages"])
        assert [exchange(client, "/v1/completions", SHORT | {"n": n})[0] for n in (9, 8)] == [429, 200]


def test_a_client_that_stops_reading_frees_its_request(client_of, tireless, monkeypatch):
    monkeypatch.setattr(server, "STALL_SECONDS", 0.5)
    client = client_of(tireless)
    with waiting(client, ENDLESS | {"stream": True, "n": 8, "logprobs": 20}):
        wait_until(client, lambda health: health["pages"])
        wait_until(client, is_idle)


def test_a_step_that_fails_spares_later_requests(client):
    with mock.patch.object(torch, "from_numpy", side_effect=MemoryError):
        assert exchange(client, "/v1/completions", SHORT)[0] == 500
    assert exchange(client, "/v1/completions", SHORT)[0] == 200
    wait_until(client, is_idle)


@pytest.mark.slow
def test_sigterm_lets_a_running_answer_finish(babbler):
    command = [sys.executable, "-m", "fusedops", "serve", "--model", babbler, "--port", "0", "--name", "small"]
    environment = os.environ | {"FUSEDOPS_API_KEY": "secret"}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            url = next(match[1] for line in process.stderr if (match := re.search(r"serving small at (\S+)", line)))
            client = openai.OpenAI(base_url=url, api_key="secret", max_retries=0)
            assert exchange(client, "/v1/models")[0] == 401
            options = {"stream": True, "stream_options": {"include_usage": True}, "extra_body": {"ignore_eos": True}}
            chunks = client.completions.create(model="small", prompt="a", max_tokens=1000, n=8, **options)
            next(chunks)
            process.send_signal(signal.SIGTERM)
            assert list(chunks)[-1].usage.completion_tokens == 8000
            assert process.wait(120) == 0
            assert re.findall(r"status=(\d+)|Traceback", process.stderr.read()) == ["401", "200"]
        finally:
            process.kill()
