"""A request as the scheduler sees it: its tokens, how far they are computed, and the pages that hold them."""

from array import array
from collections.abc import Hashable
from dataclasses import dataclass, field

from fusedops.models.runtime.snapshots import Snapshots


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
    # Block by block, the page of each group of layers. It is negative where a sliding group has none.
    pages: "array[int]" = field(default_factory=lambda: array("i"))
    room: int = 0  # Every group has been given pages as far as this position.
    digests: list[bytes] = field(default_factory=list)  # Of its leading full blocks.
    swept: int = 0  # The block from which on its windows were last counted, to free the pages before them.
    snapshots: Snapshots | None = None  # It has these while it runs, if the model is recurrent.
    new_slot: int | None = None  # For its own state, from its admission until its first span.
    branch: int = 0  # Where it left the prefix of an earlier sequence. Others may well leave there too.
    call: Hashable = None  # Sequences with the same value here have one share of the rows between them.
    since: int = 0  # The step in which it began to run, or to wait.

    @property
    def computable(self) -> int:
        """How many positions can be computed so far."""
        return min(len(self.tokens) + self.unread, self.max_length - 1)

    @property
    def uncomputed(self) -> int:
        """This is more than 1 only in a prefill."""
        return self.computable - self.computed
