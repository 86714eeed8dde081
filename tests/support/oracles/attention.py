"""Attention, and the ops that write its cache, in float64."""

import math

import torch

from support.inputs import BF16, FP8, FP32
from support.oracles import bounds
from support.oracles.bounds import FP32_ERROR, as_float, assert_close
from support.oracles.gemm import row_slices
from support.oracles.norm_rope import norm_and_rotate


class Attention:
    """The expected results of queries, filled in a row at a time. Those of other queries are zeros and -inf."""

    def __init__(self, q, k_cache, v_cache, block_table, scale=None, k_scale=None, v_scale=None, sinks=None):
        self.q, self.table, self.scale = q, block_table, q.shape[2] ** -0.5 if scale is None else scale
        self.sides = (k_cache, k_scale), (v_cache, v_scale)
        self.expected, self.magnitude = torch.zeros(2, *q.shape, dtype=torch.float64)
        self.sinks = sinks
        self.lse = torch.full(q.shape[:2], -math.inf).double() if sinks is None else sinks.double().repeat(len(q), 1)

    def add_row(self, row, queries, t, visible=None, q_doubt=None):
        """The `queries` see positions `t`, where `visible`. Each of their features may be off by `q_doubt`."""
        _, kv_heads, page_size, _ = self.sides[0][0].shape
        pages = torch.full_like(t, row) if self.table is None else self.table[row, t // page_size]
        k, v = (
            cache[pages, :, t % page_size].double().repeat_interleave(self.q.shape[1] // kv_heads, 1) * as_float(factor)
            for cache, factor in self.sides
        )
        scores = torch.einsum("qhd,thd->qht", self.q[queries].double(), k) * self.scale
        if visible is not None:
            scores = scores.masked_fill(~visible[:, None], -math.inf)
        if self.sinks is not None:
            scores = torch.cat([scores, self.sinks.expand(scores.shape[:2])[:, :, None]], 2)
        self.expected[queries], self.magnitude[queries] = (
            torch.einsum("qht,thd->qhd", scores.softmax(2)[:, :, : len(t)], x) for x in (v, v.abs())
        )
        self.lse[queries] = scores.logsumexp(2)
        if q_doubt is not None and len(t):
            score_doubt = torch.einsum("qhd,thd->qht", q_doubt[queries], k.abs()).amax(2, keepdim=True) * self.scale
            self.magnitude[queries] *= 1 + 2 * score_doubt / self.error()

    def error(self):
        on_bf16_unit = bounds.has_bf16_pairs and self.q.dtype == self.sides[0][0].dtype == BF16
        rounded_probabilities = (bounds.on_accelerator or on_bf16_unit) * torch.finfo(self.q.dtype).eps / 2
        return 10 * FP32_ERROR + rounded_probabilities

    def check(self, result, return_lse=False, more_error=0):
        if return_lse:
            result, lse = result
            assert_close(lse, self.lse, FP32, self.lse.abs().nan_to_num(posinf=0) + 10)
        assert_close(result, self.expected, self.q.dtype, self.magnitude, self.error() + more_error)


def flash_decode_attention(
    run, q, k_cache, v_cache, seq_lens=None, seq_starts=None, mask=None, block_table=None, return_lse=False, **scales
):
    attention = Attention(q, k_cache, v_cache, block_table, **scales)
    capacity = k_cache.shape[2] * (1 if block_table is None else block_table.shape[1])
    for b in range(len(q)):
        t = torch.arange(capacity if seq_lens is None else seq_lens[b])[0 if seq_starts is None else seq_starts[b] :]
        attention.add_row(b, slice(b, b + 1), t if mask is None else t[mask[b, t]])
    attention.check(run(), return_lse)


def flash_varlen_attention(
    run, q, k_cache, v_cache, q_starts, seq_lens, block_table=None, window=None, max_keys=None, return_lse=False,
    max_queries=None, cached_keys=None, **scales,
):  # fmt: skip
    attention = Attention(q, k_cache, v_cache, block_table, **scales)
    for b, (queries, length) in enumerate(zip(row_slices(q_starts.diff()), seq_lens.tolist(), strict=True)):
        age = torch.arange(length - (queries.stop - queries.start), length)[:, None] - torch.arange(length)
        visible = (age >= 0) & (age < (window or length))
        attention.add_row(b, queries, visible.any(0).nonzero()[:, 0], visible[:, visible.any(0)])
    # The vendor's route rounds an FP8 cache's values once they are scaled. The cases' keys have an exact scale.
    rounds_values = bounds.on_gpu and max_keys is not None and k_cache.dtype == FP8
    rounds_twice = (
        bounds.on_gpu and max_keys is not None and attention.sinks is not None
    )  # It applies sinks afterwards.
    attention.check(run(), return_lse, (rounds_values + rounds_twice) * torch.finfo(q.dtype).eps / 2)


def qk_norm_rope_cache(
    run, q, k, v, cos, sin, k_cache, v_cache, slots, positions=None, q_weight=None, k_weight=None,
    eps=1e-6, rotary_dim=None, interleaved=False, k_scale=None, v_scale=None, out_dtype=None,
):  # fmt: skip
    rows = torch.arange(len(q)) if positions is None else positions

    def prepare(x, weight):
        return norm_and_rotate(x, weight, eps, cos[rows], sin[rows], rotary_dim, interleaved)

    before = k_cache.double(), v_cache.double()
    expected, magnitude = prepare(q, q_weight)
    assert_close(run(), expected, out_dtype or (BF16 if k_cache.dtype == FP8 else k_cache.dtype), magnitude)
    assert_cache_holds(k_cache, v_cache, before, slots, prepare(k, k_weight), v, k_scale, v_scale)


def qk_norm_rope_attention(
    run, qkv, cos, sin, k_cache, v_cache, slots, seq_lens, block_table, arrivals, out_dtype,
    q_weight=None, k_weight=None, eps=1e-6, window=None, max_keys=None, **softmax,
):  # fmt: skip
    kv_heads, before = k_cache.shape[1], (k_cache.double(), v_cache.double())
    q, k, v = qkv.split([qkv.shape[1] - 2 * kv_heads, kv_heads, kv_heads], 1)
    result = run()
    assert_cache_holds(k_cache, v_cache, before, slots, norm_and_rotate(k, k_weight, eps, cos, sin), v)
    # The query is rounded. Within fp32's error of a tie, it may go either way.
    q, magnitude = norm_and_rotate(q, q_weight, eps, cos, sin)
    low, high = ((q + side * FP32_ERROR * magnitude).to(out_dtype).double() for side in (-1, 1))
    attention = Attention(q.to(out_dtype), k_cache, v_cache, block_table, **softmax)
    for b, length in enumerate(seq_lens.tolist()):
        attention.add_row(b, slice(b, b + 1), torch.arange(length)[-(window or 0) :], q_doubt=high - low)
    attention.check(result)


def assert_cache_holds(k_cache, v_cache, before, slots, new_keys, v, k_scale=None, v_scale=None):
    """`new_keys` comes with its magnitude. Every other slot must be as it was `before`."""
    kept, page_size = slots >= 0, k_cache.shape[2]
    where = (slots[kept] // page_size, slice(None), slots[kept] % page_size)
    new = new_keys, (v.double(), v.double().abs())
    for cache, expected, (values, sizes), scale in zip(
        (k_cache, v_cache), before, new, (k_scale, v_scale), strict=True
    ):
        magnitude, limit = torch.zeros_like(expected), torch.finfo(cache.dtype).max
        expected[where] = (values[kept] / as_float(scale)).clamp(-limit, limit)
        magnitude[where] = sizes[kept] / as_float(scale)
        assert torch.equal(cache.double().isnan(), expected.isnan())
        assert_close(cache.float().nan_to_num().to(cache.dtype), expected.nan_to_num(), cache.dtype, magnitude)
