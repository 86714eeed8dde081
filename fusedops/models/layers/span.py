"""One sequence's part of a step, as the host describes it."""

import math
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple


class Span(NamedTuple):
    """Consecutive tokens of one sequence."""

    owner: Any  # Whatever its maker knows the sequence by.
    start: int  # The position of the first token.
    tokens: list[int]  # The token `~i` stands for the one that row `i` of the previous step's logits chose.
    # The sequence's int32 pages of the KV cache, at least as far as these tokens. Each block has one for each group.
    pages: "array[int]"
    logits: int = 1  # So many of the last tokens need their logits.
    guesses: int = 0  # So many of the last tokens are speculative.
    # For a recurrent model, the slot of the state that it starts from, or -1 for zeros.
    state: int = -1
    # Pairs of a length and a slot: the state after so many of the sequence's tokens is saved there. The last pair is
    # for the span's end, and only its slot may be the one that the span starts from.
    saves: Sequence[tuple[int, int]] = ()
    in_prompt: bool = False  # On a CPU such tokens get the arithmetic of prefill, even when one comes alone.

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


def in_chunks(spans: Sequence[Span], limit: int) -> list[list[Span]]:
    """Deals the spans into even chunks of at most `limit` tokens, cutting them where need be."""
    total = sum(len(span.tokens) for span in spans)
    if total <= limit:
        return [list(spans)]
    size = math.ceil(total / math.ceil(total / limit))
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
