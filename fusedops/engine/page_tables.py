"""Keeps each sequence's block tables: finds its cached prefix, gives it pages, and takes back those that it has passed.

A block is a page's worth of a sequence's positions. It takes one page in each group of layers (see
models/layers/page_groups.py). A group with a sliding window holds only the blocks that its next queries can see.
"""

import bisect
from array import array
from collections.abc import Callable
from typing import NamedTuple

from fusedops.engine.pages import PagePool, digest_of
from fusedops.engine.sequence import Sequence
from fusedops.sizes import ceil_div

NO_PAGE = -1
_MOST_TOKENS = 2**30  # Where every layer slides, a pool sets no limit on a sequence's length.


class Prefix(NamedTuple):
    """What the pool has of a sequence's first tokens."""

    tokens: int
    pages: "array[int]"  # As in `Sequence.pages`.
    digests: list[bytes]  # Of its full blocks.
    branch: int  # How far the full groups have the tokens. A missing window or snapshot can cut the prefix shorter.


class PageTables:
    def __init__(self, pool: PagePool, windows: tuple[int | None, ...], step_tokens: int) -> None:
        """`windows` has an entry for each group, and no span has more than `step_tokens` tokens."""
        self._pool, self._size, self.groups = pool, pool.page_size, len(windows)
        self._full_groups = [group for group, window in enumerate(windows) if window is None]
        # For each sliding group, how many blocks before its own a query can see.
        self._reaches = {group: ceil_div(window - 1, self._size) for group, window in enumerate(windows) if window}
        self._span_blocks = 1 + ceil_div(step_tokens - 1, self._size)
        lengths = range(1, _MOST_TOKENS // self._size + 1)
        # The most tokens that the pool can hold of a sequence that runs alone.
        self.longest = bisect.bisect_right(lengths, pool.count, key=self._most_pages) * self._size

    def _most_pages(self, blocks: int) -> int:
        sliding = sum(min(blocks, reach + self._span_blocks) for reach in self._reaches.values())
        return blocks * len(self._full_groups) + sliding

    def cached_prefix(self, sequence: Sequence, has_snapshot: Callable[[bytes], bool] | None) -> Prefix:
        """A recurrent model can only go on from the end of a block whose digest `has_snapshot`."""
        size, usable = self._size, min(sequence.next_logits, len(sequence.tokens))
        digests: list[bytes] = []
        for start in range(0, usable - size + 1, size):
            digest = digest_of(digests[-1] if digests else b"", sequence.tokens[start : start + size])
            if any(self._find(digest, group) == NO_PAGE for group in self._full_groups):
                break
            digests.append(digest)
        branch = len(digests) * size
        while digests and (blocks := self._resumable_blocks(digests, has_snapshot)) < len(digests):
            del digests[blocks:]
        pages = array("i", [NO_PAGE]) * (len(digests) * self.groups)
        for group in range(self.groups):
            for block in range(self._first_seen(group, len(digests)), len(digests)):
                pages[block * self.groups + group] = self._find(digests[block], group)
        start = len(digests) * size
        # A sequence that has ended leaves a partly filled block, which the next turn of its chat can go on writing.
        for end in range(min(start + size - 1, usable), start, -1) if has_snapshot is None else ():
            digest = digest_of(digests[-1] if digests else b"", sequence.tokens[start:end])
            if NO_PAGE not in (last := array("i", (self._find(digest, group) for group in range(self.groups)))):
                return Prefix(end, pages + last, digests, branch)
        return Prefix(start, pages, digests, branch)

    def _resumable_blocks(self, digests: list[bytes], has_snapshot: Callable[[bytes], bool] | None) -> int:
        """All the blocks, if a sequence can go on after them, or else a smaller number to try next."""
        if has_snapshot is not None and not has_snapshot(digests[-1]):
            return len(digests) - 1
        for group in self._reaches:
            for block in range(self._first_seen(group, len(digests)), len(digests)):
                if self._find(digests[block], group) == NO_PAGE:
                    return block
        return len(digests)

    def pages_to_start(self, sequence: Sequence, prefix: Prefix) -> int:
        """How many of the pool's available pages `start` would take."""
        held, blocks = len(prefix.pages) // self.groups, ceil_div(sequence.computable, self._size)
        new = (blocks - held) * len(self._full_groups)
        new += (self._reserved_blocks(sequence, prefix) - held) * len(self._reaches)
        return new + sum(page != NO_PAGE and not self._pool.is_held(page) for page in prefix.pages)

    def start(self, sequence: Sequence, prefix: Prefix) -> None:
        """Gives a sequence its prefix, and reserves pages for the rest of its prompt."""
        for index, page in enumerate(prefix.pages):
            if page != NO_PAGE:
                self._pool.hold(page)
                if index >= len(prefix.digests) * self.groups:
                    self._pool.withdraw(page)
        sequence.room = len(prefix.pages) // self.groups * self._size
        sequence.pages, sequence.digests, sequence.swept = prefix.pages[:], prefix.digests, len(prefix.digests)
        sequence.computed, sequence.branch = prefix.tokens, prefix.branch
        self._extend_full_groups(sequence, ceil_div(sequence.computable, self._size))
        self.grow(sequence, self._reserved_blocks(sequence, prefix) * self._size)

    def _reserved_blocks(self, sequence: Sequence, prefix: Prefix) -> int:
        """A sliding group reserves only until its window is full, since it then gives up as many pages as it takes."""
        blocks, first = ceil_div(sequence.computable, self._size), len(prefix.digests)
        return min([blocks, *(max(first, reach) + self._span_blocks for reach in self._reaches.values())])

    def can_grow(self, sequence: Sequence, tokens: int) -> bool:
        if tokens <= sequence.room:
            return True
        blocks = ceil_div(tokens, self._size)
        full = max(blocks - len(sequence.pages) // self.groups, 0) * len(self._full_groups)
        return full + (blocks - sequence.room // self._size) * len(self._reaches) <= self._pool.available

    def grow(self, sequence: Sequence, tokens: int) -> None:
        """Gives every group its pages as far as so many tokens. The pool must have them."""
        if tokens <= sequence.room:
            return
        blocks = ceil_div(tokens, self._size)
        self._extend_full_groups(sequence, blocks)
        for block in range(sequence.room // self._size, blocks):
            for group in self._reaches:
                sequence.pages[block * self.groups + group] = self._pool.allocate()
        sequence.room = blocks * self._size

    def _extend_full_groups(self, sequence: Sequence, blocks: int) -> None:
        for index in range(len(sequence.pages), blocks * self.groups):
            sequence.pages.append(NO_PAGE if index % self.groups in self._reaches else self._pool.allocate())

    def publish(self, sequence: Sequence) -> None:
        """Lets other sequences find the blocks that it has filled."""
        for block in range(len(sequence.digests), min(sequence.computed, len(sequence.tokens)) // self._size):
            sequence.digests.append(self._publish_next_block(sequence, (block + 1) * self._size))

    def sweep(self, sequence: Sequence) -> None:
        """Before its next span: publishes its full blocks, and gives up the pages that its windows have passed."""
        self.publish(sequence)
        # Later prompts are likeliest to go on from these places, so the windows that end there stay in the cache.
        forks = [length // self._size for length in (sequence.cached_tokens, sequence.branch, sequence.prompt_length)
                 if length]  # fmt: skip
        for group, reach in self._reaches.items():
            for block in range(self._first_seen(group, sequence.swept), self._first_seen(group, len(sequence.digests))):
                index, is_near_fork = block * self.groups + group, any(0 <= fork - block <= reach + 1 for fork in forks)
                self._pool.release(sequence.pages[index], is_passed=not is_near_fork)
                sequence.pages[index] = NO_PAGE
        sequence.swept = len(sequence.digests)

    def release(self, sequence: Sequence) -> None:
        self.publish(sequence)
        if (known := min(sequence.computed, len(sequence.tokens))) % self._size:
            self._publish_next_block(sequence, known)
        for page in reversed(sequence.pages):  # A later page is of no use without the earlier ones, so it goes first.
            if page != NO_PAGE:
                self._pool.release(page)
        sequence.pages, sequence.digests = array("i"), []
        sequence.computed = sequence.room = sequence.swept = 0

    def _publish_next_block(self, sequence: Sequence, end: int) -> bytes:
        """The block that follows the digested ones is filled up to position `end`. Returns its digest."""
        block = len(sequence.digests)
        digest = digest_of(sequence.digests[-1] if block else b"", sequence.tokens[block * self._size : end])
        for group in range(self.groups):
            self._pool.publish(sequence.pages[block * self.groups + group], digest + bytes([group]))
        return digest

    def _find(self, digest: bytes, group: int) -> int:
        return NO_PAGE if (page := self._pool.find(digest + bytes([group]))) is None else page

    def _first_seen(self, group: int, block: int) -> int:
        """The first block that the group's queries see, from that block on."""
        return max(block - self._reaches.get(group, block), 0)
