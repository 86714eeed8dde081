"""Hands out the pages of the KV cache, and finds those whose tokens an earlier sequence has already computed."""

import hashlib
from array import array
from collections import OrderedDict


def digest_of(earlier: bytes, tokens: "array[int]") -> bytes:
    """Names a page's tokens together with all before them, on which their keys and values depend."""
    return hashlib.blake2b(earlier + tokens.tobytes(), digest_size=16).digest()


class PagePool:
    """A page is held by sequences, or idle but still findable by its digest, or free.

    Args:
        idle_limit: with this many idle pages, or as many as were ever held at once, the oldest is reused in preference
            to a page that was never written. Memory that is committed on first use then stops growing.
        passed_limit: the most idle pages to keep of those that a sliding window has passed. The older ones become free.
    """

    def __init__(
        self, count: int, page_size: int, idle_limit: int | None = None, passed_limit: int | None = None
    ) -> None:
        self.count, self.page_size = count, page_size
        self._idle_limit = count if idle_limit is None else idle_limit
        self._passed_limit = count if passed_limit is None else passed_limit
        self._holders: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # Least recently used first.
        self._passed: OrderedDict[int, None] = OrderedDict()  # Some of the idle ones, in the same order.
        self._free: list[int] = []
        self._written = 0  # The pages from this one on were never handed out.
        self._by_digest: dict[bytes, int] = {}
        self._digests: dict[int, bytes] = {}

    @property
    def held(self) -> int:
        return len(self._holders)

    @property
    def available(self) -> int:
        return self.count - len(self._holders)

    def allocate(self) -> int:
        """A page for one holder to write. One must be available."""
        if self._free:
            page = self._free.pop()
        elif self._written < self.count and len(self._idle) <= self._idle_limit:
            page, self._written = self._written, self._written + 1
        else:
            page = next(iter(self._idle))
            self.withdraw(page)
        self.hold(page)
        return page

    def hold(self, page: int) -> None:
        self._idle.pop(page, None)
        self._passed.pop(page, None)
        self._holders[page] = self._holders.get(page, 0) + 1
        self._idle_limit = max(self._idle_limit, len(self._holders))

    def release(self, page: int, *, is_passed: bool = False) -> None:
        self._holders[page] -= 1
        if self._holders[page]:
            return
        del self._holders[page]
        if page not in self._digests:
            self._free.append(page)
            return
        self._idle[page] = None
        if is_passed:
            self._passed[page] = None
        if len(self._passed) > self._passed_limit:
            oldest, _ = self._passed.popitem(last=False)
            del self._idle[oldest]
            self.withdraw(oldest)
            self._free.append(oldest)

    def is_held(self, page: int) -> bool:
        return page in self._holders

    def is_published(self, page: int) -> bool:
        return page in self._digests

    def find(self, digest: bytes) -> int | None:
        return self._by_digest.get(digest)

    def publish(self, page: int, digest: bytes) -> None:
        """Lets other sequences find the page. If another has the same tokens, that one keeps serving."""
        if digest not in self._by_digest:
            self._by_digest[digest], self._digests[page] = page, digest

    def withdraw(self, page: int) -> None:
        """Undoes `publish`, for a page that is about to be written."""
        del self._by_digest[self._digests.pop(page)]
