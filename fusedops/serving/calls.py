"""One body on its way through the engine: its requests, and the response that comes of them."""

import abc
import json
import secrets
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

_SENT: Logprobs = {}
_PADDED_TO = 32  # Characters.
_CHOICE_SIZE = 32  # A choice takes about as long to write as so many tokens.


class Call(abc.ABC):
    """Making one raises ValueError for whatever the model cannot do. Another thread may be running its `requests`."""

    streams = has_logprobs = False

    def __init__(self, requests: list[Request], answers_per_prompt: int = 1) -> None:
        self.requests, share = requests, object()
        for request in requests:
            request.sequence.call = share
        self._firsts = requests[::answers_per_prompt]  # A prompt counts once, however many answers it gets.
        self.prompt_tokens = sum(each.prompt_length for each in self._firsts)
        self.is_sent = False

    def unchecked(self) -> list[Request]:
        """Those that have ended, and whose `check` must be called before `news` can say so."""
        return [each for each in self.requests if each.is_unchecked] if self.requests[0].constraint else []

    def news(self) -> list[Json]:
        """The response of a call that has ended, or a stream's new chunks. Raises ApiError if a request has failed."""
        for request in self.requests:
            if (error := error_of(request)) is not None:
                raise error
        self.is_sent = True
        return [self.response()]

    def held_logprobs(self) -> int:
        return 0

    @abc.abstractmethod
    def unsent_size(self) -> int:
        """Roughly how many tokens or numbers `news` would write now."""

    @abc.abstractmethod
    def response(self) -> Json: ...


def error_of(request: Request) -> ApiError | None:
    if request.error is None:
        return None
    if request.error == NOT_FINITE:
        return ApiError(500, request.error)
    is_too_long = request.error == request.error_at_max_length
    return ApiError(400, request.error, code="context_length_exceeded" if is_too_long else "constraint_not_met")


class Choice(abc.ABC):
    """Reads one request's answer, whole or a piece at a time."""

    def __init__(self, index: int, request: Request, builder: RequestBuilder) -> None:
        self.index, self.request, self._builder = index, request, builder
        self._tokens = self._logprobs_taken = 0
        self.has_ended = False

    def has_news(self) -> bool:
        request = self.request
        return not self.has_ended and (request.answered > self._tokens or request.finish_reason is not None)

    def _take(self) -> list[Logprobs]:
        """Notes how far the answer has come, and returns the new log-probabilities. Its last token, the EOS, has none.

        Whether it has ended is read first, so that no token can come between that and the text.
        """
        request = self.request
        self.has_ended, self._tokens = request.finish_reason is not None and not request.is_unchecked, request.answered
        if (error := error_of(request)) is not None:
            raise error
        new = moved_out(request.logprobs, self._logprobs_taken)
        self._logprobs_taken += len(new)
        return [each for each in new if next(iter(each)) not in request.stop_ids]

    def held_positions(self) -> int:
        """Those whose log-probabilities have not been sent."""
        return len(self.request.logprobs) - self._logprobs_taken

    @property
    def _finish_reason(self) -> str | None:
        return self.request.finish_reason if self.has_ended else None

    @abc.abstractmethod
    def whole(self) -> Json: ...

    @abc.abstractmethod
    def delta(self) -> Json | None: ...

    def opening(self) -> Json | None:
        """What a stream says of it before any delta."""
        return None


def moved_out(logprobs: list[Logprobs], start: int) -> list[Logprobs]:
    """A stream may go on for long, so the list keeps only its length."""
    taken = logprobs[start:]
    logprobs[start : start + len(taken)] = [_SENT] * len(taken)
    return taken


class GeneratingCall(Call):
    def __init__(self, body: GeneratingBody, choices: Sequence[Choice], model: str, id_prefix: str, kind: str) -> None:
        """`kind` is the `object` of its response, or of its chunks."""
        super().__init__([choice.request for choice in choices], body.n)
        self.streams, self._stream_options, self._choices = body.stream, body.stream_options, choices
        self.has_logprobs = self.requests[0].logprob_count is not None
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
        deltas, self._openings = [*self._openings, *(c.delta() for c in self._choices if c.has_news())], []
        chunks = [self._chunk(delta) for delta in deltas if delta is not None]
        self.is_sent = all(choice.has_ended for choice in self._choices)
        if self._stream_options.include_usage and self.is_sent:
            chunks.append(self._head | {"choices": [], "usage": self._usage()})
        return chunks

    def held_logprobs(self) -> int:
        if (likeliest := self.requests[0].logprob_count) is None:
            return 0
        return (1 + likeliest) * sum(choice.held_positions() for choice in self._choices)

    def unsent_size(self) -> int:
        whole = 0 if self.streams else sum(_CHOICE_SIZE + len(each.sequence.tokens) for each in self.requests)
        return whole + self.held_logprobs()

    def _chunk(self, delta: Json) -> Json:
        chunk: Json = self._head | {"choices": [delta]}
        if self._stream_options.include_usage:
            chunk["usage"] = None
        if self._stream_options.include_obfuscation:  # The size of a packet then says little of the token in it.
            chunk["obfuscation"] = secrets.token_hex(_PADDED_TO)[: -len(json.dumps(delta)) % _PADDED_TO]
        return chunk

    def _usage(self) -> Json:
        answers = sum(each.answered for each in self.requests)
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": answers,
            "total_tokens": self.prompt_tokens + answers,
            "prompt_tokens_details": {"cached_tokens": sum(each.sequence.cached_tokens or 0 for each in self._firsts)},
        }


def sampling_params(body: GeneratingBody, builder: RequestBuilder, **others: Any) -> SamplingParams:
    """Asking for several answers is asking to sample."""
    fields = body.sampling() | others
    if body.n > 1 and body.temperature is None and not builder.defaults.settings.temperature:
        fields["temperature"] = 1.0
    return SamplingParams(**fields)
