"""Who may ask."""

import hmac
from collections.abc import Collection
from dataclasses import dataclass

from fastapi import Request

from fusedops.serving.errors import ApiError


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
