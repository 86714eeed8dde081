"""The gated delta rule's forward kernels.

For one chunk of one head, with the state S at its start, the decays d from there to each token, D between its tokens
and e from each token to its end:

    A = tril(beta D K Kᵀ, -1)        T = (I + A)⁻¹        P = scale D Q Kᵀ
    U = T (beta (V - d K S))         the update that each token writes under its key
    O = scale d Q S + P U            S' = d[-1] S + Kᵀ (e U)

Only `carry_state` visits the chunks in order. The state, the decays and T are fp32. The state and U are rounded to
the dtype of the keys where they enter a matmul.
"""

import triton
import triton.language as tl

from fusedops.gpu.triton.chunks import (
    CHUNK,
    LOWEST_G,
    chunk_index,
    decays_between,
    find_chunk,
    find_sequence,
    inverse_length,
    kernel,
    load_log_decays,
    load_per_token,
    load_strided,
    load_tile,
    state_block,
    store_tile,
)


@triton.jit
def _softplus(x):
    """The series keeps the digits of a small result, which `1 + small` would lose."""
    small = tl.exp(-tl.abs(x))
    return tl.maximum(x, 0.0) + tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))


@triton.jit
def _inverse_of_identity_plus(lower):
    """Inverts in diagonal blocks that double in size. A series in the powers would cancel badly when keys repeat."""
    apart = tl.arange(0, CHUNK)[:, None] ^ tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -lower, 0.0))
    for level in tl.static_range(1, 6):
        inverse -= tl.dot(tl.dot(inverse, tl.where(apart >> level == 1, lower, 0.0)), inverse)
    return inverse


@kernel
def prepare_keys(
    q, k, q_stride, k_stride, queries, keys, starts, sequences, tokens,
    KEY_HEADS: tl.constexpr, K: tl.constexpr, BLOCK_K: tl.constexpr, NORMALIZES: tl.constexpr,
):  # fmt: skip
    """Copies q and k to dense rows in the dtype of the matmuls, normalised if that is asked for."""
    head = tl.program_id(1)
    first, count = find_chunk(starts, sequences, tokens, tl.program_id(0))
    if count <= 0:
        return
    for side in tl.static_range(2):
        x = load_strided(k if side else q, k_stride if side else q_stride, first, count, head, 0, K, BLOCK_K)
        if NORMALIZES:
            x = x.to(tl.float32) * inverse_length(x.to(tl.float32))
        store_tile(keys if side else queries, x, first, count, head, 0, KEY_HEADS, K)


@kernel
def solve_chunks(
    queries, keys, g, beta, g_stride, beta_stride, a_log, dt_bias, log_decays, betas, inverses, scores, scale,
    starts, sequences, tokens, HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, K: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Finds all that needs no state: the decays, T and P. With `a_log`, g and beta are a delta net's projections."""
    chunk, head, token = tl.program_id(0), tl.program_id(1), tl.arange(0, CHUNK)
    first, count = find_chunk(starts, sequences, tokens, chunk)
    if count <= 0:
        return
    gate = tl.load(g + (first + token) * g_stride + head, token < count, 0.0).to(tl.float32)
    strength = tl.load(beta + (first + token) * beta_stride + head, token < count, 0.0).to(tl.float32)
    if a_log is not None:
        gate = tl.where(token < count, -tl.exp(tl.load(a_log + head)) * _softplus(gate + tl.load(dt_bias + head)), 0.0)
        strength = tl.sigmoid(strength)
    log_decay = tl.cumsum(tl.where(gate < LOWEST_G, LOWEST_G, gate), 0)
    own = chunk_index(chunk, head, HEADS) * CHUNK + token
    tl.store(log_decays + own, log_decay)
    tl.store(betas + own, strength)

    key_head = head // (HEADS // KEY_HEADS)
    query_key, key_key = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK, CHUNK), tl.float32)
    for column in range(0, K, BLOCK_K):
        key = load_tile(keys, first, count, key_head, column, KEY_HEADS, K, BLOCK_K)
        query = load_tile(queries, first, count, key_head, column, KEY_HEADS, K, BLOCK_K)
        query_key, key_key = tl.dot(query, key.T, query_key), tl.dot(key, key.T, key_key)
    between = decays_between(log_decay)
    store_tile(scores, query_key * between * scale, first, count, head, 0, HEADS, CHUNK)
    lower = tl.where(token[:, None] > token[None, :], key_key * between * strength[:, None], 0.0)
    store_tile(inverses, _inverse_of_identity_plus(lower), first, count, head, 0, HEADS, CHUNK)


@kernel
def carry_state(
    keys, v, v_stride, log_decays, betas, inverses, initial, initial_stride, reads, slots, states, updates, final,
    starts, tokens, HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr,
):  # fmt: skip
    """Takes some columns of one head's state through a sequence, and stores U and each chunk's S.

    A sequence starts from its own entry of `initial`, or with `reads` from the slot that it names.
    """
    sequence, head, column = tl.program_id(0), tl.program_id(1), tl.program_id(2) * BLOCK_V
    start, length, first_chunk = find_sequence(starts, sequence, tokens)
    dtype: tl.constexpr = keys.dtype.element_ty
    block, exists = state_block(0, column, K, V, BLOCK_K, BLOCK_V)
    state = tl.zeros((BLOCK_K, BLOCK_V), tl.float32)
    if initial is not None:
        slot = (sequence if reads is None else tl.load(reads + sequence)).to(tl.int64)
        state = tl.load(
            initial + slot * initial_stride + head * K * V + block, exists & (slot >= 0) & (slot < slots), 0.0
        )

    for step in range(tl.cdiv(length, CHUNK)):
        first, count = (start + step * CHUNK).to(tl.int64), length - step * CHUNK
        index = chunk_index(first_chunk + step, head, HEADS)
        tl.store(states + index * (K * V) + block, state, exists)
        log_decay, whole = load_log_decays(log_decays, index)
        key = load_tile(keys, first, count, head // (HEADS // KEY_HEADS), 0, KEY_HEADS, K, BLOCK_K)
        value = load_strided(v, v_stride, first, count, head, column, V, BLOCK_V).to(tl.float32)
        error = value - tl.exp(log_decay)[:, None] * tl.dot(key, state.to(dtype))
        inverse = load_tile(inverses, first, count, head, 0, HEADS, CHUNK, CHUNK)
        update = tl.dot(inverse, error * load_per_token(betas, index)[:, None])
        store_tile(updates, update, first, count, head, column, HEADS, V)
        state = tl.dot(key.T, (update * tl.exp(whole - log_decay)[:, None]).to(dtype), state * tl.exp(whole))
    if final is not None:
        tl.store(final + chunk_index(sequence, head, HEADS) * (K * V) + block, state, exists)


@kernel
def write_outputs(
    queries, log_decays, scores, states, updates, out, scale, z, z_stride, norm_weight, eps, starts, sequences, tokens,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr, BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
):  # fmt: skip
    """Stores O. With `z`, a block has a whole head, and applies a delta net's gated RMSNorm."""
    chunk, head, column = tl.program_id(0), tl.program_id(1), tl.program_id(2) * BLOCK_V
    first, count = find_chunk(starts, sequences, tokens, chunk)
    if count <= 0:
        return
    index, recalled = chunk_index(chunk, head, HEADS), tl.zeros((CHUNK, BLOCK_V), tl.float32)
    for row in range(0, K, BLOCK_K):
        query = load_tile(queries, first, count, head // (HEADS // KEY_HEADS), row, KEY_HEADS, K, BLOCK_K)
        block, exists = state_block(row, column, K, V, BLOCK_K, BLOCK_V)
        recalled = tl.dot(query, tl.load(states + index * (K * V) + block, exists, 0.0).to(query.dtype), recalled)
    recalled *= (scale * tl.exp(load_per_token(log_decays, index)))[:, None]
    score = load_tile(scores, first, count, head, 0, HEADS, CHUNK, CHUNK)
    output = tl.dot(score, load_tile(updates, first, count, head, column, HEADS, V, BLOCK_V), recalled)
    if z is not None:
        features = tl.arange(0, BLOCK_V)
        output *= tl.rsqrt(tl.sum(output * output, 1) / V + eps)[:, None]
        gate = load_strided(z, z_stride, first, count, head, 0, V, BLOCK_V)
        output *= tl.load(norm_weight + features, features < V, 0.0)[None, :] * gate * tl.sigmoid(gate)
    store_tile(out, output, first, count, head, column, HEADS, V)


@kernel
def save_states(
    keys, log_decays, states, updates, writes, pool, pool_stride, slots, starts, sequences, tokens,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr, BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
):  # fmt: skip
    """Stores the state after each token for which `writes` names a slot of the pool."""
    chunk, head, column, token = tl.program_id(0), tl.program_id(1), tl.program_id(2) * BLOCK_V, tl.arange(0, CHUNK)
    first, count = find_chunk(starts, sequences, tokens, chunk)
    wanted = tl.load(writes + first + token, token < count, -1)
    pending = tl.where((wanted >= 0) & (wanted < slots), token, CHUNK)
    index, last = chunk_index(chunk, head, HEADS), tl.min(pending)
    block, exists = state_block(0, column, K, V, BLOCK_K, BLOCK_V)
    while last < CHUNK:
        so_far = tl.load(log_decays + index * CHUNK + last)
        decays = tl.exp(tl.where(token <= last, so_far - load_per_token(log_decays, index), -float("inf")))
        key = load_tile(keys, first, last + 1, head // (HEADS // KEY_HEADS), 0, KEY_HEADS, K, BLOCK_K)
        update = load_tile(updates, first, last + 1, head, column, HEADS, V, BLOCK_V).to(tl.float32)
        state = tl.load(states + index * (K * V) + block, exists, 0.0) * tl.exp(so_far)
        state = tl.dot(key.T, (update * decays[:, None]).to(key.dtype), state)
        slot = tl.load(writes + first + last).to(tl.int64)
        tl.store(pool + slot * pool_stride + head * K * V + block, state, exists)
        last = tl.min(tl.where(pending > last, pending, CHUNK))
