"""Decides which tokens of which sequences make up each step.

Running sequences go first, oldest first, and waiting ones join while there are tokens, rows and pages to spare. When
pages run out, the youngest running sequence gives up its own, and computes them again later. Between the
server's calls, `sharing` decides who is next.
"""

import functools

from fusedops.engine.page_tables import PageTables
from fusedops.engine.pages import PagePool
from fusedops.engine.sequence import Sequence
from fusedops.engine.sharing import Shares, Waiting
from fusedops.engine.state_pool import StatePool
from fusedops.models.layers.span import Span

_new_span = functools.partial(tuple.__new__, Span)  # It takes all the fields, at half the cost of Span(...).


class Scheduler:
    def __init__(
        self, pool: PagePool, max_batch: int, step_tokens: int, step_logits: int, states: StatePool | None = None,
        windows: tuple[int | None, ...] = (None,), shared_step_tokens: int | None = None,
    ) -> None:  # fmt: skip
        """`step_tokens` and `step_logits` limit a step, and are at least `max_batch`. `windows` are of `PageGroups`.

        `shared_step_tokens` is a smaller limit, for a step that decoding rows or the server's other calls wait for.
        """
        self.pool, self._max_batch, self._step_tokens, self._step_logits = pool, max_batch, step_tokens, step_logits
        self._shared_step_tokens = min(shared_step_tokens or step_tokens, step_tokens)
        self.states, self.tables = states, PageTables(pool, windows, step_tokens)
        # For each row of a step's choices, the tokens of a span that follows it. New lists for all would wake the
        # garbage collector in every step.
        self._unread_tokens = [[~row] for row in range(step_logits)]
        self.running: list[Sequence] = []
        self.waiting = Waiting()
        self._shares, self._has_overtaken = Shares(self.waiting), False
        self.preemptions = 0

    def add(self, sequence: Sequence) -> None:
        """All but the last of its `max_length` tokens must fit in `tables.longest`."""
        sequence.since = self._shares.step
        self.waiting.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.waiting:
            self.waiting.remove(sequence)
        else:
            self.running.remove(sequence)
            self._shares.note_end(sequence)
            self._release_pages(sequence)

    def schedule(self) -> list[Span]:
        """The next step, which the caller must start. Its choices are numbered in the order of the spans."""
        if self.states is not None:
            for sequence in self.running:
                if sequence.snapshots is not None and len(sequence.snapshots.saved) > 1:
                    self.states.settle(sequence.snapshots, sequence.computed)
        self._shares.step += 1
        step_tokens = self._share_between_calls() if self._shares.is_contested else self._step_tokens
        spans = self._take_decoding_spans()
        if spans:
            step_tokens = min(step_tokens, self._shared_step_tokens)
        tokens = logits = index = len(spans)
        preempted = False
        while tokens < step_tokens and logits < self._step_logits:
            if index == len(self.running) and (preempted or not self._admit_next()):
                break
            sequence = self.running[index]
            self.tables.sweep(sequence)
            end = min(
                sequence.computable,
                sequence.computed + step_tokens - tokens,
                sequence.next_logits + self._step_logits - logits,
            )
            if not self.tables.can_grow(sequence, end):
                self._preempt(self.running[-1])
                preempted = True
                continue
            if end > sequence.computed:
                spans.append(self._take_span(sequence, end, logits))
                tokens, logits = tokens + len(spans[-1].tokens), logits + spans[-1].logits
            index += 1
        return spans

    def reserve_guesses(self, sequence: Sequence, count: int) -> int:
        """Makes room for up to `count` tokens after the scheduled ones, without preempting. Returns how many."""
        end = min(sequence.computed + count, sequence.max_length - 1)
        while not self.tables.can_grow(sequence, end):
            end -= 1
        self.tables.grow(sequence, end)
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
            if start < sequence.prompt_length or sequence.new_slot is not None:
                break
            if start // size > sequence.swept:
                self.tables.sweep(sequence)
            if start == sequence.room:
                if not self.tables.can_grow(sequence, end):
                    break
                self.tables.grow(sequence, end)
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
        self.tables.grow(sequence, end)
        start, known = sequence.computed, len(sequence.tokens)
        tokens = sequence.tokens[start:end].tolist() + [~sequence.chosen_row] * (end > known)
        logits = max(end - sequence.next_logits, 0)
        sequence.computed, sequence.next_logits = end, sequence.next_logits + logits
        if logits and end >= known:
            sequence.unread, sequence.chosen_row = sequence.unread + 1, earlier_logits + logits - 1
        # A step with a prefill writes a layer's cache before it attends, so later spans of it can share these pages. A
        # decode step does both in one kernel, and there they cannot.
        if len(tokens) > 1:
            self.tables.publish(sequence)
        span = Span(sequence, start, tokens, sequence.pages, logits, in_prompt=start < sequence.prompt_length)
        if self.states is None or sequence.snapshots is None:
            return span
        size, own_slot = self.pool.page_size, sequence.snapshots.slot
        if sequence.new_slot is not None:
            own_slot, sequence.new_slot = sequence.new_slot, None
        lengths = [length for length in (sequence.branch, (end - 1) // size * size) if start < length < end]
        prefixes = self.states.for_prefixes({length: sequence.digests[length // size - 1] for length in lengths})
        return sequence.snapshots.attach(span, [*prefixes, (end, own_slot)])

    def _share_between_calls(self) -> int:
        """Gives a row to a call that is due for one, and orders the prefills. Returns the step's limit of tokens."""
        # Overtaking in every step could keep a long prompt waiting for ever.
        self._has_overtaken = not self._has_overtaken and (short_step := self._let_short_prompts_overtake()) > 0
        if self._has_overtaken:
            return short_step
        if any(each.uncomputed > 1 for each in self.running):
            self.running.sort(key=lambda each: (each.uncomputed > 1, each.since))
        elif self.waiting and not self._admit_next():
            self._take_a_row(self._shares.next_to_take_a_row())
        return self._shared_step_tokens

    def _let_short_prompts_overtake(self) -> int:
        """Returns the tokens of a step that holds only them and the decoding rows, or 0 if there are none."""
        prefills = [each for each in self.running if each.uncomputed > 1]
        prefills += [self._shares.next_in_line()] if self.waiting else []
        short = max((each.uncomputed for each in prefills), default=0) // 2
        tokens = sum(each.uncomputed for each in self.running if 1 < each.uncomputed <= short)
        for sequence in self._shares.newcomers():
            if tokens >= self._shared_step_tokens or sequence.uncomputed > short or not self._take_a_row(sequence):
                break
            tokens += sequence.uncomputed
        if not tokens:
            return 0
        self.running.sort(key=lambda each: each.uncomputed)
        return min(sum(each.uncomputed for each in self.running if each.uncomputed <= short), self._shared_step_tokens)

    def _take_a_row(self, sequence: Sequence) -> bool:
        while not self._admit(sequence):
            if (other := self._shares.who_makes_way(self.running, sequence)) is None:
                return False
            self._preempt(other)
        return True

    def _admit_next(self) -> bool:
        return bool(self.waiting) and self._admit(self._shares.next_in_line())

    def _admit(self, sequence: Sequence) -> bool:
        """Starts a waiting sequence, if all its tokens fit and leave a block for each running one."""
        if len(self.running) == self._max_batch:
            return False
        prefix = self.tables.cached_prefix(sequence, None if self.states is None else self.states.has_snapshot)
        if self.tables.pages_to_start(sequence, prefix) + len(self.running) * self.tables.groups > self.pool.available:
            return False
        if self.states is not None:
            sequence.snapshots = self.states.admit(prefix.digests[-1] if prefix.digests else None, prefix.tokens)
            if sequence.snapshots is None:
                return False
            sequence.new_slot = self.states.slots.allocate()
        self.tables.start(sequence, prefix)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = prefix.tokens
        self.waiting.remove(sequence)
        self.running.append(sequence)
        self._shares.note_start(sequence)
        return True

    def _release_pages(self, sequence: Sequence) -> None:
        self.tables.release(sequence)
        if self.states is not None and sequence.snapshots is not None:
            unused = [] if sequence.new_slot is None else [sequence.new_slot]
            self.states.release(sequence.snapshots.go_back_to(0) + unused)
            sequence.snapshots = sequence.new_slot = None

    def _preempt(self, sequence: Sequence) -> None:
        self.remove(sequence)
        self.waiting.add(sequence, first=True)
        self.preemptions += 1
