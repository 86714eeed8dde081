"""`fusedops.LLM`: text or token ids in and out, for any number of requests at once."""

import itertools
import numbers
import os
import weakref
from collections.abc import Generator, Iterable, Sequence
from typing import Any

from torch import Tensor

from fusedops.engine.chat import Conversation, refuse_options
from fusedops.engine.engine import Engine
from fusedops.engine.params import Completion, SamplingParams
from fusedops.engine.request import Request
from fusedops.engine.request_builder import Prompt, is_conversation
from fusedops.models.prompts import refuse_unordered

Params = SamplingParams | Sequence[SamplingParams] | None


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
        **load_options: Any,
    ) -> None:
        self._engine = Engine(source, None, max_batch, cache_tokens, speculate, checkpoint_sampling, **load_options)
        self.model = self._engine.model
        self.tokenizer: Any = None if self._engine.tokenizer is None else self._engine.tokenizer.hf
        self._ids = itertools.count()
        # The requests of `add`. The loop keeps each alive until `step` has reported its end.
        self._added: weakref.WeakValueDictionary[int, Request] = weakref.WeakValueDictionary()

    def generate(
        self, prompts: Sequence[Prompt] | Prompt, params: Params = None, *, progress: bool = False
    ) -> list[Completion]:
        """Continues each string or list of ids. `params` is one for all or one for each.

        A bad prompt gets the `finish_reason` `"error"`, and spares the others.
        """
        given = _listed("prompts", prompts)
        requests = map(self._engine.requests.prompt, given, _one_for_each(params, len(given)))
        return self._engine.completions(requests, len(given), progress)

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
        return self._engine.completions(
            (self._engine.requests.chat(*pair, template_options) for pair in pairs), len(given), progress
        )

    def stream(
        self,
        prompt_or_conversation: Prompt | Conversation,
        params: SamplingParams | None = None,
        **template_options: Any,
    ) -> Generator[str, None, None]:
        """Yields the text as it grows. Closing the iterator cancels the request; a bad one raises ValueError."""
        if self._engine.tokenizer is None:
            raise ValueError("stream needs a tokenizer, and the model's folder has none")
        return self._engine.pieces(self._request(prompt_or_conversation, params, template_options))

    def score(self, pairs: Iterable[tuple[Prompt | Conversation, Prompt]], **template_options: Any) -> list[float]:
        """The summed log-probability of each continuation after its context.

        Each is a string or a list of ids. A context may also be empty, or a conversation that the continuation answers.
        """
        self._check_template_options(template_options)
        return [total for total, _ in self._engine.scores(pairs, template_options)]

    def embed(self, texts: Sequence[Prompt] | Prompt) -> Tensor:
        """Returns fp32 `[n, hidden]` on the CPU: each text's last final state, scaled to a length of 1."""
        return self._engine.embeddings(_listed("texts", texts))

    def add(self, prompt: Prompt | Conversation, params: SamplingParams | None = None, **template_options: Any) -> int:
        """Queues a request for `step` to run, and returns its id."""
        request = self._request(prompt, params, template_options)
        with self._engine.lock:
            request.id = next(self._ids)
            self._added[request.id] = request
            self._engine.loop.add(request)
        return request.id

    def step(self) -> dict[int, Completion]:
        """Runs one step. Returns, by id, all that has come so far of each added request that gained a token or ended.

        That may be none of them, as while a long prompt is being read. If Ctrl-C interrupts it, the next call goes on
        where it was.
        """
        reported: dict[int, Request] = {}
        try:
            with self._engine.lock:
                self._engine.loop.advance()
                reported = self._engine.loop.unreported
                self._engine.loop.unreported = {}
                completions = {
                    id: self._engine.completion(request) for id, request in reported.items() if id in self._added
                }
            return completions
        except BaseException:
            self._engine.loop.unreported.update(reported)
            raise

    def cancel(self, id: int) -> None:
        """Drops an added request, which `step` then never reports again. One that has ended is ignored."""
        with self._engine.lock:
            if (request := self._added.get(id)) is not None:
                self._engine.loop.cancel(request)
                del self._added[id]

    def _request(self, given: Any, params: SamplingParams | None, template_options: dict[str, Any]) -> Request:
        refuse_unordered("the prompt or conversation", given)
        (params,) = _one_for_each(params, 1)
        if is_conversation(given):
            self._check_template_options(template_options)
            return self._engine.requests.chat(given, params, template_options)
        refuse_options(template_options, "only a conversation goes through the chat template")
        return self._engine.requests.prompt(given, params)

    def _check_template_options(self, options: dict[str, Any]) -> None:
        if self._engine.tokenizer is not None:
            self._engine.tokenizer.template.check_options(options)


def _listed(name: str, prompts: Any) -> list[Prompt]:
    """A single prompt counts as a list of one."""
    refuse_unordered(name, prompts)
    given: Any = prompts.tolist() if hasattr(prompts, "tolist") else prompts
    given = [given] if isinstance(given, str) else list(given)
    return [given] if given and isinstance(given[0], numbers.Integral) else given


def _one_for_each(params: Params, count: int) -> list[SamplingParams]:
    if params is None or isinstance(params, SamplingParams):
        return [params or SamplingParams()] * count
    if not isinstance(params, Sequence) or not all(isinstance(each, SamplingParams) for each in params):
        raise ValueError(f"params must be a SamplingParams or a list of them, got {params!r:.80}")
    if len(params) != count:
        raise ValueError(f"params must be one for all or one for each of the {count} prompts, got {len(params)}")
    return list(params)
