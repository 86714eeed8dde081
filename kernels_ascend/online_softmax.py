"""Attention over one tile of keys at a time: the cube unit multiplies, and the vector unit keeps the softmax."""

import triton
import triton.language as tl

from . import e4m3
from .tiles import at_least, const, load_tile, row_max

LOWEST = const(
    -3e38
)  # The first maximum is finite, so that a row which has seen nothing yet gives exp(-inf) and not exp(NaN).


@triton.jit
def start(QUERIES: const, FEATURES: const):
    """For each query: the highest score, the sum of exp(score - highest), and the values weighted by the same."""
    peak = tl.full((QUERIES,), LOWEST, tl.float32)
    return peak, tl.zeros((QUERIES,), tl.float32), tl.zeros((QUERIES, FEATURES), tl.float32)


@triton.jit
def load_cache(first, stride, positions, dim, dtype: const, POSITIONS: const, FEATURES: const):
    """Loads keys or values without their scale. Every e4m3 value is exact in each of the three dtypes."""
    tile = load_tile(first, stride, positions, dim, POSITIONS, FEATURES)
    if tile.dtype == tl.int8:
        tile = e4m3.decode(tile).to(dtype)
    return tile


@triton.jit
def times_scale(values, scale):
    if scale is not None:
        values *= tl.load(scale)
    return values


@triton.jit
def attend(peak, total, weighted, q, k, v, scale, visible):
    """`visible` is `[queries, positions]`, and above zero where a query attends."""
    scores = tl.where(visible > 0, tl.dot(q, tl.trans(k)) * scale, float("-inf"))
    new_peak = at_least(peak, row_max(scores))
    weights, decay = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
    weighted = weighted * decay[:, None] + tl.dot(weights.to(v.dtype), v)
    return new_peak, total * decay + tl.sum(weights, 1), weighted


@triton.jit
def finish(total, weighted):
    """A query that saw nothing has a total of 0 and gives zeros. Any other total is at least 1."""
    return weighted / at_least(total, 1.0)[:, None]


@triton.jit
def add_sinks(peak, total, weighted, sinks):
    """Each query's sink is one more score, which has no value."""
    new_peak = at_least(peak, sinks)
    decay = tl.exp(peak - new_peak)
    return new_peak, total * decay + tl.exp(sinks - new_peak), weighted * decay[:, None]
