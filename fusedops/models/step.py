"""One pass through the layers: which tokens it holds, where they go in the cache, and what they attend to."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedops.checker import ceil_div
from fusedops.models.config import Config
from fusedops.ops.attention import flash_decode_attention
from fusedops.ops.varlen_attention import flash_varlen_attention
from fusedops.weights.packed_weight import PackedWeight


class Run(NamedTuple):
    """Consecutive tokens of one row of the cache."""

    row: int
    start: int
    tokens: Sequence[int]

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


def in_chunks(runs: Sequence[Run], limit: int) -> Iterator[list[Run]]:
    """Deals the runs into even chunks of at most `limit` tokens, cutting them where need be."""
    total = sum(len(run.tokens) for run in runs)
    size = ceil_div(total, ceil_div(total, limit))
    chunk: list[Run] = []
    room = size
    for row, start, tokens in runs:
        done = 0
        while done < len(tokens):
            taken = tokens[done : done + room]
            chunk.append(Run(row, start + done, taken))
            done, room = done + len(taken), room - len(taken)
            if room == 0:
                yield chunk
                chunk, room = [], size
    if chunk:
        yield chunk


class Step:
    """The tokens of all runs, side by side with no padding. With one token a run, it is a decode step.

    Everything that differs between decode steps is in a tensor that `advance` or `embed` overwrites, so a recording
    of one step serves the next.
    """

    def __init__(self, config: Config, runs: Sequence[Run], max_len: int, embedding: PackedWeight) -> None:
        self._config, self._max_len, self._embedding = config, max_len, embedding
        self._windows = sorted({window for window in config.windows if window is not None})
        tokens = sum(len(run.tokens) for run in runs)
        self.decodes = tokens == len(runs)

        def empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.empty(shape, dtype=dtype, device=embedding.device)

        self._indices = empty(tokens, 5 + len(self._windows), dtype=torch.int64)
        self._tokens, self._positions, self.slots, self._ends, rows, *starts = self._indices.unbind(1)
        self._starts: dict[int | None, Tensor] = dict(zip(self._windows, starts, strict=True))
        self._pages = rows[:, None]  # A row of the cache is one page, so finished rows can leave the batch.
        self._frequencies = config.rope_frequencies.to(embedding.device)
        self.cos, self.sin = empty(2, tokens, config.head_dim // 2)
        self.embedded = empty(tokens, config.hidden)
        self.advance(runs)

    def advance(self, runs: Sequence[Run]) -> None:
        """Takes other runs of the same lengths."""
        self._runs = runs
        indices = [
            (token, at, run.row * self._max_len + at, at + 1, run.row, *(max(at + 1 - w, 0) for w in self._windows))
            for run in runs
            for at, token in enumerate(run.tokens, run.start)
        ]
        self._indices.copy_(torch.tensor(indices))

    def embed(self) -> "Step":
        """Looks up the tokens and the rotations of their positions, all on the device."""
        self.embedded.copy_(self._embedding.rows(self._tokens))
        angles = torch.outer(self._positions, self._frequencies)
        torch.mul(angles.cos(), self._config.rope_gain, out=self.cos)
        torch.mul(angles.sin(), self._config.rope_gain, out=self.sin)
        return self

    def attend(self, q: Tensor, k_cache: Tensor, v_cache: Tensor, window: int | None) -> Any:
        if self.decodes:
            starts = self._starts.get(window)
            return flash_decode_attention(q, k_cache, v_cache, self._ends, seq_starts=starts, block_table=self._pages)
        indices = [(0, 0, 0), *((len(run.tokens), run.end, run.row) for run in self._runs)]
        counts, ends, rows = torch.tensor(indices, device=q.device).T
        table = rows[1:, None]
        return flash_varlen_attention(q, k_cache, v_cache, counts.cumsum(0), ends[1:], block_table=table, window=window)
