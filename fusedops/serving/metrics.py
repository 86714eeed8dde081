"""What `/metrics` reports. The names are vLLM's, with our prefix, so its dashboards need little change."""

from typing import Any

import prometheus_client
from prometheus_client import Counter, Gauge, Histogram

from fusedops.engine.engine import Engine
from fusedops.engine.request import Request

CONTENT_TYPE = prometheus_client.CONTENT_TYPE_LATEST

_SECONDS = [step * 10.0**power for power in range(-3, 4) for step in (1, 2.5, 5)]
_TOKENS = [step * 10**power for power in range(6) for step in (1, 2, 5)]


class Metrics:
    """A "request" here is one sequence, as in vLLM, so a body with `n=4` counts as four."""

    def __init__(self, engine: Engine, model: str) -> None:
        self._registry, self._model, self._preemptions_seen = prometheus_client.CollectorRegistry(), model, 0
        self._loop = loop = engine.loop
        for name, meaning, read in (
            ("num_requests_running", "Sequences in the batch.", lambda: len(loop.scheduler.running)),
            ("num_requests_waiting", "Sequences that wait for a row.", lambda: len(loop.scheduler.waiting)),
            ("kv_cache_usage_perc", "The share of the KV cache that they hold, from 0 to 1.", self._cache_usage),
        ):
            self._add(Gauge, name, meaning).set_function(read)
        self._prompt_tokens = self._add(Counter, "prompt_tokens", "Tokens of prompts that have been read.")
        self._generation_tokens = self._add(Counter, "generation_tokens", "Tokens generated.")
        self._preemptions = self._add(
            Counter, "num_preemptions", "Times that a sequence gave up its row and its pages."
        )
        self._cache_queries = self._add(Counter, "prefix_cache_queries", "Tokens looked for in the prefix cache.")
        self._cache_hits = self._add(Counter, "prefix_cache_hits", "Tokens found in the prefix cache.")
        self._ended = Counter(
            "fusedops:request_success", "Sequences that have ended.", ["model_name", "finished_reason"],
            registry=self._registry,
        )  # fmt: skip
        self._first_token, self._between_tokens, self._whole = (
            self._add(Histogram, f"{name}_seconds", meaning, buckets=_SECONDS)
            for name, meaning in (
                ("time_to_first_token", "From a body's arrival to a sequence's first token."),
                ("inter_token_latency", "Between two steps that gave a body tokens."),
                ("e2e_request_latency", "From a body's arrival to a sequence's end."),
            )
        )
        self._prompt_lengths = self._add(Histogram, "request_prompt_tokens", "Of each prompt.", buckets=_TOKENS)
        self._answer_lengths = self._add(Histogram, "request_generation_tokens", "Of each answer.", buckets=_TOKENS)

    def text(self) -> bytes:
        return prometheus_client.generate_latest(self._registry)

    def note_step(self, generated: int) -> None:
        preemptions = self._loop.scheduler.preemptions  # A failed step makes a new scheduler, which counts from 0.
        self._generation_tokens.inc(generated)
        self._preemptions.inc(max(preemptions - self._preemptions_seen, 0))
        self._preemptions_seen = preemptions

    def note_prompt(self, request: Request, seconds: float) -> None:
        self._prompt_tokens.inc(request.prompt_length)
        self._cache_queries.inc(request.prompt_length)
        self._cache_hits.inc(request.sequence.cached_tokens or 0)
        if request.answered:
            self._first_token.observe(seconds)

    def note_pause(self, seconds: float) -> None:
        self._between_tokens.observe(seconds)

    def note_end(self, request: Request, seconds: float) -> None:
        self._ended.labels(self._model, request.finish_reason or "abort").inc()
        if request.finish_reason is not None:
            self._whole.observe(seconds)
            self._prompt_lengths.observe(request.prompt_length)
            self._answer_lengths.observe(request.answered)

    def _cache_usage(self) -> float:
        pool = self._loop.scheduler.pool
        return pool.held / pool.count

    def _add(self, kind: Any, name: str, meaning: str, **options: Any) -> Any:
        return kind(f"fusedops:{name}", meaning, ["model_name"], registry=self._registry, **options).labels(self._model)
