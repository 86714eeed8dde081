"""One pass through the layers: which tokens it holds, where they go in the cache, and what they attend to."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedops.models.config import Config
from fusedops.ops.attention import causal_attention, flash_decode_attention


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
    size = -(-total // -(-total // limit))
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
    """The tokens of all runs, side by side with no padding. With one token a run, it is a decode step."""

    def __init__(self, config: Config, runs: Sequence[Run], max_len: int, device: torch.device) -> None:
        self._runs = runs
        columns = [(token, run.row, run.start + i) for run in runs for i, token in enumerate(run.tokens)]
        self.tokens, rows, positions = torch.tensor(columns, device=device).unbind(1)
        self.slots = torch.add(positions, rows, alpha=max_len)
        angles = torch.outer(positions, config.rope_frequencies.to(device))
        self.cos, self.sin = angles.cos(), angles.sin()
        if config.rope_gain != 1:
            self.cos, self.sin = self.cos * config.rope_gain, self.sin * config.rope_gain

        self._decodes = len(columns) == len(runs)
        # A row of the cache is one page, so the table lets finished rows drop out of the batch.
        self._pages, self._ends = rows[:, None], positions + 1

    def attend(self, q: Tensor, k_cache: Tensor, v_cache: Tensor, window: int | None) -> Any:
        if self._decodes:
            starts = None if window is None else (self._ends - window).clamp_(min=0)
            return flash_decode_attention(q, k_cache, v_cache, self._ends, seq_starts=starts, block_table=self._pages)
        results = [
            causal_attention(queries, k_cache, v_cache, None, None, run.row, run.start, window)
            for run, queries in zip(self._runs, q.split([len(run.tokens) for run in self._runs]), strict=True)
        ]
        return results[0] if len(results) == 1 else torch.cat(results)
