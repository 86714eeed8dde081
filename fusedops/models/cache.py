"""The keys and values of a fixed batch of sequences."""

import copy
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fusedops.models import state
from fusedops.models.decoder import Decoder


class KVCache:
    """Room for `max_len` tokens in each of `batch` rows. Make one with `Model.new_cache`.

    On the CPU, slots take memory only once they are written.
    """

    def __init__(self, decoder: Decoder, batch: int, max_len: int) -> None:
        for name, size in (("batch", batch), ("max_len", max_len)):
            if not isinstance(size, (int, np.integer)) or size < 1:
                raise ValueError(f"{name} must be an integer of at least 1, got {size!r}")
        if decoder.config.dynamic_rope and max_len > decoder.config.context:
            raise ValueError(
                f"max_len must be at most {decoder.config.context} with dynamic RoPE scaling, got {max_len}"
            )
        try:
            self._layers = state.allocate(
                decoder.declarations(), batch, max_len, decoder.device
            )  # A page for each row.
        except MemoryError as error:
            raise ValueError(f"a cache of {batch} rows of {max_len} tokens does not fit in memory") from error
        self._lengths = [0] * batch

    @property
    def max_len(self) -> int:
        return self._layers[0][0].shape[2]

    @property
    def lengths(self) -> Tensor:
        """How many tokens each row holds, as an int64 `[B]` copy on the CPU."""
        return torch.tensor(self._lengths)

    def truncate(self, lengths: Sequence[int] | Tensor | int) -> None:
        """Forgets all but the first `lengths[b]` tokens of each row. One integer serves every row."""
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
        layers = [tuple(tensor.clone() for tensor in layer) for layer in self._layers]
        return {"_layers": layers, "_lengths": list(self._lengths)}

    def __deepcopy__(self, memo: dict[int, Any]) -> "KVCache":
        return copy.copy(self)  # That has copied the tensors already.

    def _check_room(self, row: int, tokens: int) -> None:
        if self._lengths[row] + tokens > self.max_len:
            raise ValueError(
                f"the cache is full: row {row} holds {self._lengths[row]} of {self.max_len} tokens"
                f" and needs room for {tokens} more; raise max_len"
            )
