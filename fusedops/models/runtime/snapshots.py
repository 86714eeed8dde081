"""A recurrent state cannot be cut back, so a sequence that may have to go back keeps its states from earlier lengths.

The scheduler, a draft model and a KVCache all keep them here. They differ only in where they get their slots.
"""

from dataclasses import dataclass, field

from fusedops.models.layers.span import Span

Saves = list[tuple[int, int]]  # Each pair says that the state after so many tokens is in that slot.


@dataclass(slots=True)
class Snapshots:
    """The states of one sequence, oldest first. A state counts from when a step that writes it is planned."""

    saved: Saves = field(default_factory=list)

    @property
    def length(self) -> int:
        """How many tokens the newest state has seen. The sequence's next span must start there."""
        return self.saved[-1][0] if self.saved else 0

    @property
    def slot(self) -> int:
        """The newest state's slot, or -1 for a sequence that starts from zeros."""
        return self.saved[-1][1] if self.saved else -1

    def go_back_to(self, length: int) -> list[int]:
        """Forgets the states that have seen more than so many tokens, and returns their slots."""
        forgotten = [slot for seen, slot in self.saved if seen > length]
        self.saved = self.saved[: len(self.saved) - len(forgotten)]
        return forgotten

    def keep_newest(self) -> list[int]:
        """Forgets all the other states, and returns their slots."""
        forgotten, self.saved = self.saved[:-1], self.saved[-1:]
        return [slot for _, slot in forgotten]

    def record(self, saves: Saves) -> None:
        """Adds newer states. Whatever their slots held is forgotten."""
        overwritten = {slot for _, slot in saves}
        self.saved = [pair for pair in self.saved if pair[1] not in overwritten] + saves

    def attach(self, span: Span, saves: Saves) -> Span:
        """Makes the span start from the newest state, and save those states on its way."""
        span = span._replace(state=self.slot, saves=saves)
        self.record(saves)
        return span

    def attach_in_pair(self, span: Span, pair: int, *, keeps_start: bool) -> Span:
        """For a sequence that owns slots `2 * pair` and `2 * pair + 1`.

        With `keeps_start`, the state that the span starts from stays as a snapshot. Otherwise it is updated in place.
        """
        slot = 2 * pair if not self.saved else self.slot ^ keeps_start
        return self.attach(span, [(span.end, slot)])
