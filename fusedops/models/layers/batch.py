"""One step's input as tensors, and how the host makes those from the step's spans."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fusedops.models.layers.page_groups import PageGroups
from fusedops.models.layers.span import Span
from fusedops.models.layers.state import Capacity
from fusedops.sizes import ceil_div


class AttentionPart(NamedTuple):
    """Adjacent rows that attend in one call. The numbers are the bounds that `flash_varlen_attention` takes."""

    rows: slice
    tokens: slice
    starts: slice  # Where `Batch.part_starts` has its own `q_starts`, which count from 0.
    max_keys: int
    max_queries: int | None = None
    cached_keys: int | None = None


# The part of a layer that mixes the tokens of each sequence. It takes and returns a row for each token of the batch.
Mixer = Callable[[Tensor, "Batch"], Tensor]


class Batch(NamedTuple):
    """The tokens of all sequences, end to end. Padding tokens have a negative slot, and padding rows no length.

    Whatever differs between two steps of one size is in these int32 tensors, so a recording of one serves the other.
    """

    tokens: Tensor  # [T]
    positions: Tensor  # [T]
    slots: Tensor  # [groups, T], where each token's key and value go.
    seq_lens: Tensor  # [B], with this step's tokens.
    block_table: Tensor  # [groups, B, blocks]
    max_keys: int  # A bound on seq_lens.
    parts: tuple[AttentionPart, ...]
    q_starts: Tensor | None = None  # [B + 1]. Without it this is a decode step, in which each row has one token.
    part_starts: Tensor | None = None
    arrivals: Tensor | None = None  # The zeros that a decode step's attention counts with.
    wanted: Tensor | None = None  # The tokens that need logits; by default all.
    state_reads: Tensor | None = None  # [B]. See Recurrence in ops/delta_net.py.
    state_writes: Tensor | None = None  # [T]
    groups: PageGroups = PageGroups()
    group: int = 0  # That of the layer which is given this batch.
    # While graphs are captured in pieces, this takes the place of `mix`. See runtime/graph_pieces.py.
    leave_gap: Callable[[Mixer, Tensor, int, torch.dtype], Tensor] | None = None

    def mix(self, mixer: Mixer, x: Tensor, width: int, dtype: torch.dtype) -> Tensor:
        """Runs a mixer, whose result is `[T, width]` of that dtype."""
        return mixer(x, self) if self.leave_gap is None else self.leave_gap(mixer, x, width, dtype)

    def for_layer(self, layer: int) -> "Batch":
        return self._replace(group=self.groups.of_layers[layer]) if self.groups.of_layers else self


class BatchShape(NamedTuple):
    """The sizes of a Batch, padding included."""

    tokens: int
    rows: int
    max_keys: int
    decodes: bool
    wanted: int | None = None  # The rows of logits, unless every token has one.

    def one_part(self) -> tuple[AttentionPart]:
        return (AttentionPart(slice(0, self.rows), slice(0, self.tokens), slice(0, self.rows + 1), self.max_keys),)


class Step:
    """A step's spans as arrays with an entry for each. A GPU decodes 256 rows in less time than Python takes to visit
    each of them a few times, so all that follows works on whole arrays."""

    def __init__(self, spans: Sequence[Span]) -> None:
        self.spans = spans
        # `zip(*spans)` would hold an iterator for each span, and so set off the garbage collector in every step.
        fields: list[Any] = list(itertools.chain.from_iterable(spans))
        width = len(Span._fields)
        columns = (fields[i::width] for i in range(width))
        _, starts, tokens, self._pages, logits, _, self._states, self._saves, self._in_prompt = columns
        self.tokens = list(itertools.chain.from_iterable(tokens))
        self.starts = np.array(starts, np.int32)
        if len(self.tokens) == len(spans) == sum(logits):  # A decode step, which has a shorter way.
            self.q_starts = np.arange(len(spans) + 1, dtype=np.int32)
            self.rows = self.wanted = self.q_starts[:-1]
            self.positions, self.ends = self.starts, self.starts + 1
            return
        counts = np.array(list(map(len, tokens)), np.int32)
        self.ends, self.q_starts = self.starts + counts, np.append(0, counts).cumsum(dtype=np.int32)
        self.rows = np.repeat(np.arange(len(spans), dtype=np.int32), counts)  # Of each token.
        self.positions = np.arange(len(self.tokens), dtype=np.int32) + (self.starts - self.q_starts[:-1])[self.rows]
        self.wanted = np.flatnonzero(self.positions >= (self.ends - logits)[self.rows]).astype(np.int32)

    @property
    def shape(self) -> BatchShape:
        """Its sizes without padding."""
        tokens, rows, wanted = len(self.tokens), len(self.spans), len(self.wanted)
        return BatchShape(tokens, rows, int(self.ends.max()), tokens == rows, wanted if wanted < tokens else None)

    @property
    def counts(self) -> np.ndarray:
        return self.ends - self.starts

    @property
    def has_lone_prompt_token(self) -> bool:
        return any(self._in_prompt) and bool((self.counts[self._in_prompt] == 1).any())

    def parts_by_arithmetic(self) -> tuple[AttentionPart, ...]:
        """The CPU tells prefill from decoding by a row's number of queries, unless its part's bound is above 1."""
        decodes = (self.counts == 1) & ~np.array(self._in_prompt)
        parts = self._parts(np.flatnonzero(np.diff(decodes)) + 1)
        return tuple(
            part if decodes[part.rows.start] else part._replace(max_queries=1 + len(self.tokens)) for part in parts
        )

    def parts_by_kind(self) -> tuple[AttentionPart, ...]:
        """A GPU has its best kernel for each of three kinds of row: those that decode, those that go on with a prompt,
        and whole prompts. The scheduler gives them in that order, as far as it can."""
        decoding = int(np.logical_and.accumulate(self.counts == 1).sum())
        continuing = decoding + int(np.logical_and.accumulate(self.starts[decoding:] > 0).sum())
        return self._parts([decoding, continuing])

    def _parts(self, boundaries: Sequence[int] | np.ndarray) -> tuple[AttentionPart, ...]:
        parts: list[AttentionPart] = []
        for first, end in itertools.pairwise(sorted({0, *map(int, boundaries), len(self.spans)})):
            rows, tokens = slice(first, end), slice(int(self.q_starts[first]), int(self.q_starts[end]))
            bounds = self.ends[rows].max(), self.counts[rows].max(), self.starts[rows].sum()
            parts.append(
                AttentionPart(rows, tokens, slice(first + len(parts), end + len(parts) + 1), *map(int, bounds))
            )
        return tuple(parts)

    def arrays(
        self, shape: BatchShape, parts: Sequence[AttentionPart], capacity: Capacity, heads: int
    ) -> dict[str, np.ndarray]:
        """The tensors of a Batch, by name, on the host."""
        page_size, groups = capacity.page_size, len(capacity.groups.windows)
        pages = self._pages_by_group(groups, ceil_div(int(self.ends.max()), page_size))
        table = np.zeros((groups, shape.rows, ceil_div(shape.max_keys, page_size)), np.int32)
        table[:, : pages.shape[1], : pages.shape[2]] = pages
        blocks, offsets = np.divmod(self.positions, page_size)
        slots = np.full((groups, shape.tokens), -1, np.int32)
        slots[:, : len(offsets)] = pages[:, self.rows, blocks] * page_size + offsets
        arrays = {
            "tokens": padded(self.tokens, shape.tokens),
            "positions": padded(self.positions, shape.tokens),
            "slots": slots,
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
        if shape.wanted is not None:
            arrays["wanted"] = padded(self.wanted, shape.wanted)
        return arrays

    def _pages_by_group(self, groups: int, blocks: int) -> np.ndarray:
        """`[groups, spans, blocks]`. Each sequence keeps its pages in an array, and these are copied as they lie."""
        zeros = bytes(4 * blocks * groups)
        table = b"".join([(pages.tobytes() + zeros)[: len(zeros)] for pages in self._pages])
        return np.frombuffer(table, np.int32).reshape(len(self._pages), blocks, groups).transpose(2, 0, 1)

    def _state_writes(self, tokens: int) -> np.ndarray:
        rows = np.repeat(np.arange(len(self.spans)), list(map(len, self._saves)))
        lengths, slots = zip(*itertools.chain.from_iterable(self._saves), strict=True)
        writes = np.full(tokens, -1, np.int32)
        writes[(self.q_starts[:-1] - self.starts)[rows] + lengths - 1] = slots
        return writes


def padded(values: Sequence[int] | np.ndarray, size: int, filler: int = 0) -> np.ndarray:
    if len(values) == size:
        return np.asarray(values, np.int32)
    array = np.full(size, filler, np.int32)
    array[: len(values)] = values
    return array
