"""Hands out the slots of recurrent states, for a model that has them.

A prefix is of use only up to a snapshot of its state, and a step that checks guesses saves the state after each.
"""

from collections.abc import Iterable

from fusedops.engine.pages import PagePool
from fusedops.models.runtime.snapshots import Saves, Snapshots


class StatePool:
    """The slots are pages of one token. A prefix's snapshot is published under the digest of the page where it ends."""

    def __init__(self, count: int, idle_limit: int | None = None) -> None:
        self.slots = PagePool(count, 1, idle_limit)
        # These snapshots are published when their sequence lets go of them, by when their step has been started.
        self._unpublished: dict[int, bytes] = {}

    def has_snapshot(self, digest: bytes) -> bool:
        return self.slots.find(digest) is not None

    def admit(self, digest: bytes | None, length: int) -> Snapshots | None:
        """For a sequence that starts from the snapshot with that digest. Returns None if there is no slot for it."""
        source = None if digest is None else self.slots.find(digest)
        if self.slots.available < 1 + (source is not None and not self.slots.is_held(source)):
            return None
        if source is None:
            return Snapshots()
        self.slots.hold(source)
        return Snapshots([(length, source)])

    def for_prefixes(self, digests: dict[int, bytes]) -> Saves:
        """Gives slots to the states after so many tokens, as far as they are new and there is room."""
        saves = []
        for length, digest in sorted(digests.items()):
            if self.slots.available and self.slots.find(digest) is None and digest not in self._unpublished.values():
                saves.append((length, self.slots.allocate()))
                self._unpublished[saves[-1][1]] = digest
        return saves

    def for_guesses(self, length: int, count: int) -> Saves:
        """Gives slots to the states before each of up to `count` guesses that follow `length` tokens."""
        return [(length + i, self.slots.allocate()) for i in range(min(count, self.slots.available))]

    def settle(self, snapshots: Snapshots, length: int) -> None:
        """Keeps only the state after the `length` tokens that turned out right."""
        self.release(snapshots.go_back_to(length) + snapshots.keep_newest())

    def release(self, slots: Iterable[int]) -> None:
        for slot in slots:
            if (digest := self._unpublished.pop(slot, None)) is not None:
                self.slots.publish(slot, digest)
            self.slots.release(slot)
