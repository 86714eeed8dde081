"""Hands out the slots of recurrent states, for a model that has them.

Such a state cannot be cut back. So a prefix is of use only up to a snapshot of its state, and a step that checks
guesses saves the state after each of them.
"""

from dataclasses import dataclass, field

from fusedops.engine.pages import PagePool

Saves = list[tuple[int, int]]  # After so many tokens, the state goes to that slot.


@dataclass
class SequenceStates:
    own: int
    source: int  # Where its next step starts from: its own slot, a snapshot's, or -1 for zeros.
    branch: int  # Where it left the prefix of an earlier sequence. Others may well leave there too.
    guesses: Saves = field(default_factory=list)  # The states before each guess of its last step.


class StatePool:
    """The slots are pages of one token, and a snapshot is published under the digest of the page at whose end it is."""

    def __init__(self, count: int, idle_limit: int | None = None) -> None:
        self.slots = PagePool(count, 1, idle_limit)
        # What the last step reads or writes, and so must be held until the next. A digest marks a new snapshot.
        self._in_use: list[tuple[int, bytes | None]] = []

    def start_step(self) -> None:
        for slot, digest in self._in_use:
            if digest is not None:
                self.slots.publish(slot, digest)
            self.slots.release(slot)
        self._in_use = []

    def usable_pages(self, digests: list[bytes]) -> int:
        """How many of a prefix's pages lead up to its last snapshot."""
        return next((n for n in range(len(digests), 0, -1) if self.slots.find(digests[n - 1]) is not None), 0)

    def admit(self, digest: bytes | None, branch: int) -> SequenceStates | None:
        """For a sequence that starts from the snapshot with that digest. None if there is no room."""
        source = None if digest is None else self.slots.find(digest)
        if self.slots.available < 1 + (source is not None and not self.slots.is_held(source)):
            return None
        if source is not None:
            self.slots.hold(source)
        return SequenceStates(self.slots.allocate(), -1 if source is None else source, branch)

    def take_source(self, states: SequenceStates) -> int:
        """For a step that is about to start, and that ends in the sequence's own slot."""
        source, states.source = states.source, states.own
        if source not in (-1, states.own):
            self._in_use.append((source, None))
        return source

    def snapshots(self, digests: dict[int, bytes]) -> Saves:
        """Slots for those of the states after so many tokens that are new, as far as there is room."""
        saves = []
        for length, digest in sorted(digests.items()):
            is_known = self.slots.find(digest) is not None or any(digest == other for _, other in self._in_use)
            if self.slots.available and not is_known:
                saves.append((length, self.slots.allocate()))
                self._in_use.append((saves[-1][1], digest))
        return saves

    def before_guesses(self, states: SequenceStates, length: int, count: int) -> Saves:
        """Slots for up to `count` guesses that follow `length` tokens."""
        states.guesses = [(length + i, self.slots.allocate()) for i in range(min(count, self.slots.available))]
        return states.guesses

    def settle_guesses(self, states: SequenceStates, length: int) -> None:
        """Keeps the state after the `length` tokens that turned out right."""
        for saved_length, slot in states.guesses:
            if saved_length == length:
                slot, states.own, states.source = states.own, slot, slot
            self.slots.release(slot)
        states.guesses = []

    def release(self, states: SequenceStates) -> None:
        for slot in {states.own, states.source, *(slot for _, slot in states.guesses)} - {-1}:
            self.slots.release(slot)
