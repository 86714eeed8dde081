"""The gated delta rule on one chunk of tokens, for some of a head's value features. csrc/delta_chunk.h has the
algebra."""

import triton
import triton.language as tl

from fusedops.ops import delta_formula

from . import tiling
from .tiles import at_least, at_most, const, counting, load_index, load_run, load_tile

CHUNK = const(tiling.DELTA_CHUNK)
LEVELS = const(tiling.DELTA_CHUNK.bit_length() - 1)
L2_NORM_EPS = const(delta_formula.L2_NORM_EPS)
LOWEST_G = const(-1e4)  # Its decay is zero, and unlike -inf it can be multiplied by a mask.


@triton.jit
def tokens_of(row, starts, tokens):
    """A row's first token, and the end of its last."""
    first = load_index(starts + row, 0, tokens)
    return first, load_index(starts + row + 1, first, tokens)


@triton.jit
def load_keys(first, stride, count, dim, normalizes, ROWS: const, KEYS: const):
    """Queries or keys, in fp32. `normalises` is 1.0 or 0.0; a constant would double the slow compilations."""
    x = load_tile(first, stride, count, dim, ROWS, KEYS).to(tl.float32)
    return x / tl.sqrt(tl.sum(x * x * normalizes, 1) + (L2_NORM_EPS * normalizes + (1 - normalizes)))[:, None]


@triton.jit
def triangle(OFFSET: const):
    """Ones where the row less the column is above OFFSET, and zeros elsewhere."""
    return at_most(at_least(counting(CHUNK)[:, None] - counting(CHUNK)[None, :] - OFFSET, 0.0), 1.0)


@triton.jit
def decays_of(g, count):
    """D, and each token's decay from the start and to the end. Every exponent is a sum of g, never a difference."""
    g = at_least(load_run(g, count, CHUNK), LOWEST_G)
    lower = triangle(-1)
    decays = tl.exp(tl.dot(lower, g[:, None] * triangle(0))) * lower
    return (
        decays,
        tl.exp(tl.sum(lower * g[None, :], 1)),
        tl.exp(tl.sum((1 - lower) * g[None, :], 1)),
        tl.exp(tl.sum(g[None, :], 1)),
    )


@triton.jit
def inverse_of(below, blocks):
    """Of the identity plus `below`, which is zero on and above the diagonal. Each level joins pairs of diagonal blocks,
    and `blocks` holds a mask of what lies between them. A series of powers would cancel badly on repeated keys."""
    inverse = triangle(-1) - triangle(0) - below * load_tile(blocks, CHUNK, CHUNK, CHUNK, CHUNK, CHUNK)
    for level in range(1, LEVELS):
        between = below * load_tile(blocks + level * CHUNK * CHUNK, CHUNK, CHUNK, CHUNK, CHUNK, CHUNK)
        inverse -= tl.dot(tl.dot(inverse, between), inverse)
    return inverse


@triton.jit
def coupling(k, beta, decays, blocks):
    """The keys' products with each other, and the inverse that undoes them."""
    mix = tl.dot(k, tl.trans(k)) * decays * triangle(0)
    return mix, inverse_of(mix * beta[None, :], blocks)
