"""The attention of prefill. A task is a block of tokens of one query head."""

import triton.language as tl
from torch import Tensor

from fusedops.checker import FP8, ceil_div

from . import online_softmax as softmax
from . import tiling
from .device import Unit, as_bytes, kernel, launch, strided
from .tiles import at_most, const, counting, i64, load_tile, store_tile


@kernel
def _causal_attention(
    tasks: i64, out, q, q_token: i64, q_head: i64,
    keys, k_head: i64, k_slot: i64, k_scale, values, v_head: i64, v_slot: i64, v_scale,
    scale, tokens: i64, heads: i64, group: i64, dim: i64, start: i64, window: i64,
    TOKENS: const, POSITIONS: const, FEATURES: const,
):  # fmt: skip
    scale = softmax.times_scale(scale, k_scale)
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        # Late tokens see the most, so they go first and the short tasks fill the gaps.
        token, head = (tasks - 1 - task) // heads * TOKENS, task % heads
        queries = load_tile(q + token * q_token + head * q_head, q_token, tokens - token, dim, TOKENS, FEATURES)
        end = start + tl.minimum(token + TOKENS, tokens)
        peak, total, weighted = softmax.start(TOKENS, FEATURES)
        for slot in range(tl.maximum(start + token + 1 - window, 0), end, POSITIONS):
            k_first, v_first = (
                keys + head // group * k_head + slot * k_slot,
                values + head // group * v_head + slot * v_slot,
            )
            k = softmax.load_cache(k_first, k_slot, end - slot, dim, queries.dtype, POSITIONS, FEATURES)
            v = softmax.load_cache(v_first, v_slot, end - slot, dim, queries.dtype, POSITIONS, FEATURES)
            # A key is visible if its age, the query's position less its own, is from 0 to window - 1.
            age, skew = start + token - slot, counting(TOKENS)[:, None] - counting(POSITIONS)[None, :]
            visible = at_most((age + 1).to(tl.float32) + skew, (window - age).to(tl.float32) - skew)
            peak, total, weighted = softmax.attend(peak, total, weighted, queries, k, v, scale, visible)
        result = softmax.finish(total, softmax.times_scale(weighted, v_scale))
        store_tile(out + (token * heads + head) * dim, heads * dim, tokens - token, dim, result)


def causal_attention(
    out: Tensor, q: Tensor, k_cache: Tensor, v_cache: Tensor, k_scale: Tensor | None, v_scale: Tensor | None,
    page: int, start: int, window: int | None,
) -> None:  # fmt: skip
    (tokens, heads, dim), (_, kv_heads, page_size, _) = q.shape, k_cache.shape
    tile = tiling.attention_tile(dim, page_size, q.element_size(), k_cache.dtype == FP8, tiling.CAUSAL_POSITIONS)
    block = tiling.causal_tokens(tile)
    keys, values = (as_bytes(cache)[page] for cache in (k_cache, v_cache))
    launch(
        _causal_attention, Unit.CUBE, ceil_div(tokens, block) * heads, out, *strided(q),
        keys, *keys.stride()[:2], k_scale, values, *values.stride()[:2], v_scale,
        dim**-0.5, tokens, heads, heads // kv_heads, dim, start, min(window or page_size, page_size),
        TOKENS=block, POSITIONS=tile.ROWS, FEATURES=tile.COLUMNS,
    )  # fmt: skip
