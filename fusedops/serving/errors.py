"""An error in OpenAI's form."""

from typing import Any

# By these, clients such as LangChain and LiteLLM tell one error from another.
_USUAL_CODES = {
    400: "invalid_value", 403: "host_not_allowed", 404: "unknown_url", 405: "method_not_allowed",
    408: "request_timeout", 413: "request_too_large", 415: "unsupported_media_type", 429: "rate_limit_exceeded",
    500: "server_error",
}  # fmt: skip

CLIENT_LEFT = "client_closed_request"


class ApiError(Exception):
    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self._param, self.code = status, param, code or _USUAL_CODES.get(status)

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": self._param, "code": self.code}}


def client_has_left() -> ApiError:
    """No one reads this error. It ends the request's task, and gives the log its status."""
    return ApiError(499, "the client has left", code=CLIENT_LEFT)
