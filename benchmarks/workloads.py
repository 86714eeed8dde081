"""Batches of sampled requests with mixed lengths, as a server gets them."""

import random
from collections.abc import Callable
from typing import NamedTuple

from fusedops import LLM, SamplingParams
from fusedops.bench.timing import wall_seconds

TEMPERATURE = 0.6
# The number of requests, and the range of both their prompts' and their answers' lengths.
WORKLOADS = {"cpu": (64, 8, 128), "nano-vllm": (256, 100, 1024), "tiny": (5, 2, 6)}


class Request(NamedTuple):
    prompt: list[int]
    new_tokens: int


Rival = Callable[[list[Request]], list[list[int]]]


def requests_of(workload: str, vocab: int) -> list[Request]:
    (count, shortest, longest), rng = WORKLOADS[workload], random.Random(0)
    return [
        Request(rng.choices(range(vocab), k=rng.randint(shortest, longest)), rng.randint(shortest, longest))
        for _ in range(count)
    ]


def with_llm(llm: LLM, requests: list[Request]) -> list[list[int]]:
    params = [SamplingParams(TEMPERATURE, max_tokens=request.new_tokens, ignore_eos=True) for request in requests]
    return [completion.token_ids for completion in llm.generate([request.prompt for request in requests], params)]


def tokens_per_second(rival: Rival, requests: list[Request]) -> float:
    """Counts only the tokens that the requests asked for."""
    answers = []
    rival([Request([1, 2, 3], 3)] * 2)
    seconds = wall_seconds(lambda: answers.extend(rival(requests)))
    if [len(answer) for answer in answers] != [request.new_tokens for request in requests]:
        raise RuntimeError("the answers do not have the lengths that were asked for")
    return sum(map(len, answers)) / seconds
