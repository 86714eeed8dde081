"""The HTTP app: its routes, and how a body comes in and an answer goes out."""

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from fusedops.serving import limits, metrics
from fusedops.serving.access import Access
from fusedops.serving.calls import Call, Json
from fusedops.serving.errors import CLIENT_LEFT, ApiError, client_has_left
from fusedops.serving.lanes import Lanes, unknown_model
from fusedops.serving.limits import Quota
from fusedops.serving.request_log import Record
from fusedops.serving.routes import ROUTES, Route
from fusedops.serving.worker import Ticket, Worker

_PART_BYTES = 256 << 10


class Intake:
    """Takes a request from its first byte to a ticket, within the limits on all the open ones."""

    def __init__(self, worker: Worker, lanes: Lanes, max_requests: int) -> None:
        self.worker, self.lanes, self.requests = worker, lanes, Quota("open requests", max_requests)
        self._bytes = Quota("bytes of large bodies", limits.MAX_OPEN_BODY_BYTES)
        self._sequences = Quota("open sequences", limits.MAX_OPEN_SEQUENCES)
        self._tokens = Quota("tokens of open prompts", limits.MAX_OPEN_PROMPT_TOKENS)
        self._unsent = Quota("bytes of unsent responses", limits.MAX_OPEN_RESPONSE_BYTES)

    @contextlib.asynccontextmanager
    async def ticket(self, route: Route, request: Request) -> AsyncIterator[Ticket]:
        record: Record = request.scope["record"]
        with contextlib.ExitStack() as held:
            with contextlib.ExitStack() as held_bytes:
                data = await self._read_body(request, held_bytes)
                # A request counts only from here, so that a client that sends slowly takes no other's place.
                held.enter_context(self.requests.hold(1))
                held.callback((leaving := asyncio.create_task(_disconnection(request))).cancel)
                call = await self._start(route, data, leaving)
                del data
            tokens = sum(each.prompt_length for each in call.requests)
            held.enter_context(self._sequences.hold(max(len(call.requests) - limits.FREE_SEQUENCES, 0)))
            held.enter_context(self._tokens.hold(max(tokens - limits.FREE_PROMPT_TOKENS, 0)))
            request.scope["held"] = held
            ticket = record.ticket = self.worker.submit(call, record.began)
            held.callback(ticket.close)
            leaving.add_done_callback(lambda _: ticket.close())
            yield ticket

    def response(self, request: Request, text: str) -> Response:
        """A large one goes out in parts, so that it counts as open until its client has read it."""
        if len(text) <= _PART_BYTES:
            return Response(text, media_type="application/json")
        request.scope["held"].enter_context(self._unsent.hold(len(text)))

        async def parts() -> AsyncIterator[str]:
            for start in range(0, len(text), _PART_BYTES):
                yield text[start : start + _PART_BYTES]

        # The JSON is ASCII, so each character is one byte.
        return StreamingResponse(parts(), headers={"content-length": str(len(text))}, media_type="application/json")

    async def _start(self, route: Route, data: bytes, leaving: "asyncio.Task[None]") -> Call:
        starting = asyncio.create_task(self.lanes.start(route, data))
        await asyncio.wait([starting, leaving], return_when=asyncio.FIRST_COMPLETED)
        if starting.cancel():
            raise client_has_left()
        return starting.result()

    async def _read_body(self, request: Request, held: contextlib.ExitStack) -> bytes:
        # A web page can post any other type to loopback without the browser asking the server first.
        if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise ApiError(415, "the Content-Type must be application/json")
        too_large = f"the body is larger than the limit of {limits.MAX_BODY_BYTES} bytes"
        if int(request.headers.get("content-length", 0)) > limits.MAX_BODY_BYTES:
            raise ApiError(413, too_large)
        data = bytearray()

        async def read() -> None:
            counted = limits.SMALL_BODY_BYTES
            async for part in request.stream():
                data.extend(part)
                if len(data) > limits.MAX_BODY_BYTES:
                    raise ApiError(413, too_large)
                while counted < len(data):
                    held.enter_context(self._bytes.hold(limits.SMALL_BODY_BYTES))
                    counted += limits.SMALL_BODY_BYTES

        try:
            await asyncio.wait_for(read(), limits.BODY_SECONDS)
            return bytes(data)
        except (asyncio.TimeoutError, ClientDisconnect):
            raise ApiError(408, f"the body did not arrive whole within {limits.BODY_SECONDS:g} seconds") from None
        finally:
            data.clear()  # An error's traceback would keep it.


def make_app(intake: Intake, served_metrics: metrics.Metrics, model: str, access: Access) -> FastAPI:
    """`model` is the one name that a request may ask for."""
    card = {"id": model, "object": "model", "created": int(time.time()), "owned_by": "fusedops"}

    async def check_host(request: Request) -> None:
        access.check_host(request)

    async def check_key(request: Request) -> None:
        access.check_key(request)

    def add_route(path: str, route: Route) -> None:
        async def open_ticket(request: Request) -> AsyncIterator[Ticket]:
            """FastAPI leaves this when the response has been sent, or has failed."""
            async with intake.ticket(route, request) as ticket:
                yield ticket

        @app.post(path, dependencies=[Depends(check_key)])
        async def answer(request: Request, ticket: Annotated[Ticket, Depends(open_ticket)]) -> Response:
            if ticket.call.streams:
                events = _events(ticket, intake.lanes, request.scope["record"])
                return StreamingResponse(events, media_type="text/event-stream")
            await ticket.wait()
            (response,) = await intake.lanes.news(ticket.call)
            return intake.response(request, response)

    app = FastAPI(openapi_url=None, dependencies=[Depends(check_host)])
    for path, route in ROUTES.items():
        add_route(path, route)

    @app.get("/health")
    async def health() -> Response:
        pages = intake.worker.engine.loop.scheduler.pool.held
        return _json_response({"status": "ok", "requests": intake.requests.used, "pages": pages})

    @app.get("/metrics", dependencies=[Depends(check_key)])
    async def report_metrics() -> Response:
        return Response(served_metrics.text(), media_type=metrics.CONTENT_TYPE)

    @app.get("/v1/models", dependencies=[Depends(check_key)])
    async def list_models() -> Response:
        return _json_response({"object": "list", "data": [card]})

    @app.get("/v1/models/{name:path}", dependencies=[Depends(check_key)])
    async def describe_model(name: str) -> Response:
        if name != model:
            raise unknown_model(model)
        return _json_response(card)

    @app.exception_handler(ApiError)
    @app.exception_handler(HTTPException)
    async def refuse(request: Request, error: ApiError | HTTPException) -> Response:
        if isinstance(error, HTTPException):
            is_responses = request.scope["path"].startswith("/v1/responses")
            no_responses = "this server does not have the Responses API; use /v1/chat/completions"
            error = ApiError(error.status_code, no_responses if is_responses else error.detail)
        request.scope["record"].code = error.code
        return _json_response(error.body(), error.status)

    return app


async def _disconnection(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass


async def _events(ticket: Ticket, lanes: Lanes, record: Record) -> AsyncIterator[str]:
    """Chunks are made only when the client has taken the last ones, so a slow one gets fewer and longer chunks."""
    is_last, record.code = False, CLIENT_LEFT  # The log keeps this code if the stream is never finished.
    while not is_last:
        try:
            await ticket.wait()
            chunks, is_last = await lanes.news(ticket.call), ticket.call.is_sent
            record.code = None if is_last else record.code
        except ApiError as error:  # The status has gone out already, so OpenAI's clients look for an error here.
            chunks, is_last, record.code = [json.dumps(error.body())], True, error.code
        if chunks or is_last:
            yield "".join(f"data: {chunk}\n\n" for chunk in chunks) + "data: [DONE]\n\n" * is_last


def _json_response(body: Json, status: int = 200) -> Response:
    return Response(json.dumps(body), status, media_type="application/json")
