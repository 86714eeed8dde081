"""The keys and values of a fixed batch of sequences."""

import copy
import operator
from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fusedops.models import state
from fusedops.models.decoder import Decoder
from fusedops.models.history import History
from fusedops.models.span import Span
from fusedops.weights import float8


class KVCache:
    """Room for `max_len` tokens in each of `batch` rows. Make one with `Model.new_cache`.

    On the CPU, slots take memory only once they are written.
    """

    def __init__(self, decoder: Decoder, batch: int, max_len: int) -> None:
        for name, size in (("batch", batch), ("max_len", max_len)):
            if not isinstance(size, (int, np.integer)) or size < 1:
                raise ValueError(f"{name} must be an integer of at least 1, got {size!r}")
        self._room = state.Room(int(batch), int(max_len), 2 * int(batch))  # A page and two slots for each row.
        try:
            self._layers = state.allocate(decoder.declarations(), self._room, decoder.device)
        except MemoryError as error:
            raise ValueError(f"a cache of {batch} rows of {max_len} tokens does not fit in memory") from error
        self._lengths = [0] * batch
        self._histories = [History([2 * row, 2 * row + 1]) for row in range(batch if decoder.is_recurrent else 0)]

    @property
    def max_len(self) -> int:
        return self._room.page_size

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
            **copy.deepcopy({name: getattr(self, name) for name in ("_room", "_lengths", "_histories")}),
        }

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        """FP8 travels as bytes, since pickle cannot load a tensor of that dtype."""
        layers = [tuple(map(float8.from_bytes, layer)) for layer in attributes["_layers"]]
        vars(self).update(attributes, _layers=layers)

    def __deepcopy__(self, memo: dict[int, Any]) -> "KVCache":
        return copy.copy(self)  # That has copied the tensors already.

    @property
    def _nbytes(self) -> int:
        return sum(tensor.nbytes for layer in self._layers for tensor in layer)

    def _span(self, row: int, start: int, tokens: list[int], logits: int = 1) -> Span:
        """What to run so that a row has those tokens from `start` on. A row is one page."""
        span = Span(row, start, tokens, array("i", [row]), logits, in_prompt=len(tokens) > 1)
        return self._histories[row].span(span) if self._histories else span

    def _note_choice(self, row: int, position: int, token: int) -> None:
        """For a token that the device took before the host knew it."""
        if self._histories:
            self._histories[row].note(position, [token])

    def _check_room(self, row: int, tokens: int) -> None:
        if self._lengths[row] + tokens > self.max_len:
            raise ValueError(
                f"the cache is full: row {row} holds {self._lengths[row]} of {self.max_len} tokens"
                f" and needs room for {tokens} more; raise max_len"
            )
