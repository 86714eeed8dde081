"""The threads that do a request's work outside the model. Slow work has threads of its own, so it holds up no other."""

import asyncio
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from fusedops.engine.request_builder import RequestBuilder
from fusedops.serving import limits
from fusedops.serving.calls import Call, Json
from fusedops.serving.errors import ApiError
from fusedops.serving.routes import Route

_Result = TypeVar("_Result")

_SMALL_RESPONSE = (
    4096  # Of tokens or numbers. Up to this, a response takes less time to write than to hand to a thread.
)


class Lanes:
    def __init__(self, builder: RequestBuilder, model: str) -> None:
        self._builder, self._model = builder, model
        # Work on large bodies and responses is also limited to one at a time for the memory that it takes meanwhile.
        self._quick, self._large, self._constraints = map(ThreadPoolExecutor, (2, 1, 2))

    async def start(self, route: Route, data: bytes) -> Call:
        """If the caller is cancelled before a thread has begun this, it is never done."""
        if len(data) > limits.SMALL_BODY_BYTES:
            call = await _run(self._large, lambda: self._start(route, data, may_compile=True))
        else:
            call = await _run(self._quick, lambda: self._start(route, data, may_compile=False))
            # It is parsed again, since its bytes take far less memory while it waits.
            call = call or await _run(self._constraints, lambda: self._start(route, data, may_compile=True))
        assert call is not None
        return call

    async def news(self, call: Call) -> list[str]:
        """The JSON of what the client should get now."""
        for request in call.unchecked():
            await _run(self._constraints, request.check)

        def written() -> list[str]:
            return [_as_json(each) for each in call.news()]

        return written() if call.unsent_size() <= _SMALL_RESPONSE else await _run(self._large, written)

    def close(self) -> None:
        for lane in (self._quick, self._large, self._constraints):
            lane.shutdown(wait=False, cancel_futures=True)

    def _start(self, route: Route, data: bytes, *, may_compile: bool) -> Call | None:
        try:
            fields = json.loads(data)
        except (ValueError, RecursionError) as error:
            raise ApiError(400, f"the body is not valid JSON: {error}", code="invalid_json") from None
        body = route.parse(fields)
        if body.model not in (None, self._model):
            raise unknown_model(self._model)
        return route.start(body, self._builder, self._model) if may_compile or not body.has_grammar else None


def unknown_model(served: str) -> ApiError:
    return ApiError(404, f"this server has only the model {served!r}", param="model", code="model_not_found")


async def _run(lane: ThreadPoolExecutor, work: Callable[[], _Result]) -> _Result:
    return await asyncio.get_running_loop().run_in_executor(lane, work)


def _as_json(response: Json) -> str:
    """One call of `json.dumps` holds Python's lock, and with it the model, so a long list is written item by item."""
    key = "choices" if "choices" in response else "data"
    items: list[Any] = response.get(key, ())
    if len(items) < 2:
        return json.dumps(response)
    others = json.dumps({name: value for name, value in response.items() if name != key})
    return f'{others[:-1]}, "{key}": [{", ".join(map(json.dumps, items))}]}}'
