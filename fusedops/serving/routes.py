"""The three routes that run the model, for the server and for a batch file alike."""

from collections.abc import Callable
from typing import Any, NamedTuple

from fusedops.engine.request_builder import RequestBuilder
from fusedops.engine.tokenizer import TooLongError
from fusedops.serving import bodies, chat, completions, embeddings
from fusedops.serving.calls import Call
from fusedops.serving.errors import ApiError


class Route(NamedTuple):
    body: type[bodies.Body]
    make_call: Callable[[Any, RequestBuilder, str], Call]
    prompt_field: str

    def parse(self, fields: Any) -> bodies.Body:
        return bodies.parse(self.body, fields)

    def start(self, body: bodies.Body, builder: RequestBuilder, model: str) -> Call:
        """`model` is the name that the response gives."""
        try:
            return self.make_call(body, builder, model)
        except TooLongError as error:
            raise ApiError(400, str(error), param=self.prompt_field, code="context_length_exceeded") from error
        except ValueError as error:
            raise ApiError(400, str(error)) from error


ROUTES = {
    "/v1/chat/completions": Route(bodies.ChatBody, chat.start, "messages"),
    "/v1/completions": Route(bodies.CompletionBody, completions.start, "prompt"),
    "/v1/embeddings": Route(bodies.EmbeddingBody, embeddings.EmbeddingCall, "input"),
}
