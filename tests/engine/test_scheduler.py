"""The scheduler and its pages, driven at random over a cache that holds, in each slot, the tokens that led to it."""

import collections
import itertools
from array import array

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from fusedops.engine.page_tables import NO_PAGE
from fusedops.engine.pages import PagePool
from fusedops.engine.scheduler import Scheduler
from fusedops.engine.sequence import Sequence
from fusedops.engine.state_pool import StatePool


def next_token(prefix):
    """The model."""
    return hash(prefix) % 2


class Engine(RuleBasedStateMachine):
    @initialize(
        pages=st.integers(2, 12), page_size=st.integers(1, 4), max_batch=st.integers(1, 4), spare=st.integers(0, 8),
        runs_ahead=st.booleans(), idle_limit=st.none() | st.just(0), states=st.none() | st.integers(2, 7),
        windows=st.just([None]) | st.lists(st.none() | st.integers(1, 6), min_size=1, max_size=3),
    )  # fmt: skip
    def start(self, pages, page_size, max_batch, spare, runs_ahead, idle_limit, states, windows):
        self.pool = PagePool(pages * len(windows), page_size, idle_limit, None if idle_limit is None else spare)
        self.max_batch, self.step_tokens, self.windows = max_batch, max_batch + spare, tuple(windows)
        states = states and StatePool(states, idle_limit)
        self.scheduler = Scheduler(self.pool, max_batch, self.step_tokens, max_batch, states, self.windows)
        assert self.scheduler.tables.longest >= pages * page_size
        self.states = {-1: ()}  # By slot, the tokens that led to it.
        self.runs_ahead, self.slots, self.live, self.started, self.chosen = runs_ahead, {}, [], [], []

    # With two kinds of token, prompts often share a prefix.
    @rule(prompt=st.lists(st.integers(0, 1), min_size=1, max_size=14), new=st.integers(1, 12), call=st.integers(0, 2))
    def add(self, prompt, new, call=0):
        capacity = self.scheduler.tables.longest
        prompt = prompt[:capacity]
        max_length = min(len(prompt) + new, capacity + 1)
        self.live.append(Sequence(array("i", prompt), max_length, len(prompt) - 1, call=call))
        self.scheduler.add(self.live[-1])

    @precondition(lambda self: self.live)
    @rule(index=st.integers(0, 99), goes_on=st.booleans())
    def cancel(self, index, goes_on):
        sequence = self.live[index % len(self.live)]
        self.end(sequence)
        if goes_on:  # As the next turn of a chat does.
            self.add([*sequence.tokens, 1], 3)

    def end(self, sequence):
        self.live.remove(sequence)
        self.scheduler.remove(sequence)

    @rule(guesses=st.lists(st.integers(0, 1), max_size=3), steps=st.integers(1, 4))
    def run(self, guesses, steps):
        for _ in range(steps):
            self.step([] if self.runs_ahead else guesses)

    def step(self, guesses):
        spans = self.scheduler.schedule()
        assert spans or self.started or not self.live, "it is stuck"
        assert sum(len(span.tokens) for span in spans) <= self.step_tokens
        work = []
        for span in spans:
            tokens = [self.chosen[~token] if token < 0 else token for token in span.tokens]
            own = []
            if span.logits and len(tokens) == 1:
                span = self.scheduler.with_guesses(
                    span, guesses[: self.scheduler.reserve_guesses(span.owner, len(guesses))]
                )
                own = span.tokens[1:]
            work.append((span, (*span.owner.tokens[: span.start], *tokens, *own), own))
        if self.scheduler.states is not None:
            self.compute_states(work)
        results = self.compute(work)
        self.chosen = [token for _, _, tokens in results for token in tokens]
        if self.runs_ahead:
            results, self.started = self.started, results
        for sequence, own, tokens in results:
            self.deliver(sequence, own, tokens)

    def compute_states(self, work):
        """Rows run at the same time, so none may write what another reads."""
        saved = [(slot, tokens[:length]) for span, tokens, _ in work for length, slot in span.saves]
        assert len(dict(saved)) == len(saved)
        for span, tokens, _ in work:
            assert self.states[span.state] == tokens[: span.start]
            assert span.saves[-1][0] == len(tokens)
            assert span.state == span.saves[-1][1] or span.state not in dict(saved)
        self.states.update(saved)

    def compute(self, work):
        size, groups = self.pool.page_size, len(self.windows)

        def slot(span, group, position):
            page = span.pages[position // size * groups + group]
            assert self.pool.is_held(page)
            return page, position % size

        written = [
            (slot(span, group, at), (group, tokens[: at + 1]))
            for span, tokens, _ in work
            for group in range(groups)
            for at in range(span.start, len(tokens))
        ]
        assert len(dict(written)) == len(written), "two sequences write one slot"
        before, decodes = dict(self.slots), len(written) == len(work) * groups
        self.slots.update(written)
        for (span, tokens, _), (group, window) in itertools.product(work, enumerate(self.windows)):
            first = max(span.start + 1 - window, 0) if window else 0
            for at in range(first, len(tokens)):
                # A decode step reads its old keys without waiting for its own writes.
                slots = before if decodes and at < span.start else self.slots
                assert slots[slot(span, group, at)] == (group, tokens[: at + 1])
            assert all(page == NO_PAGE for page in span.pages[group::groups][: max(first // size - 1, 0)])
        return [
            (
                span.owner,
                own,
                [next_token(tokens[: len(tokens) - i]) for i in reversed(range(span.logits))],
            )
            for span, tokens, own in work
        ]

    def deliver(self, sequence, guesses, tokens):
        for token, guess in zip(tokens, [*guesses, None], strict=False):
            if sequence not in self.live:
                break
            assert token == next_token(tuple(sequence.tokens))
            self.scheduler.append(sequence, token, was_guessed=token == guess)
            if len(sequence.tokens) == sequence.max_length:
                self.end(sequence)
            if token != guess:
                break

    @invariant()
    def every_page_is_in_one_place(self):
        pool, running = self.pool, self.scheduler.running
        held = (page for sequence in running for page in sequence.pages if page != NO_PAGE)
        assert collections.Counter(held) == pool._holders
        assert sorted([*pool._holders, *pool._idle, *pool._free]) == list(range(pool._written))
        assert set(pool._passed) <= set(pool._idle) <= pool._digests.keys() == set(pool._by_digest.values())
        assert not any(sequence.pages for sequence in self.scheduler.waiting)
        assert len(running) <= self.max_batch
        assert {*running, *self.scheduler.waiting} == set(self.live)

    def teardown(self):
        if not hasattr(self, "pool"):
            return
        for _ in range(10_000):
            if self.live:
                self.step([])
        assert not self.live
        assert self.pool.available == self.pool.count
        self.scheduler.schedule()
        assert (states := self.scheduler.states) is None or states.slots.available == states.slots.count


TestScheduler = Engine.TestCase
TestScheduler.settings = settings(max_examples=3 * settings().max_examples, stateful_step_count=40)


def test_a_pool_stops_taking_new_memory_once_enough_pages_are_idle():
    pool = PagePool(1000, 4, idle_limit=5)
    for number in range(200):
        page = pool.allocate()
        pool.publish(page, bytes([number]))
        pool.release(page)
    assert pool._written == 6
    assert [pool.find(bytes([number])) is not None for number in (193, 194, 199)] == [False, True, True]
