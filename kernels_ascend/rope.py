"""rope_repeat and its gradient. A tile is some tokens of one head, and the heads of a task share its tables."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from fusedops.sizes import ceil_div

from . import tiling
from .device import Unit, kernel, launch, strided
from .rotary import PAIRS, load_pairs, load_table, rotated, rotation, store_rotated
from .tiles import const, i64, load_tile, store_tile

TOKENS = const(tiling.ROPE_TOKENS)


@triton.jit
def _rotate_head(
    target, copy_stride, dim, source, head_stride, token_stride, tokens, pair, pairs,
    cos_first, cos_second, sin_first, sin_second, copies, INTERLEAVED: const, BACKWARD: const,
):  # fmt: skip
    """Rotates once and stores `copies` heads; backward, sums `copies` heads and stores one."""
    first, second = load_pairs(source, token_stride, tokens, pair, pairs, TOKENS, INTERLEAVED)
    if BACKWARD:
        for copy in range(1, copies):
            more_first, more_second = load_pairs(
                source + copy * head_stride, token_stride, tokens, pair, pairs, TOKENS, INTERLEAVED
            )
            first, second = first + more_first, second + more_second
    first, second = rotated(first, second, cos_first, cos_second, sin_first, sin_second, INTERLEAVED)
    first, second = first.to(target.dtype.element_ty), second.to(target.dtype.element_ty)
    for copy in range(1 if BACKWARD else copies):
        store_rotated(target + copy * copy_stride, dim, tokens, pair, pairs, first, second, INTERLEAVED)


@triton.jit
def _copy_head(target, copy_stride, dim, source, head_stride, token_stride, tokens, begin, copies, BACKWARD: const):
    """The same for the features from `begin` on, which are not rotated."""
    for column in range(begin, dim, 2 * PAIRS):
        tile = load_tile(source + column, token_stride, tokens, dim - column, TOKENS, 2 * PAIRS)
        if BACKWARD:
            tile = tile.to(tl.float32)
            for copy in range(1, copies):
                first = source + copy * head_stride + column
                tile += load_tile(first, token_stride, tokens, dim - column, TOKENS, 2 * PAIRS).to(tl.float32)
        for copy in range(1 if BACKWARD else copies):
            store_tile(target + copy * copy_stride + column, dim, tokens, dim - column, tile)


@kernel
def _rope_repeat(
    tasks: i64, q_out, k_out, v_out,
    q, q_batch: i64, q_head: i64, q_token: i64,
    k, k_batch: i64, k_head: i64, k_token: i64,
    v, v_batch: i64, v_head: i64, v_token: i64,
    cos, cos_batch: i64, cos_token: i64, sin, sin_batch: i64, sin_token: i64,
    heads: i64, kv_heads: i64, copies: i64, tokens: i64, dim: i64, pairs: i64, shares: i64,
    INTERLEAVED: const, PER_PAIR: const, BACKWARD: const,
):  # fmt: skip
    blocks, out_head = tl.cdiv(tokens, TOKENS), tokens * dim
    read, written = copies if BACKWARD else 1, 1 if BACKWARD else copies  # Heads for each KV head.
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        batch, token, share = task // shares // blocks, task // shares % blocks * TOKENS, task % shares
        left = tokens - token
        q_at, k_at = batch * q_batch + token * q_token, batch * k_batch + token * k_token
        q_out_at = batch * heads * out_head + token * dim
        kv_out_at = batch * kv_heads * written * out_head + token * dim

        for pair in range(0, pairs, PAIRS):
            cos_rows, sin_rows = (
                cos + batch * cos_batch + token * cos_token,
                sin + batch * sin_batch + token * sin_token,
            )
            cos_first, cos_second = load_table(cos_rows, cos_token, left, pair, pairs, TOKENS, INTERLEAVED, PER_PAIR)
            sin_first, sin_second = load_table(sin_rows, sin_token, left, pair, pairs, TOKENS, INTERLEAVED, PER_PAIR)
            if BACKWARD:
                sin_first, sin_second = -sin_second, -sin_first
            for head in range(share, heads, shares):
                _rotate_head(
                    q_out + q_out_at + head * out_head, out_head, dim, q + q_at + head * q_head, q_head, q_token,
                    left, pair, pairs, cos_first, cos_second, sin_first, sin_second, 1, INTERLEAVED, BACKWARD,
                )  # fmt: skip
            for head in range(share, kv_heads, shares):
                _rotate_head(
                    k_out + kv_out_at + head * written * out_head, out_head, dim,
                    k + k_at + head * read * k_head, k_head, k_token,
                    left, pair, pairs, cos_first, cos_second, sin_first, sin_second, copies, INTERLEAVED, BACKWARD,
                )  # fmt: skip

        for head in range(share, heads, shares):
            target, source = q_out + q_out_at + head * out_head, q + q_at + head * q_head
            _copy_head(target, out_head, dim, source, q_head, q_token, left, 2 * pairs, 1, False)
        for head in range(share, kv_heads, shares):
            out_at, source = kv_out_at + head * written * out_head, k + k_at + head * read * k_head
            _copy_head(k_out + out_at, out_head, dim, source, k_head, k_token, left, 2 * pairs, copies, BACKWARD)
            if v is not None:
                source = v + batch * v_batch + head * read * v_head + token * v_token
                _copy_head(v_out + out_at, out_head, dim, source, v_head, v_token, left, 0, copies, BACKWARD)


def _table(table: Tensor) -> tuple[Any, ...]:
    """Returns a table with its batch and token strides. One table may serve the whole batch."""
    table, *strides = strided(table)
    return table, strides[0] if table.dim() == 3 and len(table) > 1 else 0, strides[-1]


def _rope(results: tuple[Tensor, ...], backward: bool, q: Tensor, k: Tensor, v: Tensor | None, *args: Any) -> None:
    cos, sin, rotary_dim, interleaved, _ = args
    (batch, heads, tokens, dim), (_, k_out, v_out) = q.shape, results
    kv_heads, repeated_heads = sorted((k.shape[1], k_out.shape[1]))
    # With no query heads, only the backward pass has results, and those gradients are zeros.
    if kv_heads == 0:
        k_out.zero_()
        v_out.zero_()
    pairs, constants = rotation(q, cos, rotary_dim, interleaved)
    blocks = batch * ceil_div(tokens, tiling.ROPE_TOKENS)
    shares = min(ceil_div(tiling.VECTOR_CORES, max(blocks, 1)), max(heads, kv_heads))
    launch(
        _rope_repeat, Unit.VECTOR, blocks * shares, *results, *strided(q), *strided(k),
        *((None, 0, 0, 0) if v is None else strided(v)), *_table(cos), *_table(sin),
        heads, kv_heads, repeated_heads // max(kv_heads, 1), tokens, dim, pairs, shares, BACKWARD=backward, **constants,
    )  # fmt: skip


def rope_repeat(results: tuple[Tensor, ...], *args: Any) -> None:
    _rope(results, False, *args)


def rope_repeat_backward(results: tuple[Tensor, ...], *args: Any) -> None:
    _rope(results, True, *args)
