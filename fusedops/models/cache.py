"""The keys and values of a fixed batch of sequences."""

import copy
import operator
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fusedops.models.decoder import Decoder
from fusedops.models.layers import state
from fusedops.models.layers.span import Span
from fusedops.models.runtime.snapshots import Snapshots
from fusedops.weights import float8

_SNAPSHOT_TOKENS = 256


@dataclass
class _RecurrentRow:
    """A row that has gone back starts from its last snapshot, and computes the tokens since then again.

    It leaves a snapshot before each prompt, after it, and then every so many decoded tokens.
    """

    tokens: list[int] = field(default_factory=list)
    snapshots: Snapshots = field(default_factory=Snapshots)
    follows_prompt: bool = False

    def span_for(self, wanted: Span) -> Span:
        """If the returned span fails, the row stays shorter than the state that it wrote, which is then forgotten."""
        snapshots, is_prompt = self.snapshots, len(wanted.tokens) > 1
        self.tokens[wanted.start :] = wanted.tokens
        snapshots.go_back_to(wanted.start)
        has_recent = len(snapshots.saved) > 1 and snapshots.length - snapshots.saved[0][0] < _SNAPSHOT_TOKENS
        is_due, self.follows_prompt = is_prompt or self.follows_prompt or not has_recent, is_prompt
        span = wanted._replace(start=snapshots.length, tokens=self.tokens[snapshots.length :])
        return snapshots.attach_in_pair(span, wanted.owner, keeps_start=is_due)


class KVCache:
    """Room for `max_len` tokens in each of `batch` rows. Make one with `Model.new_cache`.

    On the CPU, slots take memory only once they are written.
    """

    def __init__(self, decoder: Decoder, batch: int, max_len: int) -> None:
        for name, size in (("batch", batch), ("max_len", max_len)):
            if not isinstance(size, (int, np.integer)) or size < 1:
                raise ValueError(f"{name} must be an integer of at least 1, got {size!r}")
        self._capacity = state.Capacity(int(batch), int(max_len), 2 * int(batch))  # A page and two slots for each row.
        try:
            self._layers = state.allocate(decoder.declarations(), self._capacity, decoder.device)
        except MemoryError as error:
            raise ValueError(f"a cache of {batch} rows of {max_len} tokens does not fit in memory") from error
        self._lengths = [0] * batch
        self._recurrent_rows = [_RecurrentRow() for _ in range(batch if decoder.is_recurrent else 0)]

    @property
    def max_len(self) -> int:
        return self._capacity.page_size

    @property
    def lengths(self) -> Tensor:
        """How many tokens each row holds, as an int64 `[B]` copy on the CPU."""
        return torch.tensor(self._lengths)

    def truncate(self, lengths: Sequence[int] | Tensor | int) -> None:
        """Forgets all but the first `lengths[b]` tokens of each row. One integer serves every row.

        A model with recurrent layers then computes the tokens since its last snapshot again, in its next call.
        """
        given = lengths.tolist() if isinstance(lengths, (Tensor, np.integer)) else lengths
        kept = [given] * len(self._lengths) if isinstance(given, int) else [operator.index(n) for n in given]
        if len(kept) != len(self._lengths):
            raise ValueError(f"truncate: lengths must have the cache's {len(self._lengths)} rows, got {len(kept)}")
        for row, (length, held) in enumerate(zip(kept, self._lengths, strict=True)):
            if not 0 <= length <= held:
                raise ValueError(f"truncate: row {row} holds {held} tokens, so its length cannot be {length}")
        self._lengths = kept

    def __getstate__(self) -> dict[str, Any]:
        """Copies. A multiprocessing queue moves what it is given to shared memory, even while a step is reading it."""
        return {
            "_layers": [[float8.as_bytes(float8.cloned(tensor)) for tensor in layer] for layer in self._layers],
            **copy.deepcopy({name: getattr(self, name) for name in ("_capacity", "_lengths", "_recurrent_rows")}),
        }

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        """FP8 travels as bytes, since pickle cannot load a tensor of that dtype."""
        layers = [tuple(map(float8.from_bytes, layer)) for layer in attributes["_layers"]]
        vars(self).update(attributes, _layers=layers)

    def __deepcopy__(self, memo: dict[int, Any]) -> "KVCache":
        return copy.copy(self)  # That has copied the tensors already.

    def _span(self, row: int, tokens: list[int], logits: int) -> Span:
        """What to run so that a row gains those tokens. A row is one page."""
        span = Span(row, self._lengths[row], tokens, array("i", [row]), logits, in_prompt=len(tokens) > 1)
        return self._recurrent_rows[row].span_for(span) if self._recurrent_rows else span

    def _check_room(self, row: int, tokens: int) -> None:
        if self._lengths[row] + tokens > self.max_len:
            raise ValueError(
                f"the cache is full: row {row} holds {self._lengths[row]} of {self.max_len} tokens"
                f" and needs room for {tokens} more; raise max_len"
            )
