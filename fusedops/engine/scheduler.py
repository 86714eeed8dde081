"""Decides which tokens of which sequences make up each step.

Running sequences go first, oldest first, and waiting ones join while there are tokens, rows and pages to spare. When
pages run out, the youngest running sequence gives up its own, and computes them again later.
"""

import functools
from array import array
from collections import OrderedDict
from dataclasses import dataclass, field

from fusedops.engine.pages import PagePool, digest_of
from fusedops.engine.state_pool import StatePool
from fusedops.models.layers.span import Span
from fusedops.models.runtime.snapshots import Snapshots

_new_span = functools.partial(tuple.__new__, Span)  # It takes all the fields, at half the cost of Span(...).


@dataclass(eq=False)
class Sequence:
    tokens: "array[int]"  # Those that the host knows.
    max_length: int  # It ends with so many tokens, the last of which is never computed.
    next_logits: int = 0  # The first position whose logits are still to be computed.
    prompt_length: int = 0  # The tokens that were given, and not generated.
    computed: int = 0  # The positions whose keys and values a started step has written, or will.
    unread: int = 0  # Tokens that a started step chooses, and that the host has not seen yet.
    chosen_row: int = 0  # Which of its step's choices the last of those is.
    cached_tokens: int | None = None  # What it found in the cache when it first ran.
    pages: "array[int]" = field(default_factory=lambda: array("i"))
    digests: list[bytes] = field(default_factory=list)  # Of its leading full pages.
    snapshots: Snapshots | None = None  # It has these while it runs, if the model is recurrent.
    branch: int = 0  # Where it left the prefix of an earlier sequence. Others may well leave there too.

    @property
    def computable(self) -> int:
        """How many positions can be computed so far."""
        return min(len(self.tokens) + self.unread, self.max_length - 1)


class Scheduler:
    def __init__(
        self, pool: PagePool, max_batch: int, step_tokens: int, step_logits: int, states: StatePool | None = None
    ) -> None:
        """`step_tokens` and `step_logits` limit a step, and are at least `max_batch`."""
        self.pool, self._max_batch, self._step_tokens, self._step_logits = pool, max_batch, step_tokens, step_logits
        self.states = states
        # For each row of a step's choices, the tokens of a span that follows it. New lists for all would wake the
        # garbage collector in every step.
        self._unread_tokens = [[~row] for row in range(step_logits)]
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

    def schedule(self) -> list[Span]:
        """The next step, which the caller must start. Its choices are numbered in the order of the spans."""
        if self.states is not None:
            for sequence in self.running:
                if sequence.snapshots is not None and len(sequence.snapshots.saved) > 1:
                    self.states.settle(sequence.snapshots, sequence.computed)
        spans = self._take_decoding_spans()
        tokens = logits = index = len(spans)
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
                spans.append(self._take_span(sequence, end, logits))
                tokens, logits = tokens + len(spans[-1].tokens), logits + spans[-1].logits
            index += 1
        return spans

    def reserve_guesses(self, sequence: Sequence, count: int) -> int:
        """Makes room for up to `count` tokens after the scheduled ones, without preempting. Returns how many."""
        room = (len(sequence.pages) + self.pool.available) * self.pool.page_size
        end = min(sequence.computed + count, sequence.max_length - 1, room)
        self._grow(sequence, end)
        return end - sequence.computed

    def with_guesses(self, span: Span, guesses: list[int]) -> Span:
        """Adds reserved guesses to a span of one token, or as many of them as there are slots for."""
        snapshots, saves = span.owner.snapshots, span.saves
        if self.states is not None:
            earlier = self.states.for_guesses(span.end, len(guesses))
            guesses, saves = guesses[: len(earlier)], [*earlier, (span.end + len(earlier), snapshots.slot)]
            snapshots.record(saves)
        return span._replace(tokens=span.tokens + guesses, logits=1 + len(guesses), guesses=len(guesses), saves=saves)

    def append(self, sequence: Sequence, token: int, was_guessed: bool) -> None:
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

    def _take_decoding_spans(self) -> list[Span]:
        """The leading sequences that only need their next token, which in most steps are all of them.

        This does for those what the general path would, in few enough instructions for the host to keep up with a GPU.
        """
        spans, size = [], self.pool.page_size
        for row, sequence in enumerate(self.running):
            start, known, snapshots = sequence.computed, sequence.tokens, sequence.snapshots
            end = start + 1
            if not start == sequence.next_logits == len(known) + sequence.unread - 1 or end >= sequence.max_length:
                break
            if start < sequence.prompt_length:
                break
            if start // size > len(sequence.digests):
                self._publish_full_pages(sequence)
            if start == len(sequence.pages) * size:
                if not self.pool.available:
                    break
                sequence.pages.append(self.pool.allocate())
            tokens = self._unread_tokens[sequence.chosen_row] if sequence.unread else [known[start]]
            state, saves = -1, None
            if snapshots is not None:
                state = snapshots.saved[0][1]
                saves = snapshots.saved = [(end, state)]
            spans.append(_new_span((sequence, start, tokens, sequence.pages, 1, 0, state, saves or (), False)))
            sequence.computed = sequence.next_logits = end
            sequence.unread += 1
            sequence.chosen_row = row
        return spans

    def _take_span(self, sequence: Sequence, end: int, earlier_logits: int) -> Span:
        self._grow(sequence, end)
        start, known = sequence.computed, len(sequence.tokens)
        tokens = sequence.tokens[start:end].tolist() + [~sequence.chosen_row] * (end > known)
        logits = max(end - sequence.next_logits, 0)
        sequence.computed, sequence.next_logits = end, sequence.next_logits + logits
        if logits and end >= known:
            sequence.unread, sequence.chosen_row = sequence.unread + 1, earlier_logits + logits - 1
        # A step with a prefill writes a layer's cache before it attends, so later spans of it can share these pages. A
        # decode step does both in one kernel, and there they cannot.
        if len(tokens) > 1:
            self._publish_full_pages(sequence)
        span = Span(sequence, start, tokens, sequence.pages, logits, in_prompt=start < sequence.prompt_length)
        if self.states is None or sequence.snapshots is None:
            return span
        size, own_slot = self.pool.page_size, self.states.own_slot(sequence.snapshots)
        lengths = [length for length in (sequence.branch, (end - 1) // size * size) if start < length < end]
        prefixes = self.states.for_prefixes({length: sequence.digests[length // size - 1] for length in lengths})
        return sequence.snapshots.attach(span, [*prefixes, (end, own_slot)])

    def _admit_next(self) -> bool:
        """Starts the first waiting sequence, if all its tokens fit and leave a page for each running one."""
        if not self.waiting or len(self.running) == self._max_batch:
            return False
        sequence = next(iter(self.waiting))
        pages, digests, computed = self._cached_prefix(sequence)
        sequence.branch = len(digests) * self.pool.page_size
        if self.states is not None:
            kept = self.states.usable_pages(digests)
            pages, digests, computed = pages[:kept], digests[:kept], kept * self.pool.page_size
        needed = self._pages_for(sequence.computable) - sum(map(self.pool.is_held, pages))
        if needed + len(self.running) > self.pool.available:
            return False
        if self.states is not None:
            sequence.snapshots = self.states.admit(digests[-1] if digests else None, computed)
            if sequence.snapshots is None:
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
        if self.states is not None and sequence.snapshots is not None:
            self.states.release(sequence.snapshots.go_back_to(0))
        sequence.pages, sequence.digests, sequence.computed, sequence.snapshots = array("i"), [], 0, None

    def _preempt_youngest(self) -> None:
        sequence = self.running.pop()
        self._release_pages(sequence)
        self.waiting[sequence] = None
        self.waiting.move_to_end(sequence, last=False)
