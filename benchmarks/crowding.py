"""A section of serving.py: how long a one-token request takes beside clients that each try to take the whole server."""

import argparse
import asyncio
import collections
import contextlib
import itertools
import json
import random
import statistics
import time
from collections.abc import AsyncIterator, Callable
from typing import Any
from urllib.parse import urlsplit

import psutil
from servers import Server, running_server

_MAX_FILES, _IDLE_CONNECTIONS = 256, 300
_SPARE_BYTES = 1 << 30  # The server may take so much more than it has when it is warm.
_PATIENCE_SECONDS = 8.0  # A greedy client leaves after this, and comes back.

Body = dict[str, Any]


def _chat(text: str, **fields: Any) -> Body:
    return {"messages": [{"role": "user", "content": text}], **fields}


def _slow_schema(rng: random.Random) -> Body:
    """Each has a title of its own, so that no cache can answer for it."""
    schema = {"title": str(rng.random()), "allOf": [{"type": "string", "pattern": f"a.{{{i}}}b"} for i in range(300)]}
    return _chat("Hi", response_format={"type": "json_schema", "json_schema": {"name": "slow", "schema": schema}})


def _prompts(rng: random.Random, tokens: int) -> list[list[int]]:
    return [rng.choices(range(200), k=tokens) for _ in range(16)]


_LOADS: dict[str, tuple[int, Callable[[random.Random], Body]]] = {  # With the number of clients of each.
    "n=128, no limit": (1, lambda _: _chat("Tell a story.", n=128, ignore_eos=True)),
    "slow schema": (6, _slow_schema),
    "49,152 stop ids": (1, lambda _: {"prompt": "a", "n": 128, "stop_token_ids": list(range(49_152))}),
    "echo, too large": (1, lambda rng: {"prompt": _prompts(rng, 500), "n": 128, "echo": True, "logprobs": 20}),
    "echo, just allowed": (1, lambda rng: {"prompt": _prompts(rng, 12), "n": 128, "echo": True, "logprobs": 20}),
    "long stop strings": (1, lambda rng: _chat("Hi", n=8, stop=[rng.randbytes(2048).hex() for _ in range(256)])),
}


async def _post(server: Server, body: Body) -> int:
    """Returns the status."""
    address, data = urlsplit(server.url), json.dumps(body).encode()
    route = "chat/completions" if "messages" in body else "completions"
    head = f"POST /v1/{route} HTTP/1.1\r\nHost: {address.hostname}\r\nConnection: close\r\n"
    reader, writer = await asyncio.open_connection(address.hostname, address.port)
    with contextlib.closing(writer):
        writer.write(f"{head}Content-Type: application/json\r\nContent-Length: {len(data)}\r\n\r\n".encode() + data)
        return int((await reader.read())[9:12])


async def _one_token_seconds(server: Server, count: int, rng: random.Random) -> list[float]:
    """Each asks something new, so that its prompt has to be computed."""
    seconds = []
    for _ in range(count):
        await asyncio.sleep(0.1 * rng.random())
        began = time.perf_counter()
        if (status := await _post(server, _chat(f"What is {rng.randrange(10**6)} squared?", max_tokens=1))) != 200:
            raise RuntimeError(f"a one-token request got the status {status}")
        seconds.append(time.perf_counter() - began)
    return seconds


@contextlib.asynccontextmanager
async def _crowd(server: Server, outcomes: collections.Counter[str], rng: random.Random) -> AsyncIterator[None]:
    async def client(name: str, make_body: Callable[[random.Random], Body]) -> None:
        while True:
            try:
                outcomes[f"{name}: {await asyncio.wait_for(_post(server, make_body(rng)), _PATIENCE_SECONDS)}"] += 1
            except asyncio.TimeoutError:
                outcomes[f"{name}: left"] += 1
            await asyncio.sleep(1)

    address = urlsplit(server.url)
    idle = [await asyncio.open_connection(address.hostname, address.port) for _ in range(_IDLE_CONNECTIONS)]
    clients = [asyncio.create_task(client(name, make)) for name, (count, make) in _LOADS.items() for _ in range(count)]
    yield
    for each in clients:
        if not each.cancel():
            each.result()
    for _, writer in idle:
        writer.close()


async def _measure(server: Server, rounds: int, count: int) -> None:
    rng, outcomes = random.Random(0), collections.Counter[str]()
    # A cache's pages and a full step's buffers take memory from their first use on, so they are used once first.
    await _post(server, {"prompt": _prompts(rng, 500), "n": 4, "max_tokens": 8, "temperature": 1})
    await _post(server, _chat("Hi", choices=["a", "b"], logprobs=True))
    await asyncio.sleep(3)
    before = server.process.memory_info()
    server.process.rlimit(psutil.RLIMIT_DATA, (before.data + _SPARE_BYTES,) * 2)
    alone, beside, after = [], [], []
    for _ in range(rounds):
        alone.append(statistics.median(await _one_token_seconds(server, count, rng)))
        async with _crowd(server, outcomes, rng):
            await asyncio.sleep(1)
            beside.append(await _one_token_seconds(server, 6 * count, rng))
        await asyncio.sleep(7)  # A schema's trial ends, and then the server frees what it no longer needs.
        after.append(f"{server.process.memory_info().rss / 1e6:.0f}")
    ratios = sorted(each / own for own, times in zip(alone, beside, strict=True) for each in times)
    in_crowd, ninetieth = statistics.median(itertools.chain(*beside)), ratios[len(ratios) * 9 // 10]
    print(f"one token: {statistics.median(alone) * 1e3:.0f} ms alone, {in_crowd * 1e3:.0f} ms in the crowd")
    print(f"  median {statistics.median(ratios):.1f}x, 90th percentile {ninetieth:.1f}x, worst {ratios[-1]:.1f}x")
    print(f"memory: {before.rss / 1e6:.0f} MB before, and {', '.join(after)} MB after each round")
    print(f"log: {server.log.stat().st_size / 1e3:.0f} kB; the crowd got {dict(sorted(outcomes.items()))}")


def crowded(args: argparse.Namespace) -> None:
    """The server has 256 files, and a cap on its memory. The crowd also holds 300 connections that send nothing."""
    with running_server(args, "--cache-tokens", "4096", max_files=_MAX_FILES) as server:
        asyncio.run(_measure(server, *((1, 1) if args.tiny else (3, 11))))
