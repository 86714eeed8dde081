"""One step's input as tensors, and how the host makes those from the step's spans."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from fusedops.checker import ceil_div
from fusedops.models.span import Span


class AttentionPart(NamedTuple):
    """Adjacent rows that attend in one call. The numbers are the bounds that `flash_varlen_attention` takes."""

    rows: slice
    tokens: slice
    starts: slice  # Where `Batch.part_starts` has its own `q_starts`, which count from 0.
    max_keys: int
    max_queries: int | None = None
    cached_keys: int | None = None


class Batch(NamedTuple):
    """The tokens of all sequences, end to end. Padding tokens have a negative slot, and padding rows no length.

    Whatever differs between two steps of one size is in these int32 tensors, so a recording of one serves the other.
    """

    tokens: Tensor  # [T]
    positions: Tensor  # [T]
    slots: Tensor  # [T], where each token's key and value go.
    seq_lens: Tensor  # [B], with this step's tokens.
    block_table: Tensor  # [B, blocks]
    max_keys: int  # A bound on seq_lens.
    parts: tuple[AttentionPart, ...]
    q_starts: Tensor | None = None  # [B + 1]. Without it this is a decode step, in which each row has one token.
    part_starts: Tensor | None = None
    arrivals: Tensor | None = None  # The zeros that a decode step's attention counts with.
    wanted: Tensor | None = None  # The tokens that need logits; by default all.
    state_reads: Tensor | None = None  # [B]. See Recurrence in ops/delta_net.py.
    state_writes: Tensor | None = None  # [T]


class BatchShape(NamedTuple):
    """The sizes of a Batch, padding included."""

    tokens: int
    rows: int
    max_keys: int
    decodes: bool


class Step:
    """A step's spans as arrays with an entry for each. A GPU decodes 256 rows in less time than Python takes to visit
    each of them a few times, so all that follows works on whole arrays."""

    def __init__(self, spans: Sequence[Span]) -> None:
        self.spans = spans
        _, starts, tokens, self._pages, logits, _, self._states, self._saves = zip(*spans, strict=True)
        self.tokens = list(itertools.chain.from_iterable(tokens))
        self.starts, self.logits, self.counts = np.array([starts, logits, list(map(len, tokens))], np.int32)
        self.ends = self.starts + self.counts
        self.q_starts = np.concatenate(([0], self.counts)).cumsum(dtype=np.int32)
        self.rows = np.repeat(np.arange(len(spans)), self.counts)  # Of each token.
        self.positions = np.arange(len(self.tokens)) + (self.starts - self.q_starts[:-1])[self.rows]
        self.wanted = np.flatnonzero(self.positions >= (self.ends - self.logits)[self.rows])

    def parts_by_kind(self) -> tuple[AttentionPart, ...]:
        """A GPU has its best kernel for each of three kinds of row: those that decode, those that go on with a prompt,
        and whole prompts. The scheduler gives them in that order, as far as it can."""
        decoding = int(np.logical_and.accumulate(self.counts == 1).sum())
        continuing = decoding + int(np.logical_and.accumulate(self.starts[decoding:] > 0).sum())
        parts: list[AttentionPart] = []
        for first, end in itertools.pairwise(sorted({0, decoding, continuing, len(self.spans)})):
            rows, tokens = slice(first, end), slice(int(self.q_starts[first]), int(self.q_starts[end]))
            bounds = self.ends[rows].max(), self.counts[rows].max(), self.starts[rows].sum()
            parts.append(
                AttentionPart(rows, tokens, slice(first + len(parts), end + len(parts) + 1), *map(int, bounds))
            )
        return tuple(parts)

    def arrays(
        self, shape: BatchShape, parts: Sequence[AttentionPart], page_size: int, heads: int
    ) -> dict[str, np.ndarray]:
        """The tensors of a Batch, by name, on the host."""
        table = self._block_table(shape.rows, ceil_div(shape.max_keys, page_size))
        blocks, offsets = np.divmod(self.positions, page_size)
        arrays = {
            "tokens": padded(self.tokens, shape.tokens),
            "positions": padded(self.positions, shape.tokens),
            "slots": padded(table[self.rows, blocks] * page_size + offsets, shape.tokens, -1),
            "seq_lens": padded(self.ends, shape.rows),
            "block_table": table,
        }
        if shape.decodes:
            arrays["arrivals"] = np.zeros(shape.rows * heads, np.int32)
        else:
            starts = arrays["q_starts"] = padded(self.q_starts, shape.rows + 1, len(self.tokens))
            arrays["part_starts"] = np.concatenate(
                [starts[p.rows.start : p.rows.stop + 1] - p.tokens.start for p in parts]
            )
        if self._saves[0]:
            arrays["state_reads"] = padded(self._states, shape.rows, -1)
            arrays["state_writes"] = self._state_writes(shape.tokens)
        if len(self.wanted) < len(self.tokens):
            arrays["wanted"] = self.wanted.astype(np.int32)
        return arrays

    def _block_table(self, rows: int, blocks: int) -> np.ndarray:
        """Each sequence keeps its pages in an array, and these are copied as they lie."""
        lengths = np.array(list(map(len, self._pages)))
        table = np.zeros((rows, max(blocks, lengths.max())), np.int32)
        table[: len(lengths)][np.arange(table.shape[1]) < lengths[:, None]] = np.frombuffer(
            b"".join(self._pages), np.int32
        )
        return table[:, :blocks]

    def _state_writes(self, tokens: int) -> np.ndarray:
        rows = np.repeat(np.arange(len(self.spans)), list(map(len, self._saves)))
        lengths, slots = zip(*itertools.chain.from_iterable(self._saves), strict=True)
        writes = np.full(tokens, -1, np.int32)
        writes[(self.q_starts[:-1] - self.starts)[rows] + lengths - 1] = slots
        return writes


def padded(values: Sequence[int] | np.ndarray, size: int, filler: int = 0) -> np.ndarray:
    array = np.full(size, filler, np.int32)
    array[: len(values)] = values
    return array
