"""flash_decode_attention, and the checks and the formula that the attention ops share."""

from typing import Any

import torch
from torch import Tensor

from fusedops.checker import Checker
from fusedops.dtypes import FLOAT_DTYPES, FP8, INDEX_DTYPES
from fusedops.ops import autocast
from fusedops.ops.autograd import refuse_gradients
from fusedops.ops.kv_cache import CacheArguments, real_values, scale_argument
from fusedops.ops.registry import define

MAX_HEAD_DIM = 256


def flash_decode_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    seq_lens: Tensor | None = None,
    *,
    seq_starts: Tensor | None = None,
    mask: Tensor | None = None,
    block_table: Tensor | None = None,
    scale: float | None = None,
    sinks: Tensor | None = None,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """Attention of one query per row. Slots that a row does not attend to may hold anything.

    Args:
        q: `[B, Hq, D]`, with `D` up to 256. Head `h` reads KV head `h // (Hq / Hkv)`.
        k_cache, v_cache: `[B, Hkv, S, D]`, or with `block_table` `[pages, Hkv, page_size, D]`, in the dtype of
            `q` or in e4m3fn. The last dimension must be contiguous.
        seq_lens, seq_starts: `[B]`. Row `b` attends to `seq_starts[b] <= t < seq_lens[b]`, by default to all.
        mask: bool `[B, S]`, which narrows the range to where it is true.
        block_table: `[B, blocks]`, the page that holds each block of a row.
        scale: multiplies the scores; by default `D ** -0.5`.
        sinks: `[Hq]`. Each head's softmax has this as one more logit, which has no value and is not scaled.
        k_scale, v_scale: what an e4m3fn cache's values are multiplied by.
        return_lse: also return the scores' natural log-sum-exp, as fp32 `[B, Hq]`.

    Returns:
        `[B, Hq, D]`, or with `return_lse` a pair. An empty range gives zeros, and a log-sum-exp of -inf
        or of its sink.
    """
    k_scale, v_scale = scale_argument(k_scale, k_cache), scale_argument(v_scale, v_cache)
    refuse_gradients("flash_decode_attention", q, k_cache, v_cache, k_scale, v_scale, sinks)
    sinks = autocast.cast(sinks, torch.float32)
    q, out_dtype = autocast.attention_query(q, k_cache)
    out, lse = _decode(q, k_cache, v_cache, k_scale, v_scale, seq_lens, seq_starts, mask, block_table, scale, sinks)
    out = out if out_dtype is None else out.to(out_dtype)
    return (out, lse) if return_lse else out


def check_query_and_cache(check: Checker, q: Tensor, layout: str, cache: CacheArguments) -> None:
    check.rank("q", q, 3, layout)
    check.dtype("q", q.dtype, FLOAT_DTYPES)
    _, heads, head_dim = q.shape
    check.that(1 <= head_dim <= MAX_HEAD_DIM, "q must have D from 1 to ", MAX_HEAD_DIM, ", got ", head_dim)
    cache.check(check, head_dim, [q.dtype, FP8])
    kv_heads = cache.k.shape[1]
    divides = kv_heads > 0 and heads % kv_heads == 0
    check.that(divides, "q must have a multiple of the cache's ", kv_heads, " heads, got ", heads)


def check_block_table(check: Checker, batch: int, k_cache: Tensor, block_table: Tensor | None, why: str) -> int:
    """Returns the positions that a row can address. `why` says where the batch size is from."""
    if block_table is None:
        check.shape("k_cache", k_cache, [batch, *k_cache.shape[1:]], why)
        return k_cache.shape[2]
    check.rank("block_table", block_table, 2, "[B, blocks]")
    check.tensor("block_table", block_table, [batch, block_table.shape[1]], why, INDEX_DTYPES)
    return k_cache.shape[2] * block_table.shape[1]


def check_sinks(check: Checker, q: Tensor, sinks: Tensor | None) -> None:
    check.tensor("sinks", sinks, [q.shape[1]], "the heads of q", [torch.float32])


def with_sinks(out: Tensor, lse: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    """From the results `[T, Hq, D]` and log-sum-exps of a softmax that had no sinks."""
    if sinks is None:
        return out, lse
    share = (lse - sinks).sigmoid().masked_fill(lse == -torch.inf, 0)
    return out * share[..., None], torch.logaddexp(lse, sinks)


def attend(q: Tensor, k: Tensor, v: Tensor, visible: Tensor) -> tuple[Tensor, Tensor]:
    """Scaled fp32 queries [..., Q, D] against [..., S, D], where `visible` broadcasts to [..., Q, S]."""
    scores = (q @ k.mT).masked_fill(~visible, -torch.inf)
    weights = scores.softmax(-1).masked_fill(~visible, 0)
    return weights @ v, scores.logsumexp(-1)


def _decode_fake(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    seq_lens: Tensor | None,
    seq_starts: Tensor | None,
    mask: Tensor | None,
    block_table: Tensor | None,
    scale: float | None,
    sinks: Tensor | None,
) -> tuple[Tensor, Tensor]:
    check = Checker("flash_decode_attention")
    check_query_and_cache(check, q, "[B, Hq, D]", CacheArguments(k_cache, v_cache, k_scale, v_scale))
    batch = q.shape[0]
    capacity = check_block_table(check, batch, k_cache, block_table, "the batch size of q")
    check.tensor("seq_lens", seq_lens, [batch], "the rows of q", INDEX_DTYPES)
    check.tensor("seq_starts", seq_starts, [batch], "the rows of q", INDEX_DTYPES)
    check.tensor("mask", mask, [batch, capacity], "the rows of q, the positions of the cache", [torch.bool])
    check_sinks(check, q, sinks)
    return q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32)


def _decode_reference(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    seq_lens: Tensor | None,
    seq_starts: Tensor | None,
    mask: Tensor | None,
    block_table: Tensor | None,
    scale: float | None,
    sinks: Tensor | None,
) -> tuple[Tensor, Tensor]:
    check = Checker("flash_decode_attention")
    (batch, heads, head_dim), (pages, kv_heads, page_size, _) = q.shape, k_cache.shape
    table = torch.arange(batch, device=q.device)[:, None] if block_table is None else block_table
    positions = torch.arange(table.shape[1] * page_size, device=q.device)
    check.indices("seq_lens", seq_lens, 0, len(positions))
    check.indices("seq_starts", seq_starts, 0, None)

    visible = q.new_ones(batch, len(positions), dtype=torch.bool) if mask is None else mask
    if seq_lens is not None:
        visible = visible & (positions < seq_lens[:, None])
    if seq_starts is not None:
        visible = visible & (positions >= seq_starts[:, None])
    if q.is_cpu:
        check.indices("block_table", table.repeat_interleave(page_size, 1)[visible], 0, pages - 1)

    def gather(cache: Tensor, cache_scale: Tensor | None) -> Tensor:
        if pages == 0:
            return q.new_zeros(batch, kv_heads, len(positions), head_dim, dtype=torch.float32)
        rows = real_values(cache[table.clamp(0, pages - 1)], cache_scale).transpose(1, 2).flatten(2, 3)
        return rows.masked_fill(~visible[:, None, :, None], 0)

    queries = q.float().unflatten(1, (kv_heads, heads // kv_heads)) * (head_dim**-0.5 if scale is None else scale)
    out, lse = attend(queries, gather(k_cache, k_scale), gather(v_cache, v_scale), visible[:, None, None])
    out, lse = with_sinks(out.flatten(1, 2), lse.flatten(1), sinks)
    return out.to(q.dtype).contiguous(), lse.contiguous()


_decode = define(
    "flash_decode_attention(Tensor q, Tensor k_cache, Tensor v_cache, Tensor? k_scale, Tensor? v_scale,"
    " Tensor? seq_lens, Tensor? seq_starts, Tensor? mask, Tensor? block_table, float? scale, Tensor? sinks)"
    " -> (Tensor, Tensor)",
    _decode_fake,
    _decode_reference,
)
