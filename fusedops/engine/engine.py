"""A model with its tokenizer and its loop, which runs requests. `LLM`, the commands and lm-eval are fronts to this."""

import collections
import inspect
import numbers
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import Any

import torch

from fusedops.engine.assembly import MAX_BATCH, assemble
from fusedops.engine.chat import Conversation
from fusedops.engine.defaults import Defaults, checkpoint_defaults
from fusedops.engine.params import Completion
from fusedops.engine.request import Request
from fusedops.engine.request_builder import Prompt, RequestBuilder
from fusedops.engine.tokenizer import Tokenizer
from fusedops.models.devices import traits_of
from fusedops.models.loader.finding import resolve
from fusedops.models.loader.tokenizer_files import has_tokenizer
from fusedops.models.loading import load, usable_device
from fusedops.models.prompts import refuse_unordered
from fusedops.native import forking

_LATENCY_ROWS = 16  # Up to here a GPU's lean kernels serve every decode step.
_MOST_HELD_BACK = 4096  # Requests that may be started or finished while an earlier one still runs.
_DRAFT_OPTIONS = ("device", "dtype", "quant", "group_size", "process_group", "cache_dtype", "progress", "optimize")


class Engine:
    """Takes the arguments of `LLM`. A caller that has loaded the tokenizer already can pass it in."""

    def __init__(
        self, source: str | os.PathLike[str], loaded_tokenizer: Tokenizer | None = None, /,
        max_batch: int | None = None, cache_tokens: int | None = None, speculate: str | os.PathLike[str] | None = None,
        checkpoint_sampling: bool = True, **load_options: Any,
    ) -> None:  # fmt: skip
        for name, size, most in (("max_batch", max_batch, MAX_BATCH), ("cache_tokens", cache_tokens, 2**30)):
            if size is not None and not (isinstance(size, numbers.Integral) and 1 <= size <= most):
                raise ValueError(f"{name} must be an integer from 1 to {most}, got {size!r}")
        inspect.signature(load).bind(source, **load_options)  # This refuses an unknown keyword before any download.
        cache_tokens = cache_tokens and int(cache_tokens)
        self._max_batch = int(max_batch or traits_of(usable_device(load_options.get("device", "cpu"))).max_batch)
        load_options.setdefault("optimize", "latency" if self._max_batch <= _LATENCY_ROWS else "throughput")
        folder = resolve(source, load_options.pop("revision", None), tokenizer=True)
        draft_folder = None if speculate is None or speculate == "lookup" else resolve(speculate)
        defaults = checkpoint_defaults(folder) if checkpoint_sampling else Defaults()

        self.model = model = load(folder, **load_options)
        proposer: Any = speculate
        if draft_folder is not None:
            proposer = load(
                draft_folder, **{name: load_options[name] for name in _DRAFT_OPTIONS if name in load_options}
            )._decoder
        self.loop = assemble(model._decoder, self._max_batch, cache_tokens, proposer)
        self.tokenizer = loaded_tokenizer or (
            Tokenizer(folder, model.context_length) if has_tokenizer(folder) else None
        )
        # Fine-tuned chat models often name their end of turn only in the tokenizer.
        end_of_turn = None if self.tokenizer is None else self.tokenizer.hf.eos_token_id
        eos_ids = model.eos_token_ids if end_of_turn is None else model.eos_token_ids | {end_of_turn}
        eos_ids |= frozenset() if self.tokenizer is None else self.tokenizer.reply_format.end_ids
        sizes = model.vocab_size, model.context_length, self.loop.scheduler.tables.longest
        self.requests = RequestBuilder(self.tokenizer, defaults, eos_ids, *sizes, model._origin)
        self.lock = forking.new_lock()  # Whoever changes the loop holds this.

    def completion(self, request: Request) -> Completion:
        return request.completion(self.tokenizer is not None)

    def _advance(self) -> None:
        with self.lock:
            self.loop.advance()

    def in_order(
        self, requests: Iterable[Request], may_read_ahead: Callable[[], bool] = lambda: True
    ) -> Generator[Request, None, None]:
        """Runs the requests, and yields each when it and all before it have ended.

        It reads ahead only as far as it must to keep the batch full, so there can be any number. While it has work, it
        asks for another only if `may_read_ahead` says that this would not keep it waiting.
        """
        upcoming, started, has_more = iter(requests), collections.deque[Request](), True
        try:
            while started or has_more:
                has_room = len(started) < _MOST_HELD_BACK and len(self.loop.scheduler.waiting) < self._max_batch
                if started and started[0].finish_reason is not None:
                    yield started.popleft()
                elif not has_more or (started and not (has_room and may_read_ahead())):
                    self._advance()
                elif (request := next(upcoming, None)) is None:
                    has_more = False
                else:
                    started.append(request)
                    with self.lock:
                        self.loop.add(request)
        finally:
            for request in started:
                self.loop.cancel(request)

    def completions(self, requests: Iterable[Request], count: int, progress: bool) -> list[Completion]:
        from tqdm import tqdm

        finished: Iterable[Request] = self.in_order(requests)
        if progress:
            finished = tqdm(finished, total=count, unit="prompt")
        return [self.completion(request) for request in finished]

    def pieces(self, request: Request) -> Generator[str, None, None]:
        with self.lock:
            self.loop.add(request)
        try:
            shown, has_ended = 0, False
            while not has_ended:
                with self.lock:
                    if request.finish_reason is None and shown >= len(request.pieces()):
                        self.loop.advance()
                    new, has_ended = request.pieces()[shown:], bool(request.finish_reason)
                yield from new
                shown += len(new)
        finally:
            self.loop.cancel(request)
        request.check()
        if request.error is not None:
            raise ValueError(request.error)

    def scores(
        self, pairs: Iterable[tuple[Prompt | Conversation, Prompt]], template_options: Mapping[str, Any] | None = None
    ) -> Iterator[tuple[float, bool]]:
        """With each score comes whether greedy decoding would give that continuation."""

        def request(pair: tuple[Prompt | Conversation, Prompt]) -> Request:
            for part in (pair, *pair):
                refuse_unordered("score: a pair or its part", part)
            if isinstance(pair, str) or len(pair) != 2:
                raise TypeError(f"score: each pair must be a context and a continuation, got {pair!r:.80}")
            try:
                return self.requests.scoring(*pair, template_options or {})
            except ValueError as error:
                return Request.refused(str(error))

        refuse_unordered("score: pairs", pairs)
        for index, scored in enumerate(self.in_order(map(request, pairs))):
            if scored.error is not None:
                raise ValueError(f"score: pair {index}: {scored.error}")
            # Each entry has the given token first, and then the likeliest if that is another.
            yield (
                sum((next(iter(entry.values())) for entry in scored.prompt_logprobs), 0.0),
                all(len(entry) == 1 for entry in scored.prompt_logprobs),
            )

    def embeddings(self, texts: list[Prompt]) -> torch.Tensor:
        def request(text: Prompt) -> Request:
            try:
                return self.requests.embedding(text)
            except ValueError as error:
                return Request.refused(str(error))

        self.requests.origin.pooling.require_last_token()
        vectors = torch.empty(
            len(texts), self.requests.origin.config.architecture.hidden, dtype=torch.float32, device="cpu"
        )
        for index, embedded in enumerate(self.in_order(map(request, texts))):
            if embedded.error is not None:
                raise ValueError(f"embed: text {index}: {embedded.error}")
            vectors[index] = torch.from_numpy(embedded.embedding())
        return vectors
