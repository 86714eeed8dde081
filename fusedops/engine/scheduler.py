"""Decides which tokens of which sequences make up each step.

Running sequences go first, oldest first, and waiting ones join while there are tokens, rows and pages to spare. When
pages run out, the youngest running sequence gives up its own, and computes them again later.
"""

from array import array
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import NamedTuple

from fusedops.engine.pages import PagePool, digest_of


@dataclass(eq=False)
class Sequence:
    tokens: "array[int]"  # Those that the host knows.
    max_length: int  # It ends with so many tokens, the last of which is never computed.
    next_logits: int  # The first position whose logits are still to be computed.
    computed: int = 0  # The positions whose keys and values a started step has written, or will.
    unread: int = 0  # Tokens that a started step chooses, and that the host has not seen yet.
    chosen_row: int = 0  # Which of its step's choices the last of those is.
    cached_tokens: int | None = None  # What it found in the cache when it first ran.
    pages: "array[int]" = field(default_factory=lambda: array("i"))
    digests: list[bytes] = field(default_factory=list)  # Of its leading full pages.

    @property
    def computable(self) -> int:
        """How many positions can be computed so far."""
        return min(len(self.tokens) + self.unread, self.max_length - 1)


class Piece(NamedTuple):
    """One sequence's part in a step."""

    sequence: Sequence
    start: int
    tokens: list[int]  # `~i` stands for choice `i` of the step before.
    logits: int  # So many of the last tokens need theirs.
    guesses: int = 0  # So many of the last tokens are speculative.


class Scheduler:
    def __init__(self, pool: PagePool, max_batch: int, step_tokens: int, step_logits: int) -> None:
        """`step_tokens` and `step_logits` limit a step, and are at least `max_batch`."""
        self.pool, self._max_batch, self._step_tokens, self._step_logits = pool, max_batch, step_tokens, step_logits
        self.running: list[Sequence] = []
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()

    def add(self, sequence: Sequence) -> None:
        """The pool must be able to hold all but the last of its `max_length` tokens."""
        self.waiting[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.waiting:
            del self.waiting[sequence]
        else:
            self.running.remove(sequence)
            self._release_pages(sequence)

    def schedule(self) -> list[Piece]:
        """The next step, which the caller must start. Its choices are numbered in the order of the pieces."""
        pieces: list[Piece] = []
        tokens = logits = index = 0
        preempted = False
        while tokens < self._step_tokens and logits < self._step_logits:
            if index == len(self.running) and (preempted or not self._admit_next()):
                break
            sequence = self.running[index]
            self._publish_full_pages(sequence)
            end = min(
                sequence.computable,
                sequence.computed + self._step_tokens - tokens,
                sequence.next_logits + self._step_logits - logits,
            )
            if self._pages_for(end) - len(sequence.pages) > self.pool.available:
                self._preempt_youngest()
                preempted = True
                continue
            if end > sequence.computed:
                pieces.append(self._take_piece(sequence, end, logits))
                tokens, logits = tokens + len(pieces[-1].tokens), logits + pieces[-1].logits
            index += 1
        return pieces

    def reserve_guesses(self, sequence: Sequence, count: int) -> int:
        """Makes room for up to `count` tokens after the scheduled ones, without preempting. Returns how many."""
        room = (len(sequence.pages) + self.pool.available) * self.pool.page_size
        end = min(sequence.computed + count, sequence.max_length - 1, room)
        self._grow(sequence, end)
        return end - sequence.computed

    def append(self, sequence: Sequence, token: int, *, was_guessed: bool = False) -> None:
        """Takes a token that a step chose. If that step guessed it too, it has been computed already."""
        sequence.tokens.append(token)
        if was_guessed:
            sequence.computed += 1
            sequence.next_logits += 1
        else:
            sequence.unread -= 1

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self.pool.page_size)

    def _grow(self, sequence: Sequence, tokens: int) -> None:
        sequence.pages.extend(self.pool.allocate() for _ in range(self._pages_for(tokens) - len(sequence.pages)))

    def _take_piece(self, sequence: Sequence, end: int, earlier_logits: int) -> Piece:
        self._grow(sequence, end)
        start, known = sequence.computed, len(sequence.tokens)
        tokens = sequence.tokens[start:end].tolist() + [~sequence.chosen_row] * (end > known)
        logits = max(end - sequence.next_logits, 0)
        sequence.computed, sequence.next_logits = end, sequence.next_logits + logits
        if logits and end >= known:
            sequence.unread, sequence.chosen_row = sequence.unread + 1, earlier_logits + logits - 1
        # A step with a prefill writes a layer's cache before it attends, so later pieces of it can share these pages. A
        # decode step does both in one kernel, and there they cannot.
        if len(tokens) > 1:
            self._publish_full_pages(sequence)
        return Piece(sequence, start, tokens, logits)

    def _admit_next(self) -> bool:
        """Starts the first waiting sequence, if all its tokens fit and leave a page for each running one."""
        if not self.waiting or len(self.running) == self._max_batch:
            return False
        sequence = next(iter(self.waiting))
        pages, digests, computed = self._cached_prefix(sequence)
        needed = self._pages_for(sequence.computable) - sum(map(self.pool.is_held, pages))
        if needed + len(self.running) > self.pool.available:
            return False
        for page in pages:
            self.pool.hold(page)
        if len(pages) > len(digests):
            self.pool.withdraw(pages[-1])
        sequence.pages, sequence.digests, sequence.computed = array("i", pages), digests, computed
        if sequence.cached_tokens is None:
            sequence.cached_tokens = computed
        self._grow(sequence, sequence.computable)
        del self.waiting[sequence]
        self.running.append(sequence)
        return True

    def _cached_prefix(self, sequence: Sequence) -> tuple[list[int], list[bytes], int]:
        """The pages that hold its first tokens, the digests of the full ones, and the number of those tokens."""
        size, usable = self.pool.page_size, min(sequence.next_logits, len(sequence.tokens))
        pages: list[int] = []
        digests = [b""]
        while (start := len(pages) * size) + size <= usable:
            digest = digest_of(digests[-1], sequence.tokens[start : start + size])
            if (page := self.pool.find(digest)) is None:
                break
            pages.append(page)
            digests.append(digest)
        # A sequence that has ended leaves a partly filled page, which the next turn of its chat can go on writing.
        for end in range(min(start + size - 1, usable), start, -1):
            if (page := self.pool.find(digest_of(digests[-1], sequence.tokens[start:end]))) is not None:
                return [*pages, page], digests[1:], end
        return pages, digests[1:], start

    def _digest_after(self, sequence: Sequence, end: int) -> bytes:
        """For the page that follows the sequence's digested ones, filled up to position `end`."""
        start = len(sequence.digests) * self.pool.page_size
        return digest_of(sequence.digests[-1] if sequence.digests else b"", sequence.tokens[start:end])

    def _publish_full_pages(self, sequence: Sequence) -> None:
        size = self.pool.page_size
        for index in range(len(sequence.digests), min(sequence.computed, len(sequence.tokens)) // size):
            sequence.digests.append(self._digest_after(sequence, (index + 1) * size))
            self.pool.publish(sequence.pages[index], sequence.digests[-1])

    def _release_pages(self, sequence: Sequence) -> None:
        self._publish_full_pages(sequence)
        known = min(sequence.computed, len(sequence.tokens))
        if known % self.pool.page_size:
            self.pool.publish(sequence.pages[len(sequence.digests)], self._digest_after(sequence, known))
        for page in reversed(sequence.pages):  # A later page is of no use without the earlier ones, so it goes first.
            self.pool.release(page)
        sequence.pages, sequence.digests, sequence.computed = array("i"), [], 0

    def _preempt_youngest(self) -> None:
        sequence = self.running.pop()
        self._release_pages(sequence)
        self.waiting[sequence] = None
        self.waiting.move_to_end(sequence, last=False)
