"""qk_norm_rope_cache. A task is one token's q, k or v, and a tile is some of its heads."""

import triton
import triton.language as tl
from torch import Tensor

from . import e4m3, tiling
from .device import Unit, dense, kernel, launch, matrix, strided
from .norm import inverse_rms, normalized, sum_of_squares
from .rotary import PAIRS, load_pairs, load_table, rotated, rotation, store_rotated
from .tiles import const, i64, load_index, load_tile, store_tile

HEADS = const(tiling.CACHE_WRITE_HEADS)


@triton.jit
def _as_stored(tile, target, scale):
    if target.dtype.element_ty == tl.int8:
        if scale is not None:
            tile /= tl.load(scale)
        tile = e4m3.encode(tile)
    return tile


@triton.jit
def _copy_features(target, target_stride, scale, source, stride, heads, begin, dim, weight, inverse):
    for column in range(begin, dim, 2 * PAIRS):
        tile = load_tile(source + column, stride, heads, dim - column, HEADS, 2 * PAIRS).to(tl.float32)
        if weight is not None:
            tile = normalized(tile, inverse, weight, column, dim)
        store_tile(target + column, target_stride, heads, dim - column, _as_stored(tile, target, scale))


@triton.jit
def _norm_and_rotate(
    target, target_stride, scale, source, stride, heads, dim, weight, eps, cos, sin, table_rows, pairs,
    INTERLEAVED: const, PER_PAIR: const,
):  # fmt: skip
    inverse = None
    if weight is not None:
        inverse = inverse_rms(sum_of_squares(source, stride, heads, 0, dim, HEADS, 2 * PAIRS), dim, eps)
    for pair in range(0, pairs, PAIRS):
        first, second = load_pairs(source, stride, heads, pair, pairs, HEADS, INTERLEAVED)
        if weight is not None:
            first_weight, second_weight = load_pairs(weight, dim, 1, pair, pairs, 1, INTERLEAVED)
            factors = tl.expand_dims(inverse, 1)
            first, second = first * factors * first_weight, second * factors * second_weight
        cos_first, cos_second = load_table(cos, dim, table_rows, pair, pairs, 1, INTERLEAVED, PER_PAIR)
        sin_first, sin_second = load_table(sin, dim, table_rows, pair, pairs, 1, INTERLEAVED, PER_PAIR)
        first, second = rotated(first, second, cos_first, cos_second, sin_first, sin_second, INTERLEAVED)
        first, second = _as_stored(first, target, scale), _as_stored(second, target, scale)
        store_rotated(target, target_stride, heads, pair, pairs, first, second, INTERLEAVED)
    _copy_features(target, target_stride, scale, source, stride, heads, 2 * pairs, dim, weight, inverse)


@kernel
def _qk_norm_rope_cache(
    tasks: i64, q_out,
    k_cache, k_cache_page: i64, k_cache_head: i64, k_cache_slot: i64, k_scale,
    v_cache, v_cache_page: i64, v_cache_head: i64, v_cache_slot: i64, v_scale,
    q, q_token: i64, q_head: i64, k, k_token: i64, k_head: i64, v, v_token: i64, v_head: i64,
    cos, cos_stride: i64, sin, sin_stride: i64, table_rows: i64, slots, positions, q_weight, k_weight, eps,
    tokens: i64, heads: i64, kv_heads: i64, dim: i64, pairs: i64, pages: i64, page_size: i64,
    INTERLEAVED: const, PER_PAIR: const,
):  # fmt: skip
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        part, token = task // tokens, task % tokens
        position = token if positions is None else load_index(positions + token, 0, table_rows - 1)
        cos_row, sin_row = cos + position * cos_stride, sin + position * sin_stride
        slot = tl.load(slots + token).to(i64)
        stored_heads = tl.where((slot >= 0) & (slot < pages * page_size), kv_heads, 0)
        page, offset = slot // tl.maximum(page_size, 1), slot % tl.maximum(page_size, 1)

        for head in range(0, tl.where(part == 0, heads, 0), HEADS):
            _norm_and_rotate(
                q_out + (token * heads + head) * dim, dim, None, q + token * q_token + head * q_head, q_head,
                heads - head, dim, q_weight, eps, cos_row, sin_row, table_rows, pairs, INTERLEAVED, PER_PAIR,
            )  # fmt: skip
        for head in range(0, tl.where(part == 1, stored_heads, 0), HEADS):
            target = k_cache + page * k_cache_page + head * k_cache_head + offset * k_cache_slot
            _norm_and_rotate(
                target, k_cache_head, k_scale, k + token * k_token + head * k_head, k_head,
                kv_heads - head, dim, k_weight, eps, cos_row, sin_row, table_rows, pairs, INTERLEAVED, PER_PAIR,
            )  # fmt: skip
        for head in range(0, tl.where(part == 2, stored_heads, 0), HEADS):
            target = v_cache + page * v_cache_page + head * v_cache_head + offset * v_cache_slot
            source = v + token * v_token + head * v_head
            _copy_features(target, v_cache_head, v_scale, source, v_head, kv_heads - head, 0, dim, None, None)


def qk_norm_rope_cache(
    results: None, q_out: Tensor, k_cache: Tensor, v_cache: Tensor, k_scale: Tensor | None, v_scale: Tensor | None,
    q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor, slots: Tensor, positions: Tensor | None,
    q_weight: Tensor | None, k_weight: Tensor | None, eps: float, rotary_dim: int | None, interleaved: bool,
) -> None:  # fmt: skip
    (tokens, heads, dim), (pages, kv_heads, page_size, _) = q.shape, k_cache.shape
    pairs, constants = rotation(q, cos, rotary_dim, interleaved)
    queries = q_out.contiguous()
    launch(
        _qk_norm_rope_cache, Unit.VECTOR, 3 * tokens, queries,
        k_cache, *k_cache.stride()[:3], k_scale, v_cache, *v_cache.stride()[:3], v_scale,
        *strided(q), *strided(k), *strided(v), *matrix(cos), *matrix(sin), cos.shape[-2],
        *map(dense, (slots, positions, q_weight, k_weight)), eps,
        tokens, heads, kv_heads, dim, pairs, pages, page_size, **constants,
    )  # fmt: skip
    if queries is not q_out:
        q_out.copy_(queries)
