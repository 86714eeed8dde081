"""Lets a row of a KVCache go back to an earlier length, although its recurrent state cannot."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from fusedops.models.span import Span

_SNAPSHOT_TOKENS = 256


@dataclass
class History:
    """A row's tokens and two states: its newest, and a snapshot. A step starts from the later of those that the row has
    not gone back past, and computes any tokens in between again.

    A snapshot is left behind before each prompt, after it, and then every so many decoded tokens.
    """

    slots: list[int]  # The newest state's, and then the snapshot's.
    lengths: list[int] = field(default_factory=lambda: [0, 0])  # The tokens that each has seen. 0 needs no state.
    tokens: list[int] = field(default_factory=list)
    follows_prompt: bool = False

    def span(self, wanted: Span) -> Span:
        """The span to run for the wanted one. If that run fails, the row stays shorter than the state that it wrote."""
        self.note(wanted.start, wanted.tokens)
        self.lengths = [length if length <= wanted.start else 0 for length in self.lengths]
        newest, snapshot = self.lengths
        start, source = max(self.lengths), self.slots[snapshot > newest]
        is_due = len(wanted.tokens) > 1 or self.follows_prompt or newest - snapshot >= _SNAPSHOT_TOKENS
        if newest > snapshot and is_due:
            self.slots.reverse()
            self.lengths.reverse()
        self.lengths[0], self.follows_prompt = wanted.end, len(wanted.tokens) > 1
        saves = [(wanted.end, self.slots[0])]
        return wanted._replace(start=start, tokens=self.tokens[start:], state=source if start else -1, saves=saves)

    def note(self, position: int, tokens: Sequence[int]) -> None:
        self.tokens[position:] = tokens
