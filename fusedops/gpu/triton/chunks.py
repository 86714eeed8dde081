"""How the delta rule's kernels find their chunk of tokens, and move its tiles.

Sequences lie end to end, and each is cut into chunks from its own start. Sequence `n` numbers its chunks from
`start // CHUNK + n`. That leaves some numbers unused, but the host need not know the lengths, and so never waits.
"""

import triton
import triton.language as tl

CHUNK = tl.constexpr(64)
# A lower g counts as this one. The state is gone either way, and a sum with -inf would lose the later tokens' g.
LOWEST_G = tl.constexpr(-60.0)

# Triton would compile a kernel again for each of these sizes that is 1 or a multiple of 16.
kernel = triton.jit(do_not_specialize=["sequences", "tokens", "slots"])


@triton.jit
def _start_of(starts, sequence, tokens):
    return tl.minimum(tl.maximum(tl.load(starts + sequence, sequence > 0, 0), 0), tokens).to(tl.int32)


@triton.jit
def find_sequence(starts, sequence, tokens):
    """Returns a sequence's first token, its length and the number of its first chunk."""
    start = _start_of(starts, sequence, tokens)
    return start, tl.maximum(_start_of(starts, sequence + 1, tokens) - start, 0), start // CHUNK + sequence


@triton.jit
def find_chunk(starts, sequences, tokens, chunk):
    """Returns a chunk's first token and its number of tokens, which is not positive for an unused number."""
    low, high = 0, sequences
    while high - low > 1:
        middle = (low + high) // 2
        is_past = _start_of(starts, middle, tokens) // CHUNK + middle > chunk
        low, high = tl.where(is_past, low, middle), tl.where(is_past, middle, high)
    start, length, first_chunk = find_sequence(starts, low, tokens)
    skipped = (chunk - first_chunk) * CHUNK
    return (start + skipped).to(tl.int64), tl.minimum(length - skipped, CHUNK)


@triton.jit
def load_strided(x, stride, first, count, head, column, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """`x[first : first + count, head, column : column + BLOCK]` of `[T, heads, WIDTH]`, padded with zeros."""
    rows, columns = tl.arange(0, CHUNK)[:, None], column + tl.arange(0, BLOCK)[None, :]
    return tl.load(
        x + first * stride + head * WIDTH + (rows * stride + columns), (rows < count) & (columns < WIDTH), 0.0
    )


@triton.jit
def load_tile(x, first, count, head, column, HEADS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    return load_strided(x, HEADS * WIDTH, first, count, head, column, WIDTH, BLOCK)


@triton.jit
def store_tile(x, tile, first, count, head, column, HEADS: tl.constexpr, WIDTH: tl.constexpr):
    rows, columns = tl.arange(0, CHUNK)[:, None], column + tl.arange(0, tile.shape[1])[None, :]
    corner = x + (first * HEADS + head) * WIDTH
    tl.store(corner + (rows * (HEADS * WIDTH) + columns), tile, (rows < count) & (columns < WIDTH))


@triton.jit
def state_block(row, column, K: tl.constexpr, V: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr):
    """Returns the offsets of a block within a `[K, V]` state, and which of them exist."""
    rows, columns = row + tl.arange(0, BLOCK_K)[:, None], column + tl.arange(0, BLOCK_V)[None, :]
    return rows * V + columns, (rows < K) & (columns < V)


@triton.jit
def chunk_index(chunk, head, HEADS: tl.constexpr):
    """The place of a chunk's head in a `[chunks, HEADS, ...]` tensor."""
    return chunk.to(tl.int64) * HEADS + head


@triton.jit
def load_per_token(x, index):
    return tl.load(x + index * CHUNK + tl.arange(0, CHUNK))


@triton.jit
def load_log_decays(log_decays, index):
    """Returns the logarithm of the decay from a chunk's start to each of its tokens, and that to its end."""
    return load_per_token(log_decays, index), tl.load(log_decays + index * CHUNK + (CHUNK - 1))


@triton.jit
def decays_between(log_decay):
    """Entry `[i, j]` is the decay from token j to token i, or zero if j is the later one."""
    token = tl.arange(0, CHUNK)
    exponents = tl.where(token[:, None] >= token[None, :], log_decay[:, None] - log_decay[None, :], -float("inf"))
    return tl.exp(exponents)


@triton.jit
def inverse_length(x):
    return tl.rsqrt(tl.sum(x * x, 1) + 1e-6)[:, None]
