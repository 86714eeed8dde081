"""flash_varlen_attention, in two launches whatever the batch.

Rows with one query go to the decode kernel, whose tile is the heads of a group. This kernel has the other rows and the
padding. Its task is a block of one row's tokens, for one query head.
"""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from fusedops.dtypes import FP8
from fusedops.ops.kv_cache import CacheArguments
from fusedops.ops.varlen_attention import Sequences
from fusedops.sizes import ceil_div

from . import online_softmax as softmax
from . import tiling
from .decode_attention import attend_single_queries
from .device import Unit, dense, kernel, launch, matrix, strided
from .pages import locate, tiles_covering
from .tiles import at_most, const, counting, first_turn, i64, load_index, load_tile, store_run, store_tile


@kernel
def _prefill_attention(
    tasks: i64, out, lse, q, q_token: i64, q_head: i64,
    k_cache, k_page: i64, k_head: i64, k_slot: i64, k_scale, v_cache, v_page: i64, v_head: i64, v_slot: i64, v_scale,
    q_starts, seq_lens, block_table, table_stride: i64, scale, sinks,
    batch: i64, tokens: i64, heads: i64, group: i64, dim: i64, pages: i64, page_size: i64, capacity: i64, window: i64,
    TOKENS: const, POSITIONS: const, FEATURES: const,
):  # fmt: skip
    scale = softmax.times_scale(scale, k_scale)
    first_token, dealt = tl.zeros((), i64), tl.zeros((), i64)
    # One extra row, the last, stands for the padding, which sees no keys.
    for row in range(batch + 1):
        end_token, length = tokens, tl.zeros((), i64)
        if row < batch:
            end_token = load_index(q_starts + row + 1, first_token, tokens)
            length = load_index(seq_lens + row, 0, capacity)
        count = end_token - first_token
        row_tasks = tl.where((row < batch) & (count == 1), 0, tl.cdiv(count, TOKENS) * heads)
        for task in range(first_turn(dealt), row_tasks, tl.num_programs(0)):
            # Late tokens see the most, so they go first and the short tasks fill the gaps.
            within, head = (row_tasks - 1 - task) // heads * TOKENS, task % heads
            token, left, position = first_token + within, count - within, length - count + within
            queries = load_tile(q + token * q_token + head * q_head, q_token, left, dim, TOKENS, FEATURES)
            begin, end = tl.maximum(position + 1 - window, 0), tl.minimum(position + TOKENS, length)
            first_tile, tiles = tiles_covering(begin, end, page_size, POSITIONS)
            peak, total, weighted = softmax.start(TOKENS, FEATURES)
            for tile in range(first_tile, first_tile + tiles):
                page, slot, key, keys = locate(
                    tile, begin, end, row, block_table, table_stride, pages, page_size, POSITIONS
                )
                k_first = k_cache + page * k_page + head // group * k_head + slot * k_slot
                v_first = v_cache + page * v_page + head // group * v_head + slot * v_slot
                k = softmax.load_cache(k_first, k_slot, keys, dim, queries.dtype, POSITIONS, FEATURES)
                v = softmax.load_cache(v_first, v_slot, keys, dim, queries.dtype, POSITIONS, FEATURES)
                # A key is visible if it is in the tile, and its age (the query's position less its own) is from 0 to
                # window - 1.
                age, skew = position - key, counting(TOKENS)[:, None] - counting(POSITIONS)[None, :]
                visible = at_most((age + 1).to(tl.float32) + skew, (window - age).to(tl.float32) - skew)
                visible = at_most(visible, (keys.to(tl.float32) - counting(POSITIONS))[None, :])
                peak, total, weighted = softmax.attend(peak, total, weighted, queries, k, v, scale, visible)
            if sinks is not None:
                logits = tl.full((TOKENS,), tl.load(sinks + head), tl.float32)
                peak, total, weighted = softmax.add_sinks(peak, total, weighted, logits)
            result = softmax.finish(total, softmax.times_scale(weighted, v_scale))
            store_tile(out + (token * heads + head) * dim, heads * dim, left, dim, result)
            if lse is not None:
                store_run(lse + head * tokens + token, left, peak + tl.log(total))
        first_token, dealt = end_token, dealt + row_tasks


def flash_varlen_attention(results: tuple[Tensor, Tensor], q: Tensor, *args: Any) -> None:
    (out, lse), cache, rows = results, CacheArguments(*args[:4]), Sequences(*args[4:])
    (tokens, heads, dim), (pages, kv_heads, page_size, _) = q.shape, cache.k.shape
    batch, capacity = len(rows.seq_lens), rows.capacity(cache.k) if pages else 0
    window = min(rows.window or capacity, capacity)
    tile = tiling.attention_tile(dim, page_size, q.element_size(), cache.k.dtype == FP8, tiling.PREFILL_POSITIONS)
    block = tiling.prefill_tokens(tile)
    # A task's log-sum-exps must be adjacent to be one copy, so they are stored by head and then transposed.
    lse_by_head = q.new_empty(heads, tokens, dtype=torch.float32) if rows.return_lse else None
    most_tasks = (ceil_div(tokens, block) + batch) * heads if tokens else 0
    launch(
        _prefill_attention, Unit.CUBE, most_tasks, out, lse_by_head, *strided(q),
        cache.k, *cache.k.stride()[:3], cache.k_scale, cache.v, *cache.v.stride()[:3], cache.v_scale,
        dense(rows.q_starts), dense(rows.seq_lens), *matrix(rows.block_table),
        dim**-0.5 if rows.scale is None else rows.scale, dense(rows.sinks),
        batch, tokens, heads, heads // kv_heads, dim, pages, max(page_size, 1), capacity, window,
        TOKENS=block, POSITIONS=tile.ROWS, FEATURES=tile.COLUMNS,
    )  # fmt: skip
    if lse_by_head is not None:
        lse.copy_(lse_by_head.T)
    attend_single_queries(
        (out, lse if rows.return_lse else None), q, cache, batch, capacity, rows.scale, rows.seq_lens, rows.block_table,
        q_starts=rows.q_starts, window=window, sinks=rows.sinks,
    )  # fmt: skip
