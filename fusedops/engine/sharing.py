"""How calls share the engine. A call is the sequences of one of the server's requests, such as its `n` answers.

All the sequences of an `LLM` belong to one call, so they simply run in the order in which they came.
"""

import collections
import itertools
from collections.abc import Hashable, Iterator

from fusedops.engine.sequence import Sequence

# A sequence that has run for so many steps makes way for a new call, if nothing else does.
TURN_STEPS = 256
# A sequence that made way may have to compute its tokens again, so it waits for several turns before it takes a row.
PATIENCE_STEPS = 4 * TURN_STEPS


class Waiting:
    """The sequences that have no row, in a queue for each call."""

    def __init__(self) -> None:
        self._queues: collections.OrderedDict[Hashable, collections.OrderedDict[Sequence, None]]
        self._queues, self._count = collections.OrderedDict(), 0

    def __len__(self) -> int:
        return self._count

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._queues.get(sequence.call, ())

    def __iter__(self) -> Iterator[Sequence]:
        return itertools.chain.from_iterable(self._queues.values())

    def add(self, sequence: Sequence, *, first: bool = False) -> None:
        queue = self._queues.setdefault(sequence.call, collections.OrderedDict())
        queue[sequence] = None
        self._count += 1
        if first:
            queue.move_to_end(sequence, last=False)
            self._queues.move_to_end(sequence.call, last=False)

    def remove(self, sequence: Sequence) -> None:
        """Its call goes behind the others, so calls that have equally many rows take turns."""
        queue = self._queues.pop(sequence.call)
        del queue[sequence]
        self._count -= 1
        if queue:
            self._queues[sequence.call] = queue

    def firsts(self) -> list[Sequence]:
        """The next sequence of each call."""
        return [next(iter(queue)) for queue in self._queues.values()]


class Shares:
    """Counts each call's rows, and says who is due for one and who must make way."""

    def __init__(self, waiting: Waiting) -> None:
        self._waiting, self._rows = waiting, collections.Counter[Hashable]()
        self.step = 0

    def note_start(self, sequence: Sequence) -> None:
        self._rows[sequence.call] += 1
        sequence.since = self.step

    def note_end(self, sequence: Sequence) -> None:
        self._rows[sequence.call] -= 1
        if not self._rows[sequence.call]:
            del self._rows[sequence.call]
        sequence.since = self.step

    @property
    def is_contested(self) -> bool:
        return len(self._rows) > 1 or len({*self._rows, *(each.call for each in self._waiting.firsts())}) > 1

    def next_in_line(self) -> Sequence:
        return min(self._waiting.firsts(), key=lambda each: self._rows[each.call])

    def next_to_take_a_row(self) -> Sequence:
        """For when no row is free."""
        return min(self._waiting.firsts(), key=lambda each: (self._rows[each.call], not self._is_due(each)))

    def newcomers(self) -> list[Sequence]:
        """The next sequence of each call that has no row, shortest first. None may pass one that is overdue."""
        firsts = [each for each in self._waiting.firsts() if not self._rows[each.call]]
        if any(self.step - each.since >= 2 * PATIENCE_STEPS for each in firsts):
            return []
        return sorted(filter(self._is_due, firsts), key=lambda each: len(each.tokens))

    def who_makes_way(self, running: list[Sequence], sequence: Sequence) -> Sequence | None:
        """The youngest row of a call that has more than its share, or else the oldest that has had its turn."""
        if not running:
            return None
        ((largest, rows),), own_rows = self._rows.most_common(1), self._rows[sequence.call]
        if rows > own_rows + 1:
            return next(each for each in reversed(running) if each.call == largest)
        oldest = min(running, key=lambda each: each.since)
        return oldest if not own_rows and self._is_due(sequence) and self.step - oldest.since >= TURN_STEPS else None

    def _is_due(self, sequence: Sequence) -> bool:
        has_run = sequence.cached_tokens is not None
        return not has_run or self.step - sequence.since >= PATIENCE_STEPS
