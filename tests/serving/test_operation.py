"""What an operator sees, and what keeps one client from exhausting the server."""

import contextlib
import json
import logging
import re
import socket
import subprocess
import sys
import time

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families
from support.serving import ENDLESS, JSON, SHORT, connect, exchange, is_idle, wait_until, waiting

from fusedops.serving import connections, limits

HI = [{"role": "user", "content": "Hi"}]


def metrics_of(client, headers):
    with connect(client) as connection:
        connection.request("GET", "/metrics", headers=headers)
        text = connection.getresponse().read().decode()
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    assert {sample.labels["model_name"] for sample in samples} == {"small"}
    return {sample.name + sample.labels.get("finished_reason", ""): sample.value for sample in samples}


def test_the_metrics(client_of, tireless):
    client, key = client_of(tireless, api_key="secret"), {"Authorization": "Bearer secret"}
    assert exchange(client, "/metrics")[0] == 401
    for _ in range(2):
        client.completions.create(model="small", prompt="a" * 70, max_tokens=3, extra_body={"ignore_eos": True})
    expected = {
        "prompt_tokens_total": 140, "generation_tokens_total": 6, "request_success_totallength": 2,
        "prefix_cache_queries_total": 140, "prefix_cache_hits_total": 64, "num_requests_running": 0,
        "time_to_first_token_seconds_count": 2, "inter_token_latency_seconds_count": 4,
        "e2e_request_latency_seconds_count": 2, "request_generation_tokens_sum": 6, "kv_cache_usage_perc": 0,
    }  # fmt: skip
    metrics = metrics_of(client, key)
    assert {name: metrics[f"fusedops:{name}"] for name in expected} == expected
    with waiting(client, ENDLESS | {"n": 70}, key):
        wait_until(client, lambda _: metrics_of(client, key)["fusedops:num_requests_running"] == 64)
        metrics = metrics_of(client, key)
        assert (metrics["fusedops:num_requests_waiting"], metrics["fusedops:kv_cache_usage_perc"] > 0) == (6, True)
    wait_until(client, is_idle)
    assert metrics_of(client, key)["fusedops:request_success_totalabort"] == 70


def test_each_request_has_an_id_and_a_line_without_its_text(client, caplog):
    caplog.set_level(logging.INFO, "fusedops.serving")
    good = client.completions.create(model="small", prompt="secret", max_tokens=2, extra_body={"ignore_eos": True})
    with pytest.raises(openai.BadRequestError) as refusal:
        client.completions.create(model="small", prompt="a", extra_body={"secret": 1})
    assert exchange(client, "/secret%0Aforged")[0] == exchange(client, "/v1/models/secret")[0] == 404
    wait_until(client, lambda _: sum(record.name == "fusedops.serving" for record in caplog.records) >= 4)
    lines = [record.getMessage() for record in caplog.records if record.name == "fusedops.serving"]
    assert "secret" not in "".join(lines)
    by_id, seconds = dict(line.split(" ", 1) for line in lines), r"\d+\.\d+s"
    tokens = f"prompt_tokens=6 completion_tokens=2 first_token={seconds}"
    assert re.fullmatch(f"/v1/completions status=200 {tokens} total={seconds}", by_id[good._request_id])
    assert "status=400 error=unsupported_parameter" in by_id[refusal.value.request_id]


@pytest.mark.parametrize("hog", [{"n": 128}, {"prompt": ["a"] * 16, "n": 128, "stream": True}])
def test_a_call_that_fills_the_batch_leaves_room_for_another(client_of, tireless, hog):
    client = client_of(tireless)
    with waiting(client, ENDLESS | hog):
        wait_until(client, lambda health: health["pages"] >= 64)
        assert exchange(client, "/v1/completions", SHORT)[0] == 200
    wait_until(client, is_idle)


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        ("completions", SHORT | {"stop_token_ids": [1] * 49_152, "n": 128}, "at most 1024"),
        ("completions", {"prompt": ["a" * 99] * 16, "n": 128, "echo": True, "logprobs": 20}, "log-probabilities"),
        ("completions", SHORT | {"prompt": "a" * 40_000, "n": 128}, "tokens of prompts"),
        ("completions", SHORT | {"stop": [0] * 200_000}, "JSON values"),
        ("chat/completions", {"messages": HI * 5000}, "at most 4096"),
        ("chat/completions", {"messages": [{"role": "tool", "content": nested(200)}]}, "nested more than"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_body_past_a_limit(client_of, tireless, route, body, cause):
    status, response = exchange(client_of(tireless), f"/v1/{route}", body)
    assert (status, cause in response["error"]["message"]) == (400, True)


def test_only_log_probabilities_that_are_held_count_towards_their_limit(client, monkeypatch):
    monkeypatch.setattr(limits, "MAX_LOGPROBS_HELD", 2 * 950)
    body = {"model": "small", "prompt": "a", "max_tokens": 1000, "logprobs": 1, "extra_body": {"ignore_eos": True}}
    with pytest.raises(openai.BadRequestError, match="stream them"):
        client.completions.create(**body)
    chunks = client.completions.create(**body, stream=True)
    assert sum(len(chunk.choices[0].logprobs.tokens) for chunk in chunks) == 1000


def test_a_large_response_counts_towards_a_limit_until_it_has_been_read(client, client_of, babbler, monkeypatch):
    body = {"prompt": "a" * 99, "n": 8, "max_tokens": 0, "echo": True, "logprobs": 20}
    status, response = exchange(client, "/v1/completions", body)
    assert (status, len(response["choices"])) == (200, 8)
    monkeypatch.setattr(limits, "MAX_OPEN_RESPONSE_BYTES", 1000)
    limited = client_of(babbler)
    assert [exchange(limited, "/v1/completions", each)[0] for each in (body, SHORT)] == [429, 200]


def test_the_most_and_longest_stop_strings(client):
    stops = [f"{index}{'ab' * 2000}" for index in range(255)]
    body = {"prompt": "a", "n": 128, "stop": [*stops, "c"], "logit_bias": {"66": 100}}
    _, response = exchange(client, "/v1/completions", body)
    assert {(choice["text"], choice["finish_reason"]) for choice in response["choices"]} == {("", "stop")}


def test_clients_that_send_slowly_take_no_ones_place(client_of, babbler):
    client = client_of(babbler, max_requests=1)
    with connect(client) as slow:
        slow.request("POST", "/v1/completions", b"{", JSON | {"Content-Length": "9"})
        assert [exchange(client, "/v1/completions", SHORT)[0] for _ in range(2)] == [200, 200]


def test_large_bodies_share_a_limit_that_spares_small_ones(client_of, babbler, monkeypatch):
    monkeypatch.setattr(limits, "MAX_OPEN_BODY_BYTES", limits.SMALL_BODY_BYTES)
    client = client_of(babbler)
    padded = [json.dumps(SHORT).encode().ljust(blocks * limits.SMALL_BODY_BYTES) for blocks in (3, 1, 2, 2)]
    assert [exchange(client, "/v1/completions", body)[0] for body in padded] == [429, 200, 200, 200]


@pytest.mark.parametrize("sent", [b"", b"POST /v1/completions HTTP/1.1\r\nHost"])
def test_a_connection_that_asks_for_nothing_is_closed(client_of, babbler, monkeypatch, sent):
    monkeypatch.setattr(connections, "IDLE_SECONDS", 0.2)
    url = client_of(babbler).base_url
    with socket.create_connection((url.host, url.port), timeout=120) as idle:
        idle.sendall(sent)
        assert idle.recv(1) == b""


@pytest.mark.slow
def test_more_idle_connections_than_the_process_has_files(babbler, tmp_path):
    serve = [sys.executable, "-m", "fusedops", "serve", "--model", babbler, "--port", "0", "--name", "small"]
    with (log := tmp_path / "log").open("w") as file, contextlib.ExitStack() as stack:
        process = stack.enter_context(
            subprocess.Popen(["sh", "-c", 'ulimit -n 256; exec "$@"', "sh", *serve], stderr=file)
        )
        stack.callback(process.kill)
        while not (serving := re.search(r"serving small at (\S+)\n", log.read_text())):
            assert process.poll() is None
            time.sleep(0.1)
        client = stack.enter_context(openai.OpenAI(base_url=serving[1], api_key="unused", max_retries=0))
        for _ in range(600):
            stack.enter_context(socket.create_connection((client.base_url.host, client.base_url.port)))
        assert client.completions.create(model="small", **SHORT).usage.completion_tokens == 1
    assert len(log.read_text().partition(serving[0])[2].splitlines()) <= 1
