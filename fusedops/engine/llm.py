"""`fusedops.LLM`: text or token ids in and out, for any number of requests at once."""

import collections
import inspect
import itertools
import numbers
import os
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any

from fusedops.engine.assembly import MAX_BATCH, assemble
from fusedops.engine.chat import Conversation, refuse_options
from fusedops.engine.defaults import Defaults, checkpoint_defaults
from fusedops.engine.intake import Intake, Prompt, is_conversation
from fusedops.engine.params import Completion, SamplingParams
from fusedops.engine.request import Request
from fusedops.engine.tokenizer import Tokenizer
from fusedops.models.checkpoints import hub
from fusedops.models.checkpoints.tokenizer_files import has_tokenizer
from fusedops.models.devices import traits_of
from fusedops.models.loading import load, usable_device
from fusedops.models.prompts import refuse_unordered
from fusedops.native import forking

Params = SamplingParams | Sequence[SamplingParams] | None

_LATENCY_ROWS = 16  # Up to here a GPU's lean kernels serve every decode step.
_MOST_HELD_BACK = 4096  # Requests that may be started or finished while an earlier one still runs.
_DRAFT_OPTIONS = ("device", "dtype", "quant", "group_size", "process_group", "cache_dtype", "progress", "optimize")


class LLM:
    """A model that batches its requests continuously, over one pool of cache pages. Threads may share it.

    Args:
        source: a folder, or the id of a model on the Hugging Face hub.
        max_batch: the most requests that run at once; by default 256 on a GPU, and otherwise 64.
        cache_tokens: the size of the pool; by default what the device's free memory allows.
        speculate: `"lookup"` to guess tokens from the text so far, or the source of a small model to guess with.
        checkpoint_sampling: whether a setting left None comes from the checkpoint's `generation_config.json`.
        load_options: those of `fusedops.models.load`.

    Attributes:
        model: the `fusedops.models.Model` that it runs.
        tokenizer: transformers' tokenizer, or None if the folder has none.
    """

    def __init__(
        self,
        source: str | os.PathLike[str],
        *,
        max_batch: int | None = None,
        cache_tokens: int | None = None,
        speculate: str | os.PathLike[str] | None = None,
        checkpoint_sampling: bool = True,
        _tokenizer: Tokenizer | None = None,
        **load_options: Any,
    ) -> None:
        for name, size, most in (("max_batch", max_batch, MAX_BATCH), ("cache_tokens", cache_tokens, 2**30)):
            if size is not None and not (isinstance(size, numbers.Integral) and 1 <= size <= most):
                raise ValueError(f"{name} must be an integer from 1 to {most}, got {size!r}")
        inspect.signature(load).bind(source, **load_options)  # This refuses an unknown keyword before any download.
        cache_tokens = cache_tokens and int(cache_tokens)
        self._max_batch = int(max_batch or traits_of(usable_device(load_options.get("device", "cpu"))).max_batch)
        load_options.setdefault("optimize", "latency" if self._max_batch <= _LATENCY_ROWS else "throughput")
        folder = hub.resolve(source, load_options.pop("revision", None), tokenizer=True)
        draft_folder = None if speculate is None or speculate == "lookup" else hub.resolve(speculate)
        defaults = checkpoint_defaults(folder) if checkpoint_sampling else Defaults()

        self.model = model = load(folder, **load_options)
        guesser: Any = speculate
        if draft_folder is not None:
            guesser = load(
                draft_folder, **{name: load_options[name] for name in _DRAFT_OPTIONS if name in load_options}
            )._decoder
        self._loop = assemble(model._decoder, self._max_batch, cache_tokens, guesser)
        tokenizer = _tokenizer or (Tokenizer(folder, model.context_length) if has_tokenizer(folder) else None)
        self.tokenizer: Any = None if tokenizer is None else tokenizer.hf
        # Fine-tuned chat models often name their end of turn only in the tokenizer.
        end_of_turn = getattr(self.tokenizer, "eos_token_id", None)
        eos_ids = model.eos_token_ids if end_of_turn is None else model.eos_token_ids | {end_of_turn}
        pool = self._loop.scheduler.pool
        self._intake = Intake(
            tokenizer, defaults, eos_ids, model.vocab_size, model.context_length, pool.count * pool.page_size
        )

        self._lock = forking.new_lock()
        self._ids = itertools.count()
        # The requests of `add`. The loop keeps each alive until `step` has reported its end.
        self._added: weakref.WeakValueDictionary[int, Request] = weakref.WeakValueDictionary()

    def generate(
        self, prompts: Sequence[Prompt] | Prompt, params: Params = None, *, progress: bool = False
    ) -> list[Completion]:
        """Continues each string or list of ids. `params` is one for all or one for each.

        A bad prompt gets the `finish_reason` `"error"`, and spares the others.
        """
        refuse_unordered("prompts", prompts)
        given: Any = prompts.tolist() if hasattr(prompts, "tolist") else prompts
        given = [given] if isinstance(given, str) else list(given)
        if given and isinstance(given[0], numbers.Integral):
            given = [given]
        requests = map(self._intake.prompt, given, _one_for_each(params, len(given)))
        return self._completions(requests, len(given), progress)

    def chat(
        self, conversations: Sequence[Conversation] | Conversation, params: Params = None, *, progress: bool = False,
        **template_options: Any,
    ) -> list[Completion]:  # fmt: skip
        """Answers each list of `{"role": ..., "content": ...}`. The options go to the model's chat template."""
        refuse_unordered("conversations", conversations)
        self._check_template_options(template_options)
        given: list[Any] = (
            [conversations] if is_conversation(conversations) or isinstance(conversations, str) else list(conversations)
        )
        pairs = zip(given, _one_for_each(params, len(given)), strict=True)
        return self._completions((self._intake.chat(*pair, template_options) for pair in pairs), len(given), progress)

    def stream(
        self,
        prompt_or_conversation: Prompt | Conversation,
        params: SamplingParams | None = None,
        **template_options: Any,
    ) -> Generator[str, None, None]:
        """Yields the text as it grows. Closing the iterator cancels the request; a bad one raises ValueError."""
        if self._intake.tokenizer is None:
            raise ValueError("stream needs a tokenizer, and the model's folder has none")
        return self._pieces(self._request(prompt_or_conversation, params, template_options))

    def score(self, pairs: Iterable[tuple[Prompt, Prompt]]) -> list[float]:
        """The summed log-probability of each continuation after its context. Each is a string or a list of ids."""
        return [total for total, _ in self._scores(pairs)]

    def add(self, prompt: Prompt | Conversation, params: SamplingParams | None = None, **template_options: Any) -> int:
        """Queues a request for `step` to run, and returns its id."""
        request = self._request(prompt, params, template_options)
        with self._lock:
            request.id = next(self._ids)
            self._added[request.id] = request
            self._loop.add(request)
        return request.id

    def step(self) -> dict[int, Completion]:
        """Runs one step. Returns, by id, all that has come so far of each added request that gained a token or ended.

        That may be none of them, as while a long prompt is being read. If Ctrl-C interrupts it, the next call goes on
        where it was.
        """
        reported: dict[int, Request] = {}
        try:
            with self._lock:
                self._loop.advance()
                reported = self._loop.unreported
                self._loop.unreported = {}
                completions = {id: self._completion(request) for id, request in reported.items() if id in self._added}
            return completions
        except BaseException:
            self._loop.unreported.update(reported)
            raise

    def cancel(self, id: int) -> None:
        """Drops an added request, which `step` then never reports again. One that has ended is ignored."""
        with self._lock:
            if (request := self._added.get(id)) is not None:
                self._loop.cancel(request)
                del self._added[id]

    def _request(self, given: Any, params: SamplingParams | None, template_options: dict[str, Any]) -> Request:
        refuse_unordered("the prompt or conversation", given)
        (params,) = _one_for_each(params, 1)
        if is_conversation(given):
            self._check_template_options(template_options)
            return self._intake.chat(given, params, template_options)
        refuse_options(template_options, "only a conversation goes through the chat template")
        return self._intake.prompt(given, params)

    def _check_template_options(self, options: dict[str, Any]) -> None:
        if self._intake.tokenizer is not None:
            self._intake.tokenizer.template.check_options(options)

    def _completion(self, request: Request) -> Completion:
        return request.completion(self._intake.tokenizer is not None)

    def _advance(self) -> None:
        with self._lock:
            self._loop.advance()

    def _in_order(
        self, requests: Iterable[Request], may_read_ahead: Callable[[], bool] = lambda: True
    ) -> Generator[Request, None, None]:
        """Runs the requests, and yields each when it and all before it have ended.

        It reads ahead only as far as it must to keep the batch full, so there can be any number. While it has work, it
        asks for another only if `may_read_ahead` says that this would not keep it waiting.
        """
        upcoming, started, has_more = iter(requests), collections.deque[Request](), True
        try:
            while started or has_more:
                has_room = len(started) < _MOST_HELD_BACK and len(self._loop.scheduler.waiting) < self._max_batch
                if started and started[0].finish_reason is not None:
                    yield started.popleft()
                elif not has_more or (started and not (has_room and may_read_ahead())):
                    self._advance()
                elif (request := next(upcoming, None)) is None:
                    has_more = False
                else:
                    started.append(request)
                    with self._lock:
                        self._loop.add(request)
        finally:
            for request in started:
                self._loop.cancel(request)

    def _completions(self, requests: Iterable[Request], count: int, progress: bool) -> list[Completion]:
        from tqdm import tqdm

        finished: Iterable[Request] = self._in_order(requests)
        if progress:
            finished = tqdm(finished, total=count, unit="prompt")
        return [self._completion(request) for request in finished]

    def _pieces(self, request: Request) -> Generator[str, None, None]:
        with self._lock:
            self._loop.add(request)
        try:
            shown, has_ended = 0, False
            while not has_ended:
                with self._lock:
                    if request.finish_reason is None and shown >= len(request.pieces()):
                        self._loop.advance()
                    new, has_ended = request.pieces()[shown:], bool(request.finish_reason)
                yield from new
                shown += len(new)
        finally:
            self._loop.cancel(request)
        if request.error is not None:
            raise ValueError(request.error)

    def _scores(self, pairs: Iterable[tuple[Prompt, Prompt]]) -> Iterator[tuple[float, bool]]:
        """With each score comes whether greedy decoding would give that continuation."""

        def request(pair: tuple[Prompt, Prompt]) -> Request:
            for part in (pair, *pair):
                refuse_unordered("score: a pair or its part", part)
            if isinstance(pair, str) or len(pair) != 2:
                raise TypeError(f"score: each pair must be a context and a continuation, got {pair!r:.80}")
            try:
                return self._intake.scoring(*pair)
            except ValueError as error:
                return Request.refused(str(error))

        refuse_unordered("score: pairs", pairs)
        for index, scored in enumerate(self._in_order(map(request, pairs))):
            if scored.error is not None:
                raise ValueError(f"score: pair {index}: {scored.error}")
            # Each entry has the given token first, and then the likeliest if that is another.
            yield (
                sum((next(iter(entry.values())) for entry in scored.logprobs), 0.0),
                all(len(entry) == 1 for entry in scored.logprobs),
            )


def _one_for_each(params: Params, count: int) -> list[SamplingParams]:
    if params is None or isinstance(params, SamplingParams):
        return [params or SamplingParams()] * count
    if not isinstance(params, Sequence) or not all(isinstance(each, SamplingParams) for each in params):
        raise ValueError(f"params must be a SamplingParams or a list of them, got {params!r:.80}")
    if len(params) != count:
        raise ValueError(f"params must be one for all or one for each of the {count} prompts, got {len(params)}")
    return list(params)
