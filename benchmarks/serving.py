"""What a schema and the server cost beside plain `LLM`, and how the server stands up to bad clients."""

import argparse
import asyncio
import functools
import json
import random
import re
import time
from typing import Any

import openai
from crowding import crowded
from servers import running_server
from workloads import TEMPERATURE, Request, requests_of, with_llm

from fusedops import LLM, SamplingParams
from fusedops.bench.timing import Ratio, processor_name, take_turns

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TEXT = {"type": "string", "minLength": 20, "maxLength": 60}
_PERSON = {"name": _TEXT, "age": {"type": "integer"}, "hobby": _TEXT, "city": {"enum": ["Oslo", "Rome"]}}
SCHEMA = {
    "type": "array",
    "items": {"type": "object", "properties": _PERSON, "required": list(_PERSON), "additionalProperties": False},
    "minItems": 100,  # No answer ends before its limit, so both sides decode equally many tokens.
}


def schema(args: argparse.Namespace) -> None:
    llm, seeds = LLM(args.model, quant=args.quant), iter(range(10**6))

    def answer(batch: int, **settings: Any) -> None:
        params = [SamplingParams(TEMPERATURE, seed=next(seeds), max_tokens=48, **settings) for _ in range(batch)]
        if any(each.finish_reason != "length" for each in llm.generate(["People, in JSON:"] * batch, params)):
            raise RuntimeError("an answer ended early")

    for batch, rounds in ((1, 31), (64, 7)):
        rivals = {
            "free": functools.partial(answer, batch, ignore_eos=True),
            "schema": functools.partial(answer, batch, json_schema=SCHEMA),
        }
        take_turns(rivals, 1)
        times = take_turns(rivals, 1 if args.tiny else rounds, budget=600)
        speed = 48 * batch / min(times["free"])
        print(f"batch {batch}: {speed:.0f} tokens/s; with a schema {Ratio.of(times['schema'], times['free'])}")


async def _with_clients(url: str, requests: list[Request]) -> None:
    """Each streams its answer."""

    async def ask(request: Request) -> None:
        chunks = await client.completions.create(
            model="model", prompt=request.prompt, max_tokens=request.new_tokens, temperature=TEMPERATURE, stream=True,
            stream_options={"include_usage": True}, extra_body={"ignore_eos": True},
        )  # fmt: skip
        usage = [chunk.usage async for chunk in chunks][-1]
        if usage is None or usage.completion_tokens != request.new_tokens:
            raise RuntimeError("an answer does not have the length that was asked for")

    async with openai.AsyncOpenAI(base_url=url, api_key="unused") as client:
        await asyncio.gather(*map(ask, requests))


def throughput(args: argparse.Namespace) -> None:
    """The clients run on the server's own cores."""
    llm, rng = LLM(args.model, quant=args.quant), random.Random(0)
    workload = requests_of("tiny" if args.tiny else "cpu", llm.model.vocab_size)

    def fresh() -> list[Request]:
        """Otherwise later rounds would find their prompts in the cache."""
        return [each._replace(prompt=rng.sample(each.prompt, len(each.prompt))) for each in workload]

    with running_server(args) as (url, _, _):
        rivals = {"LLM": lambda: with_llm(llm, fresh()), "server": lambda: asyncio.run(_with_clients(url, fresh()))}
        take_turns(rivals, 1)
        times = take_turns(rivals, 1 if args.tiny else 5, budget=600)
    speed, ratio = (
        sum(each.new_tokens for each in workload) / min(times["LLM"]),
        Ratio.of(times["server"], times["LLM"]),
    )
    print(f"{len(workload)} requests: LLM {speed:.0f} tokens/s; as many streaming clients {ratio}")


async def _misbehave(url: str, rng: random.Random) -> None:
    """Half of the requests are sound. The others have a bad body, or leave before or during their answer."""
    body: dict[str, Any] = {"prompt": rng.choices(range(200), k=rng.randint(1, 20)), "max_tokens": rng.randint(1, 6)}
    body |= {"stream": rng.random() < 0.5, "n": rng.randint(1, 2), "logprobs": rng.choice([None, 2])}
    body |= rng.choice([{}, {"regex": f"[a-z]{{{rng.randint(1, 500)}}}"}])
    kind = rng.choice(["sound"] * 4 + ["leaves", "leaves", "cut off", "bad"])
    if kind == "leaves":
        body["max_tokens"] = 500
    elif kind == "bad":
        body[rng.choice(["top_p", "regex", "unknown"])] = "("
    data, (host, port) = json.dumps(body).encode(), re.findall(r"//(.*):(\d+)", url)[0]
    head = f"POST /v1/completions HTTP/1.1\r\nHost: {host}\r\nConnection: close\r\nContent-Type: application/json\r\n"
    reader, writer = await asyncio.open_connection(host, port)
    writer.write(f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + (data[:9] if kind == "cut off" else data))
    if kind in ("leaves", "cut off"):
        await asyncio.sleep(rng.random() / 2)
    elif not (response := await reader.read()).startswith(b"HTTP/1.1 200" if kind == "sound" else b"HTTP/1.1 400"):
        raise RuntimeError(f"a {kind} request got {response[:300]!r}")
    writer.close()


def soak(args: argparse.Namespace) -> None:
    """The cache is small, since a large one takes ever more memory until all of its pages have been written."""
    rng, count = random.Random(0), 1 if args.tiny else 20

    async def clients(url: str) -> None:
        async def client() -> None:
            for _ in range(count):
                await _misbehave(url, rng)

        await asyncio.gather(*(client() for _ in range(25)))

    with (
        running_server(args, "--cache-tokens", "1024") as (url, process, _),
        openai.OpenAI(base_url=url.removesuffix("/v1"), api_key="unused") as client,
    ):
        for part in range(1, 5):
            asyncio.run(clients(url))
            time.sleep(1)
            health: Any = client.get("/health", cast_to=object)
            held = f"{health['pages']} pages held, {health['requests']} open, {process.num_fds()} files"
            print(f"after {25 * count * part} requests: {held}, {process.memory_info().rss / 1e6:.0f} MB")


def main() -> None:
    sections = {section.__name__: section for section in (schema, throughput, soak, crowded)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=sections, default=list(sections))
    parser.add_argument("--model", default=SMOLLM2)
    parser.add_argument("--quant")
    parser.add_argument("--tiny", action="store_true", help="only check that it runs")
    args = parser.parse_args()
    print(f"{processor_name()}; {args.model}")
    for name in args.only:
        sections[name](args)


if __name__ == "__main__":
    main()
