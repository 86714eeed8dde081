"""The HTTP app: who may ask, how much, and how an answer travels."""

import asyncio
import contextlib
import hmac
import json
import time
from collections.abc import AsyncIterator, Collection, Iterator
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from fusedops.serving import bodies
from fusedops.serving.calls import Json
from fusedops.serving.errors import ApiError
from fusedops.serving.routes import ROUTES, Route
from fusedops.serving.worker import Ticket, Worker

MAX_BODY_BYTES = 4 << 20
MAX_OPEN_SEQUENCES = 2 * bodies.MAX_SEQUENCES
BODY_SECONDS = 60.0


@dataclass(frozen=True)
class Access:
    hosts: Collection[str] | None  # The names that a Host header may have; None for any.
    api_key: str | None

    def check_host(self, request: Request) -> None:
        """A web page can reach loopback by pointing its own domain there, but it cannot change this header."""
        header = request.headers.get("host", "").lower()
        name = header[1:].partition("]")[0] if header.startswith("[") else header.partition(":")[0]
        if self.hosts is not None and name not in self.hosts:
            raise ApiError(403, "the Host header must name this machine's loopback address")

    def check_key(self, request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if self.api_key is not None and not (
            scheme.lower() == "bearer" and hmac.compare_digest(key.encode(), self.api_key.encode())
        ):
            raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")


@dataclass
class _Quota:
    what: str
    limit: int
    used: int = 0

    @contextlib.contextmanager
    def hold(self, count: int) -> Iterator[None]:
        if self.used + count > self.limit:
            raise ApiError(429, f"the server has its limit of {self.limit} {self.what}", code="rate_limit_exceeded")
        self.used += count
        try:
            yield
        finally:
            self.used -= count


def make_app(worker: Worker, model: str, access: Access, max_requests: int) -> FastAPI:
    """`model` is the one name that a request may ask for."""
    requests, sequences = _Quota("open requests", max_requests), _Quota("open sequences", MAX_OPEN_SEQUENCES)
    card = {"id": model, "object": "model", "created": int(time.time()), "owned_by": "fusedops"}

    async def check_host(request: Request) -> None:
        access.check_host(request)

    async def check_key(request: Request) -> None:
        access.check_key(request)

    def check_model(name: str | None) -> None:
        if name not in (None, model):
            raise ApiError(404, f"this server has only the model {model!r}", param="model", code="model_not_found")

    def add_route(path: str, route: Route) -> None:
        async def open_ticket(request: Request) -> AsyncIterator[Ticket]:
            """FastAPI leaves this when the response has been sent, or has failed."""
            with requests.hold(1):
                body = await asyncio.to_thread(_parsed, route, await _read_body(request))
                check_model(body.model)
                with sequences.hold(body.sequences):
                    ticket = worker.submit(await asyncio.to_thread(route.start, body, worker.engine.requests, model))
                    watcher = asyncio.create_task(_close_on_disconnect(request, ticket))
                    try:
                        yield ticket
                    finally:
                        watcher.cancel()
                        ticket.close()

        @app.post(path, dependencies=[Depends(check_key)])
        async def answer(ticket: Annotated[Ticket, Depends(open_ticket)]) -> Response:
            if ticket.call.streams:
                return StreamingResponse(_events(ticket), media_type="text/event-stream")
            (response,), _ = await ticket.next()
            return _json_response(response)

    app = FastAPI(openapi_url=None, dependencies=[Depends(check_host)])
    for path, route in ROUTES.items():
        add_route(path, route)

    @app.get("/health")
    async def health() -> Response:
        return _json_response(
            {"status": "ok", "requests": requests.used, "pages": worker.engine.loop.scheduler.pool.held}
        )

    @app.get("/v1/models", dependencies=[Depends(check_key)])
    async def list_models() -> Response:
        return _json_response({"object": "list", "data": [card]})

    @app.get("/v1/models/{name:path}", dependencies=[Depends(check_key)])
    async def describe_model(name: str) -> Response:
        check_model(name)
        return _json_response(card)

    @app.exception_handler(ApiError)
    @app.exception_handler(HTTPException)
    async def refuse(_: Request, error: ApiError | HTTPException) -> Response:
        error = error if isinstance(error, ApiError) else ApiError(error.status_code, error.detail)
        return _json_response(error.body(), error.status)

    return app


async def _read_body(request: Request) -> bytearray:
    # A web page can post any other type to loopback without the browser asking the server first.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise ApiError(415, "the Content-Type must be application/json")
    too_large = f"the body is larger than the limit of {MAX_BODY_BYTES} bytes"
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise ApiError(413, too_large)
    data = bytearray()

    async def read() -> None:
        async for part in request.stream():
            data.extend(part)
            if len(data) > MAX_BODY_BYTES:
                raise ApiError(413, too_large)

    try:
        await asyncio.wait_for(read(), BODY_SECONDS)
    except (asyncio.TimeoutError, ClientDisconnect):
        raise ApiError(408, f"the body did not arrive whole within {BODY_SECONDS:g} seconds") from None
    return data


def _parsed(route: Route, data: bytearray) -> bodies.Body:
    try:
        fields = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"the body is not valid JSON: {error}") from None
    return route.parse(fields)


async def _close_on_disconnect(request: Request, ticket: Ticket) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
    ticket.close()


async def _events(ticket: Ticket) -> AsyncIterator[str]:
    is_last = False
    while not is_last:
        try:
            chunks, is_last = await ticket.next()
        except ApiError as error:  # The status has gone out already, so OpenAI's clients look for an error here.
            chunks, is_last = [error.body()], True
        yield "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks) + "data: [DONE]\n\n" * is_last


def _json_response(body: Json, status: int = 200) -> Response:
    return Response(json.dumps(body), status, media_type="application/json")
