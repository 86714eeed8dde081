"""One body on its way through the engine: its requests, and the response that comes of them."""

import abc
import dataclasses
import itertools
import time
import uuid
from collections.abc import Sequence
from typing import Any

from fusedops.engine.params import SamplingParams
from fusedops.engine.request import Logprobs, Request
from fusedops.engine.request_builder import RequestBuilder
from fusedops.models.runtime.sampling import NOT_FINITE
from fusedops.serving.bodies import GeneratingBody
from fusedops.serving.errors import ApiError

Json = dict[str, Any]


class Call(abc.ABC):
    """Making one raises ValueError for whatever the model cannot do. Someone else runs its `requests`."""

    streams = False

    def __init__(self, requests: list[Request]) -> None:
        self.requests, share = requests, object()
        for request in requests:
            request.sequence.call = share
        self._ended = 0  # The leading requests that are known to have ended well.

    def has_ended(self) -> bool:
        """Raises ApiError if a request has failed."""
        for request in itertools.islice(self.requests, self._ended, None):
            if request.finish_reason is None:
                return False
            raise_if_failed(request)
            self._ended += 1
        return True

    def news(self) -> list[Json]:
        """What the client should get now: the response once it is whole, or the chunks since the last time."""
        return [self.response()] if self.has_ended() else []

    @abc.abstractmethod
    def response(self) -> Json: ...


def raise_if_failed(request: Request) -> None:
    if request.error is not None:
        raise ApiError(500 if request.error == NOT_FINITE else 400, request.error)


class Choice(abc.ABC):
    """Reads one request's answer, whole or a piece at a time."""

    def __init__(self, index: int, request: Request, builder: RequestBuilder) -> None:
        self.index, self.request, self._builder = index, request, builder
        self._pieces = self._logprobs = 0
        self.has_ended = False

    def _take(self) -> tuple[str, list[Logprobs]]:
        """The text and the log-probabilities that are new. The token that ends the answer has neither."""
        raise_if_failed(self.request)
        pieces, logprobs = self.request.pieces()[self._pieces :], self.request.logprobs[self._logprobs :]
        self._pieces, self._logprobs = self._pieces + len(pieces), self._logprobs + len(logprobs)
        self.has_ended = self.request.finish_reason is not None
        return "".join(pieces), [each for each in logprobs if next(iter(each)) not in self.request.stop_ids]

    @abc.abstractmethod
    def whole(self) -> Json: ...

    @abc.abstractmethod
    def delta(self) -> Json | None: ...

    def opening(self) -> Json | None:
        """What a stream says of it before any delta."""
        return None


class GeneratingCall(Call):
    def __init__(self, body: GeneratingBody, choices: Sequence[Choice], model: str, id_prefix: str, kind: str) -> None:
        """`kind` is the `object` of its response, or of its chunks."""
        super().__init__([choice.request for choice in choices])
        self.streams, self._body, self._choices = body.stream, body, choices
        self._openings = [choice.opening() for choice in choices]
        self._head = {
            "id": f"{id_prefix}-{uuid.uuid4().hex}",
            "object": kind,
            "created": int(time.time()),
            "model": model,
        }

    def response(self) -> Json:
        return self._head | {"choices": [choice.whole() for choice in self._choices], "usage": self._usage()}

    def news(self) -> list[Json]:
        if not self.streams:
            return super().news()
        deltas, self._openings = [*self._openings, *(c.delta() for c in self._choices if not c.has_ended)], []
        chunks = [self._head | {"choices": [delta]} for delta in deltas if delta is not None]
        if self._body.stream_options.include_usage and self.has_ended():
            chunks.append(self._head | {"choices": [], "usage": self._usage()})
        return chunks

    def _usage(self) -> Json:
        """A prompt counts once, however many answers it gets."""
        firsts = self.requests[:: self._body.n]
        prompt, answers = sum(each.prompt_length for each in firsts), sum(each.answered for each in self.requests)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": answers,
            "total_tokens": prompt + answers,
            "prompt_tokens_details": {"cached_tokens": sum(each.sequence.cached_tokens or 0 for each in firsts)},
        }


def params_of_each_answer(params: SamplingParams, n: int, builder: RequestBuilder) -> list[SamplingParams]:
    """Asking for several answers is asking to sample, and each has a seed of its own."""
    if n > 1 and params.temperature is None and not builder.defaults.settings.temperature:
        params = dataclasses.replace(params, temperature=1.0)
    if params.seed is None:
        return [params] * n
    return [dataclasses.replace(params, seed=(params.seed + index) % 2**64) for index in range(n)]
