"""Calls share the rows, the pages and the prefill fairly. Time is counted in steps."""

import collections
import itertools
from array import array

import pytest

from fusedops.engine.pages import PagePool
from fusedops.engine.scheduler import Scheduler
from fusedops.engine.sequence import Sequence
from fusedops.engine.sharing import PATIENCE_STEPS, TURN_STEPS

ROWS, STEP_TOKENS = 8, 64


class Steps:
    def __init__(self, pages=10_000, **limits):
        self.scheduler = Scheduler(PagePool(pages, 16), ROWS, STEP_TOKENS, STEP_TOKENS, **limits)
        self._tokens = itertools.count()  # No two prompts share a prefix.

    def add(self, call, prompt=4, new=5000, count=1):
        for _ in range(count):
            tokens = array("i", itertools.islice(self._tokens, prompt))
            self.scheduler.add(sequence := Sequence(tokens, prompt + new, prompt - 1, prompt, call=call))
        return sequence

    def run(self, steps=1):
        """Returns the tokens of the last step."""
        for _ in range(steps):
            spans = self.scheduler.schedule()
            for span in (span for span in spans if span.logits):
                self.scheduler.append(span.owner, 0, was_guessed=False)
                if len(span.owner.tokens) == span.owner.max_length:
                    self.scheduler.remove(span.owner)
        return sum(len(span.tokens) for span in spans)

    def until_answered(self, sequence, most=5 * PATIENCE_STEPS):
        length = len(sequence.tokens)
        return next(steps for steps in range(1, most) if self.run() and len(sequence.tokens) > length)


@pytest.mark.parametrize("pages", [10_000, 16], ids=["rows", "pages"])
def test_a_new_call_is_answered_in_its_first_step_beside_one_that_fills_the_batch(pages):
    steps = Steps(pages)
    steps.add("many", new=200, count=128)
    steps.run(50)
    assert steps.until_answered(steps.add("one", prompt=40, new=1)) == 1


def test_a_step_is_long_only_if_no_one_else_waits_for_it():
    steps = Steps(shared_step_tokens=16)
    steps.add("first", prompt=2 * STEP_TOKENS, new=2)
    steps.add("first", prompt=1000)
    # In the third step, the first prompt decodes its last token.
    assert [steps.run() for _ in range(4)] == [STEP_TOKENS, STEP_TOKENS, 16, STEP_TOKENS]
    steps.add("second", prompt=1000)
    assert steps.run() == 16


def test_calls_come_to_have_equal_rows():
    steps = Steps()
    for call in "abcd":
        steps.add(call, count=128)
        steps.run(10)
    assert collections.Counter(each.call for each in steps.scheduler.running) == dict.fromkeys("abcd", 2)
    preemptions = steps.scheduler.preemptions
    steps.run(2 * TURN_STEPS)
    assert steps.scheduler.preemptions == preemptions


def test_a_short_prompt_overtakes_long_ones_in_a_short_step():
    steps = Steps()
    for call in range(20):
        steps.add(call, prompt=2000)
    steps.run(3)
    short = steps.add("short", prompt=10, new=5)
    assert steps.run() == 10
    steps.run(4)
    assert len(short.tokens) == 15


def test_a_stream_of_short_prompts_leaves_a_long_one_half_of_the_steps():
    steps = Steps()
    long = steps.add("long", prompt=10 * STEP_TOKENS)
    for call in range(21):
        steps.add(call, prompt=20, new=1)
        steps.run()
    assert len(long.tokens) > long.prompt_length


def test_calls_of_one_row_each_make_way_after_their_turn_and_get_a_row_back():
    steps = Steps()
    first, *_ = [steps.add(call) for call in range(ROWS)]
    steps.run(TURN_STEPS + 1)
    assert steps.until_answered(steps.add("new")) == 1
    assert first in steps.scheduler.waiting
    assert steps.until_answered(first) <= PATIENCE_STEPS + 1


def test_the_sequences_of_one_call_run_in_order_and_never_displace_each_other():
    steps = Steps()
    added = [steps.add(None, prompt=100 - i) for i in range(2 * ROWS)]
    steps.run(2 * PATIENCE_STEPS)
    assert steps.scheduler.running == added[:ROWS]
    assert steps.scheduler.preemptions == 0
