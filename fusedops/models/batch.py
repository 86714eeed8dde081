"""One step's input, as tensors only, and the description on the host from which it is made."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from fusedops.checker import ceil_div


class Span(NamedTuple):
    """Consecutive tokens of one sequence."""

    start: int  # The position of the first.
    tokens: Sequence[int]  # The token `~i` stands for the one that row `i` of the previous step's logits chose.
    pages: Sequence[int]  # The sequence's, at least as far as these tokens.
    logits: int = 1  # So many of the last tokens need their logits.
    # For a recurrent model: the slot that it starts from, or -1 for zeros; and after so many of the sequence's tokens,
    # the slot that gets its state. The last of those is for its end, and only that one may be the slot that it starts
    # from.
    state: int = -1
    saves: Sequence[tuple[int, int]] = ()

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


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
    q_starts: Tensor | None = None  # [B + 1]. Without it this is a decode step, in which each row has one token.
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


def batch_arrays(spans: Sequence[Span], shape: BatchShape, page_size: int, heads: int) -> dict[str, np.ndarray]:
    """The tensors of a Batch, by name, on the host."""
    counts, ends = [len(span.tokens) for span in spans], [span.end for span in spans]
    q_starts = [0, *itertools.accumulate(counts)]
    table = np.zeros((shape.rows, ceil_div(shape.max_keys, page_size)), np.int32)
    for row, span in enumerate(spans):
        blocks = ceil_div(span.end, page_size)
        table[row, :blocks] = span.pages[:blocks]
    places = [(span.pages, position) for span in spans for position in range(span.start, span.end)]

    def padded(values: list[int], size: int, filler: int = 0) -> np.ndarray:
        return np.array(values + [filler] * (size - len(values)), np.int32)

    arrays = {
        "tokens": padded([token for span in spans for token in span.tokens], shape.tokens),
        "positions": padded([position for _, position in places], shape.tokens),
        "slots": padded(
            [pages[at // page_size] * page_size + at % page_size for pages, at in places], shape.tokens, -1
        ),
        "seq_lens": padded(ends, shape.rows),
        "block_table": table,
    }
    if shape.decodes:
        arrays["arrivals"] = np.zeros(shape.rows * heads, np.int32)
    else:
        arrays["q_starts"] = padded(q_starts, shape.rows + 1, q_starts[-1])
    if spans[0].saves:
        arrays["state_reads"] = padded([span.state for span in spans], shape.rows, -1)
        writes = arrays["state_writes"] = np.full(shape.tokens, -1, np.int32)
        for span, first in zip(spans, q_starts, strict=False):
            for length, slot in span.saves:
                writes[first + length - span.start - 1] = slot
    wanted = [i for span, end in zip(spans, q_starts[1:], strict=True) for i in range(end - span.logits, end)]
    if len(wanted) < q_starts[-1]:
        arrays["wanted"] = np.array(wanted, np.int32)
    return arrays


def in_chunks(spans: Sequence[Span], limit: int) -> list[list[Span]]:
    """Deals the spans into even chunks of at most `limit` tokens, cutting them where need be."""
    total = sum(len(span.tokens) for span in spans)
    size = ceil_div(total, ceil_div(total, limit))
    chunks: list[list[Span]] = []
    room = 0
    for span in spans:
        done = 0
        while done < len(span.tokens):
            if room == 0:
                chunks.append([])
                room = size
            count = min(room, len(span.tokens) - done)
            chunks[-1].append(_part_of(span, done, count))
            done, room = done + count, room - count
    return chunks


def _part_of(span: Span, first: int, count: int) -> Span:
    """Between the parts, a recurrent state waits in the span's last slot. A span that is cut may save no other."""
    later, start = len(span.tokens) - first - count, span.start + first
    part = span._replace(
        start=start, tokens=span.tokens[first : first + count], logits=min(max(span.logits - later, 0), count)
    )
    if not span.saves or count == len(span.tokens):
        return part
    ((_, slot),) = span.saves
    return part._replace(state=slot if first else span.state, saves=[(part.end, slot)])
