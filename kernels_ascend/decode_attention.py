"""flash_decode_attention. A task is one split of one row, for the query heads that share a KV head."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedops.dtypes import FP8
from fusedops.ops.kv_cache import CacheArguments
from fusedops.sizes import ceil_div

from . import online_softmax as softmax
from . import tiling
from .device import Unit, dense, kernel, launch, matrix, strided
from .pages import locate, tiles_covering
from .tiles import at_least, const, counting, i64, load_index, load_run, load_tile, store_run, store_tile

HEADS = const(tiling.DECODE_HEADS)


@triton.jit
def _store_result(out, lse, head, heads, dim, peak, total, weighted):
    store_tile(out + head * dim, dim, heads, dim, softmax.finish(total, weighted))
    if lse is not None:
        store_run(lse + head, heads, peak + tl.log(total))


@kernel
def _flash_decode(
    tasks: i64, out, lse, split_peaks, split_totals, split_weighted, q, q_row: i64, q_head: i64,
    k_cache, k_page: i64, k_head: i64, k_slot: i64, k_scale, v_cache, v_page: i64, v_head: i64, v_slot: i64, v_scale,
    q_starts, tokens: i64, window: i64, seq_lens, seq_starts, mask, mask_stride: i64,
    block_table, table_stride: i64, scale, sinks,
    batch: i64, kv_heads: i64, group: i64, dim: i64, pages: i64, page_size: i64, capacity: i64, splits: i64,
    POSITIONS: const, FEATURES: const,
):  # fmt: skip
    head_blocks = tl.cdiv(group, HEADS)
    scale = softmax.times_scale(scale, k_scale)
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        split, member = task % splits, task // splits % head_blocks * HEADS
        kv_head, row = task // splits // head_blocks % kv_heads, task // splits // head_blocks // kv_heads
        token, head, heads = row, kv_head * group + member, group - member
        end = capacity if seq_lens is None else load_index(seq_lens + row, 0, capacity)
        if q_starts is not None:  # Rows with any other number of queries are left to the prefill kernel.
            token = tl.where(row == 0, 0, load_index(q_starts + row, 0, tokens))
            is_single = load_index(q_starts + row + 1, token, tokens) == token + 1
            heads, end = tl.where(is_single, heads, 0), tl.where(is_single, end, 0)
        queries = load_tile(q + token * q_row + head * q_head, q_head, heads, dim, HEADS, FEATURES)

        # The splits share the tiles of the row's own range, however short it is.
        begin = tl.maximum(end - window, 0) if seq_starts is None else load_index(seq_starts + row, 0, end)
        first_tile, tiles = tiles_covering(begin, end, page_size, POSITIONS)

        peak, total, weighted = softmax.start(HEADS, FEATURES)
        for tile in range(first_tile + tiles * split // splits, first_tile + tiles * (split + 1) // splits):
            page, slot, key, count = locate(
                tile, begin, end, row, block_table, table_stride, pages, page_size, POSITIONS
            )
            k_first = k_cache + page * k_page + kv_head * k_head + slot * k_slot
            v_first = v_cache + page * v_page + kv_head * v_head + slot * v_slot
            k = softmax.load_cache(k_first, k_slot, count, dim, queries.dtype, POSITIONS, FEATURES)
            v = softmax.load_cache(v_first, v_slot, count, dim, queries.dtype, POSITIONS, FEATURES)
            if mask is None:
                visible = count.to(tl.float32) - counting(POSITIONS)
            else:
                visible = load_run(mask + row * mask_stride + key, count, POSITIONS).to(tl.float32)
                # A hidden value may be NaN, which a weight of zero would not cancel.
                v = tl.where(tl.broadcast_to(visible[:, None], v.shape) > 0, v, 0)
            visible = tl.broadcast_to(visible[None, :], (HEADS, POSITIONS))
            peak, total, weighted = softmax.attend(peak, total, weighted, queries, k, v, scale, visible)

        if sinks is not None:  # Only the first split counts them.
            logits = load_run(sinks + head, heads, HEADS) + tl.where(split == 0, 0.0, float("-inf"))
            peak, total, weighted = softmax.add_sinks(peak, total, weighted, logits)
        weighted = softmax.times_scale(weighted, v_scale)
        out_head = (split * batch + token) * kv_heads * group + head
        if split_weighted is None:
            _store_result(out, lse, out_head, heads, dim, peak, total, weighted)
        else:
            store_run(split_peaks + out_head, heads, peak)
            store_run(split_totals + out_head, heads, total)
            store_tile(split_weighted + out_head * dim, dim, heads, dim, weighted)


@kernel
def _merge_splits(
    tasks: i64, out, lse, split_peaks, split_totals, split_weighted, all_heads: i64, dim: i64, splits: i64,
    FEATURES: const,
):  # fmt: skip
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        head = task * HEADS
        heads = all_heads - head
        peak, total, weighted = softmax.start(HEADS, FEATURES)
        for split_head in range(head, splits * all_heads, all_heads):
            split_peak = load_run(split_peaks + split_head, heads, HEADS)
            new_peak = at_least(peak, split_peak)
            decay, share = tl.exp(peak - new_peak), tl.exp(split_peak - new_peak)
            total = total * decay + load_run(split_totals + split_head, heads, HEADS) * share
            values = load_tile(split_weighted + split_head * dim, dim, heads, dim, HEADS, FEATURES)
            weighted = weighted * decay[:, None] + values * share[:, None]
            peak = new_peak
        _store_result(out, lse, head, heads, dim, peak, total, weighted)


def flash_decode_attention(
    results: tuple[Tensor, Tensor], q: Tensor, k_cache: Tensor, v_cache: Tensor,
    k_scale: Tensor | None, v_scale: Tensor | None, seq_lens: Tensor | None, seq_starts: Tensor | None,
    mask: Tensor | None, block_table: Tensor | None, scale: float | None, sinks: Tensor | None,
) -> None:  # fmt: skip
    capacity = k_cache.shape[2] * (1 if block_table is None else block_table.shape[1]) if len(k_cache) else 0
    cache = CacheArguments(k_cache, v_cache, k_scale, v_scale)
    attend_single_queries(
        results,
        q,
        cache,
        len(q),
        capacity,
        scale,
        seq_lens,
        block_table,
        window=capacity,
        seq_starts=seq_starts,
        mask=mask,
        sinks=sinks,
    )


def attend_single_queries(
    results: tuple[Tensor, Tensor | None], q: Tensor, cache: CacheArguments, batch: int, capacity: int,
    scale: float | None, seq_lens: Tensor | None, block_table: Tensor | None,
    *, window: int, seq_starts: Tensor | None = None, mask: Tensor | None = None, q_starts: Tensor | None = None,
    sinks: Tensor | None = None,
) -> None:  # fmt: skip
    """With `q_starts`, the results of rows with several queries must stay as they are. The merge kernel would overwrite
    them, so no row is split."""
    k_cache, v_cache, k_scale, v_scale = cache
    (tokens, heads, dim), (pages, kv_heads, page_size, _) = q.shape, k_cache.shape
    group = heads // kv_heads
    staged = k_cache.dtype == FP8 or mask is not None
    tile = tiling.attention_tile(dim, page_size, q.element_size(), staged, tiling.DECODE_POSITIONS)
    tasks = batch * kv_heads * ceil_div(group, tiling.DECODE_HEADS) if tokens else 0
    splits = tiling.decode_splits(tasks, capacity) if q_starts is None else 1
    shapes = ((splits, batch, heads), (splits, batch, heads), (splits, *q.shape))
    partial = [q.new_empty(shape, dtype=torch.float32) if splits > 1 else None for shape in shapes]
    launch(
        _flash_decode, Unit.CUBE, tasks * splits, *results, *partial, *strided(q),
        k_cache, *k_cache.stride()[:3], k_scale, v_cache, *v_cache.stride()[:3], v_scale,
        dense(q_starts), tokens, window, dense(seq_lens), dense(seq_starts), *matrix(mask), *matrix(block_table),
        dim**-0.5 if scale is None else scale, dense(sinks),
        batch, kv_heads, group, dim, pages, max(page_size, 1), capacity, splits,
        POSITIONS=tile.ROWS, FEATURES=tile.COLUMNS,
    )  # fmt: skip
    if splits > 1:
        tasks = ceil_div(batch * heads, tiling.DECODE_HEADS)
        launch(_merge_splits, Unit.VECTOR, tasks, *results, *partial, batch * heads, dim, splits, FEATURES=tile.COLUMNS)
