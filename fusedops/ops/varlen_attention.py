"""Causal attention for a batch whose rows have any number of new tokens: prefill, decode, or both at once."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedops.checker import Checker
from fusedops.dtypes import INDEX_DTYPES
from fusedops.ops import autocast
from fusedops.ops.attention import attend, check_block_table, check_query_and_cache, check_sinks, with_sinks
from fusedops.ops.autograd import refuse_gradients
from fusedops.ops.kv_cache import CacheArguments, real_values, scale_argument
from fusedops.ops.registry import define

_NAME = "flash_varlen_attention"


def flash_varlen_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    q_starts: Tensor,
    seq_lens: Tensor,
    *,
    block_table: Tensor | None = None,
    window: int | None = None,
    scale: float | None = None,
    sinks: Tensor | None = None,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    max_keys: int | None = None,
    max_queries: int | None = None,
    cached_keys: int | None = None,
    return_lse: bool = False,
) -> Any:
    """Each query attends to its own position and the earlier ones of its row. The cache already holds their keys.

    Args:
        q: `[T, Hq, D]`, the queries of all rows, end to end.
        q_starts: `[B + 1]`, rising from 0. Row `b` owns the queries `q_starts[b] <= i < q_starts[b + 1]`, possibly
            none. Queries past `q_starts[-1]` are padding, and give zeros.
        seq_lens: `[B]`. A row's queries are the last of its `seq_lens[b]` positions.
        window: a query sees only the last so many positions, its own included.
        max_keys: a bound on `seq_lens`. Given it, a GPU may gather the pages and call PyTorch's flash kernel.
        max_queries, cached_keys: bounds on one row's queries, and on the keys that come before the queries, summed over
            the rows that have any. With them, that kernel takes larger batches and less memory. On a CPU, a
            `max_queries` above 1 gives rows of one query the slower arithmetic of longer ones.
        k_cache, v_cache, block_table, scale, sinks, k_scale, v_scale: as in `flash_decode_attention`.
        return_lse: also return the scores' natural log-sum-exp, as fp32 `[T, Hq]`.

    Returns:
        `[T, Hq, D]`, or with `return_lse` a pair.
    """
    k_scale, v_scale = scale_argument(k_scale, k_cache), scale_argument(v_scale, v_cache)
    refuse_gradients(_NAME, q, k_cache, v_cache, k_scale, v_scale, sinks)
    sinks = autocast.cast(sinks, torch.float32)
    q, out_dtype = autocast.attention_query(q, k_cache)
    out, lse = _varlen(
        q, k_cache, v_cache, k_scale, v_scale, q_starts, seq_lens, block_table, window, scale, max_keys,
        max_queries, cached_keys, return_lse, sinks,
    )  # fmt: skip
    out = out if out_dtype is None else out.to(out_dtype)
    return (out, lse) if return_lse else out


class Sequences(NamedTuple):
    """The arguments that follow the cache in the schema."""

    q_starts: Tensor
    seq_lens: Tensor
    block_table: Tensor | None
    window: int | None
    scale: float | None
    max_keys: int | None
    max_queries: int | None
    cached_keys: int | None
    return_lse: bool
    sinks: Tensor | None

    def capacity(self, k_cache: Tensor) -> int:
        """The longest that a row may be."""
        addressed = k_cache.shape[2] * (1 if self.block_table is None else self.block_table.shape[1])
        return addressed if self.max_keys is None else min(addressed, self.max_keys)


def _fake(q: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    check, cache, rows = Checker(_NAME), CacheArguments(*args[:4]), Sequences(*args[4:])
    check_query_and_cache(check, q, "[T, Hq, D]", cache)
    check.rank("seq_lens", rows.seq_lens, 1, "[B]")
    check.dtype("seq_lens", rows.seq_lens.dtype, INDEX_DTYPES)
    batch = rows.seq_lens.shape[0]
    check.tensor("q_starts", rows.q_starts, [batch + 1], "one more than seq_lens", INDEX_DTYPES)
    check_block_table(check, batch, cache.k, rows.block_table, "a row for each of seq_lens")
    check.that(rows.window is None or rows.window >= 1, "window must be at least 1, got ", rows.window)
    for name in ("max_keys", "max_queries", "cached_keys"):
        check.that((bound := getattr(rows, name)) is None or bound >= 0, name, " must be at least 0, got ", bound)
    check_sinks(check, q, rows.sinks)
    return q.new_empty(q.shape), q.new_empty(q.shape[:2] if rows.return_lse else 0, dtype=torch.float32)


def _check_indices(check: Checker, rows: Sequences, tokens: int, capacity: int) -> None:
    check.starts("q_starts", rows.q_starts, tokens)
    check.indices("seq_lens", rows.seq_lens, 0, capacity)
    longest = cached = 0
    for length, count in zip(rows.seq_lens.tolist(), rows.q_starts.diff().tolist(), strict=True):
        longest, cached = max(longest, count), cached + (length - count if count else 0)
        check.that(count <= length, "seq_lens must count a row's queries too, got ", length, " for ", count, " queries")
    for name, least in (("max_queries", longest), ("cached_keys", cached)):
        check.that(
            (bound := getattr(rows, name)) is None or bound >= least, f"{name} must be at least {least}, got {bound}"
        )


def _reference(q: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    check, cache, rows = Checker(_NAME), CacheArguments(*args[:4]), Sequences(*args[4:])
    (tokens, heads, head_dim), (pages, kv_heads, page_size, _) = q.shape, cache.k.shape
    capacity, window = rows.capacity(cache.k), rows.window or rows.capacity(cache.k)
    if q.is_cpu:
        _check_indices(check, rows, tokens, capacity)
    out, lse = q.new_zeros(q.shape, dtype=torch.float32), q.new_full((tokens, heads), -torch.inf, dtype=torch.float32)
    starts = [0, *rows.q_starts[1:].clamp(0, tokens).tolist()]
    for row, length in enumerate(rows.seq_lens.clamp(0, capacity).tolist()):
        own, count = slice(starts[row], starts[row + 1]), starts[row + 1] - starts[row]
        if count <= 0 or length == 0:
            continue
        keys = torch.arange(max(length - count + 1 - window, 0), length, device=q.device)
        held = torch.full_like(keys, row) if rows.block_table is None else rows.block_table[row, keys // page_size]
        check.indices("block_table", held, 0, pages - 1)
        k, v = (
            real_values(side[held.clamp(0, pages - 1), :, keys % page_size], factor).transpose(0, 1)[:, None]
            for side, factor in ((cache.k, cache.k_scale), (cache.v, cache.v_scale))
        )
        age = torch.arange(length - count, length, device=q.device)[:, None] - keys
        queries = q[own].float().transpose(0, 1).unflatten(0, (kv_heads, heads // kv_heads))
        queries = queries * (head_dim**-0.5 if rows.scale is None else rows.scale)
        visible = (age >= 0) & (age < min(window, capacity))
        out[own], lse[own] = (part.flatten(0, 1).transpose(0, 1) for part in attend(queries, k, v, visible))
    out, lse = with_sinks(out, lse, rows.sinks)
    return out.to(q.dtype), lse if rows.return_lse else lse.new_empty(0)


_varlen = define(
    f"{_NAME}(Tensor q, Tensor k_cache, Tensor v_cache, Tensor? k_scale, Tensor? v_scale, Tensor q_starts,"
    " Tensor seq_lens, Tensor? block_table, SymInt? window, float? scale, SymInt? max_keys,"
    " SymInt? max_queries, SymInt? cached_keys, bool return_lse, Tensor? sinks) -> (Tensor, Tensor)",
    _fake,
    _reference,
)
