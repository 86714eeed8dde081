"""The rotation that rope_repeat and qk_norm_rope_cache share.

Kernels hold the two features of each pair in separate tiles, so that a rotation is elementwise.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from . import tiling
from .tiles import const, load_tile, store_tile

PAIRS = const(tiling.ROPE_PAIRS)


@triton.jit
def load_pairs(head, stride, rows, pair, pairs, ROWS: const, INTERLEAVED: const):
    """The first and the second features of the pairs from `pair` on, as fp32."""
    if INTERLEAVED:
        both = load_tile(head + 2 * pair, stride, rows, 2 * (pairs - pair), ROWS, 2 * PAIRS).to(tl.float32)
        first, second = tl.split(tl.reshape(both, (ROWS, PAIRS, 2)))
    else:
        first = load_tile(head + pair, stride, rows, pairs - pair, ROWS, PAIRS).to(tl.float32)
        second = load_tile(head + pairs + pair, stride, rows, pairs - pair, ROWS, PAIRS).to(tl.float32)
    return first, second


@triton.jit
def load_table(table, stride, rows, pair, pairs, ROWS: const, INTERLEAVED: const, PER_PAIR: const):
    if PER_PAIR:
        first = load_tile(table + pair, stride, rows, pairs - pair, ROWS, PAIRS).to(tl.float32)
        second = first
    else:
        first, second = load_pairs(table, stride, rows, pair, pairs, ROWS, INTERLEAVED)
    return first, second


@triton.jit
def rotated(first, second, cos_first, cos_second, sin_first, sin_second, INTERLEAVED: const):
    """Returns the two tiles that `store_rotated` takes. With interleaved RoPE, the first holds both features of each
    pair."""
    first, second = first * cos_first - second * sin_first, second * cos_second + first * sin_second
    if INTERLEAVED:
        first = tl.interleave(first, second)
    return first, second


@triton.jit
def store_rotated(head, stride, rows, pair, pairs, first, second, INTERLEAVED: const):
    if INTERLEAVED:
        store_tile(head + 2 * pair, stride, rows, 2 * (pairs - pair), first)
    else:
        store_tile(head + pair, stride, rows, pairs - pair, first)
        store_tile(head + pairs + pair, stride, rows, pairs - pair, second)


def rotation(q: Tensor, cos: Tensor, rotary_dim: int | None, interleaved: bool) -> tuple[int, dict[str, Any]]:
    """The number of pairs, and the constants that describe them."""
    pairs = (q.shape[-1] if rotary_dim is None else rotary_dim) // 2
    return pairs, {"INTERLEAVED": interleaved, "PER_PAIR": cos.shape[-1] == pairs}
