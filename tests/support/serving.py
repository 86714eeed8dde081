"""Talks to a running server over plain HTTP, as clients that misbehave do."""

import contextlib
import http.client
import json
import socket
import time

JSON = {"Content-Type": "application/json"}
SHORT = {"prompt": "a", "max_tokens": 1}
ENDLESS = {"prompt": "a", "max_tokens": 10**6, "ignore_eos": True}


def connect(client):
    return contextlib.closing(http.client.HTTPConnection(client.base_url.host, client.base_url.port, timeout=120))


def exchange(client, path, body=None, headers=JSON):
    with connect(client) as connection:
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, headers)
        response = connection.getresponse()
        return response.status, json.load(response)


@contextlib.contextmanager
def waiting(client, body, headers=JSON):
    """A client that has asked, reads nothing, and leaves at the end."""
    with connect(client) as connection:
        connection.connect()
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.request("POST", "/v1/completions", json.dumps(body), JSON | headers)
        yield


def wait_until(client, condition):
    deadline = time.monotonic() + 120
    while not condition(health := exchange(client, "/health")[1]):
        assert time.monotonic() < deadline, health
        time.sleep(0.01)


def is_idle(health):
    return health["requests"] == health["pages"] == 0
