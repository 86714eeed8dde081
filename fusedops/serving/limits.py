"""The limits on what one body, and all the open ones together, may make the server hold. Each is above real use."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from fusedops.serving.errors import ApiError

MAX_BODY_BYTES, BODY_SECONDS = 4 << 20, 60.0
SMALL_BODY_BYTES = 64 << 10  # A body up to this size is quick to read, and counts towards no limit of all bodies.
MAX_N, MAX_TOOLS, MAX_MESSAGES = 128, 128, 4096
MAX_STOP_TOKEN_IDS = 1024
MAX_JSON_VALUES, MAX_JSON_DEPTH = 1 << 17, 128  # Of a body, apart from the token ids of its prompts.
MAX_SEQUENCES = 2048  # Of one body: its prompts times `n`, or its inputs.
MAX_PROMPT_TOKENS = 1 << 22  # Of all those sequences.
MAX_LOGPROBS_HELD = 1 << 19  # The log-probabilities of one body that have not been sent.

MAX_OPEN_BODY_BYTES = 16 * MAX_BODY_BYTES  # Of large bodies that are arriving, or waiting to be read.
MAX_OPEN_RESPONSE_BYTES = 1 << 30  # Of large responses that their clients are still reading.
# So many of each body count towards neither of the next two limits, so that a few large bodies shut no small one out.
FREE_SEQUENCES, FREE_PROMPT_TOKENS = 8, 1 << 15
MAX_OPEN_SEQUENCES = 2 * MAX_SEQUENCES
MAX_OPEN_PROMPT_TOKENS = 4 * MAX_PROMPT_TOKENS
MAX_OPEN_LOGPROBS = 4 * MAX_LOGPROBS_HELD


def check_body_limit(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise ApiError(400, f"the body asks for {count} {what}; the limit is {limit}", code="limit_exceeded")


@dataclass
class Quota:
    what: str
    limit: int
    used: int = 0

    @contextlib.contextmanager
    def hold(self, count: int) -> Iterator[None]:
        if self.used + count > self.limit:
            raise ApiError(429, f"the server has its limit of {self.limit} {self.what}")
        self.used += count
        try:
            yield
        finally:
            self.used -= count
