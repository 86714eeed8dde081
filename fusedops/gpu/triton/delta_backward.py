"""The gated delta rule's backward kernels, in the notation of delta_forward.py.

With R = beta (V - d K S), so that U = T R, and with a prime for the next chunk:

    dR = Tᵀ (Pᵀ dO + e K dS')        dS = d[-1] dS' + Qᵀ (scale d dO) - Kᵀ (beta d dR)
    dP = dO Uᵀ                       dA = -dR Uᵀ

Only `carry_state_grad` visits the chunks in order. A token's g is in the exponent of every decay that spans the token,
so its gradient is the sum over those decays of each one times its own gradient.
"""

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


@kernel
def carry_state_grad(
    queries, keys, log_decays, betas, inverses, scores, out_grad, final_grad, state_grads, error_grads, v_grad,
    initial_grad, scale, starts, tokens, HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr,
):  # fmt: skip
    """Takes some columns of dS back through a sequence, and stores dR, dV and each chunk's dS'."""
    sequence, head, column = tl.program_id(0), tl.program_id(1), tl.program_id(2) * BLOCK_V
    start, length, first_chunk = find_sequence(starts, sequence, tokens)
    dtype: tl.constexpr = keys.dtype.element_ty
    key_head, steps = head // (HEADS // KEY_HEADS), tl.cdiv(length, CHUNK)
    block, exists = state_block(0, column, K, V, BLOCK_K, BLOCK_V)
    state_grad = tl.zeros((BLOCK_K, BLOCK_V), tl.float32)
    if final_grad is not None:
        state_grad = tl.load(final_grad + chunk_index(sequence, head, HEADS) * (K * V) + block, exists, 0.0)

    for done in range(steps):
        step = steps - 1 - done
        first, count = (start + step * CHUNK).to(tl.int64), length - step * CHUNK
        index = chunk_index(first_chunk + step, head, HEADS)
        tl.store(state_grads + index * (K * V) + block, state_grad, exists)
        log_decay, whole = load_log_decays(log_decays, index)
        key = load_tile(keys, first, count, key_head, 0, KEY_HEADS, K, BLOCK_K)
        output_grad = load_tile(out_grad, first, count, head, column, HEADS, V, BLOCK_V)
        update_grad = tl.exp(whole - log_decay)[:, None] * tl.dot(key, state_grad.to(dtype))
        update_grad = tl.dot(load_tile(scores, first, count, head, 0, HEADS, CHUNK, CHUNK).T, output_grad, update_grad)
        error_grad = tl.dot(load_tile(inverses, first, count, head, 0, HEADS, CHUNK, CHUNK).T, update_grad)
        value_grad = error_grad * load_per_token(betas, index)[:, None]
        store_tile(error_grads, error_grad, first, count, head, column, HEADS, V)
        store_tile(v_grad, value_grad, first, count, head, column, HEADS, V)

        decay = tl.exp(log_decay)[:, None]
        query = load_tile(queries, first, count, key_head, 0, KEY_HEADS, K, BLOCK_K)
        state_grad = tl.dot(
            query.T, (output_grad.to(tl.float32) * (decay * scale)).to(dtype), state_grad * tl.exp(whole)
        )
        state_grad = tl.dot(key.T, (value_grad * -decay).to(dtype), state_grad)
    if initial_grad is not None:
        tl.store(initial_grad + chunk_index(sequence, head, HEADS) * (K * V) + block, state_grad, exists)


@kernel
def differentiate_pairs(
    keys, v, v_stride, log_decays, betas, scores, updates, out_grad, error_grads, query_key_grads, key_key_grads,
    log_decay_grads, beta_grads, scale, starts, sequences, tokens, HEADS: tl.constexpr, KEY_HEADS: tl.constexpr,
    K: tl.constexpr, V: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr,
):  # fmt: skip
    """Stores the gradients of Q Kᵀ and K Kᵀ, and the parts of the gates' gradients that need no state."""
    chunk, head, token = tl.program_id(0), tl.program_id(1), tl.arange(0, CHUNK)
    first, count = find_chunk(starts, sequences, tokens, chunk)
    if count <= 0:
        return
    score_grad, lower_grad = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK, CHUNK), tl.float32)
    beta_grad = tl.zeros((CHUNK,), tl.float32)
    for column in range(0, V, BLOCK_V):
        update = load_tile(updates, first, count, head, column, HEADS, V, BLOCK_V)
        error_grad = load_tile(error_grads, first, count, head, column, HEADS, V, BLOCK_V)
        score_grad = tl.dot(load_tile(out_grad, first, count, head, column, HEADS, V, BLOCK_V), update.T, score_grad)
        lower_grad = tl.dot(error_grad, update.T, lower_grad)
        value = load_strided(v, v_stride, first, count, head, column, V, BLOCK_V)
        beta_grad += tl.sum(error_grad.to(tl.float32) * value.to(tl.float32), 1)

    index, is_earlier = chunk_index(chunk, head, HEADS), token[:, None] > token[None, :]
    between, beta = decays_between(load_per_token(log_decays, index)), load_per_token(betas, index)[:, None]
    store_tile(query_key_grads, score_grad * between * scale, first, count, head, 0, HEADS, CHUNK)
    lower_grad = tl.where(is_earlier, -lower_grad * between, 0.0)
    store_tile(key_key_grads, lower_grad * beta, first, count, head, 0, HEADS, CHUNK)

    key_key = tl.zeros((CHUNK, CHUNK), tl.float32)
    for column in range(0, K, BLOCK_K):
        key = load_tile(keys, first, count, head // (HEADS // KEY_HEADS), column, KEY_HEADS, K, BLOCK_K)
        key_key = tl.dot(key, key.T, key_key)
    score = load_tile(scores, first, count, head, 0, HEADS, CHUNK, CHUNK).to(tl.float32)
    exponent_grads = tl.where(is_earlier, score_grad * score, 0.0) + lower_grad * key_key * beta
    tl.store(log_decay_grads + index * CHUNK + token, tl.sum(exponent_grads, 1) - tl.sum(exponent_grads, 0))
    tl.store(beta_grads + index * CHUNK + token, beta_grad + tl.sum(lower_grad * key_key, 1))


@kernel
def differentiate_keys(
    queries, keys, g, g_stride, log_decays, betas, states, state_grads, updates, out_grad, error_grads, query_key_grads,
    key_key_grads, log_decay_grads, beta_grads, query_grads, key_grads, g_grad, beta_grad, scale, starts, sequences,
    tokens, HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr, BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
):  # fmt: skip
    """Stores what one head of v gives to the gradients of its queries and keys, and finishes those of g and beta."""
    chunk, head, token = tl.program_id(0), tl.program_id(1), tl.arange(0, CHUNK)
    first, count = find_chunk(starts, sequences, tokens, chunk)
    if count <= 0:
        return
    index, key_head = chunk_index(chunk, head, HEADS), head // (HEADS // KEY_HEADS)
    log_decay, whole = load_log_decays(log_decays, index)
    decay, beta = tl.exp(log_decay)[:, None], load_per_token(betas, index)[:, None]
    # These are the gradients of the exponents of d, of e and of the whole chunk's decay.
    from_start, to_end, across = load_per_token(log_decay_grads, index), tl.zeros((CHUNK,), tl.float32), 0.0
    strength_grad = load_per_token(beta_grads, index)

    for row in range(0, K, BLOCK_K):
        query_grad = tl.zeros((CHUNK, BLOCK_K), tl.float32)
        read_grad, write_grad = tl.zeros_like(query_grad), tl.zeros_like(query_grad)
        for column in range(0, V, BLOCK_V):
            block, exists = state_block(row, column, K, V, BLOCK_K, BLOCK_V)
            state = tl.load(states + index * (K * V) + block, exists, 0.0)
            state_grad = tl.load(state_grads + index * (K * V) + block, exists, 0.0)
            across += tl.sum(state.to(tl.float32) * state_grad.to(tl.float32))
            output_grad = load_tile(out_grad, first, count, head, column, HEADS, V, BLOCK_V)
            error_grad = load_tile(error_grads, first, count, head, column, HEADS, V, BLOCK_V)
            update = load_tile(updates, first, count, head, column, HEADS, V, BLOCK_V)
            query_grad = tl.dot(output_grad, state.T, query_grad)
            read_grad = tl.dot(error_grad, state.T, read_grad)
            write_grad = tl.dot(update, state_grad.T, write_grad)

        query = load_tile(queries, first, count, key_head, row, KEY_HEADS, K, BLOCK_K)
        key = load_tile(keys, first, count, key_head, row, KEY_HEADS, K, BLOCK_K)
        query_grad, read_grad = query_grad * (decay * scale), read_grad * -decay
        write_grad *= tl.exp(whole - log_decay)[:, None]
        strength_grad += tl.sum(read_grad * key.to(tl.float32), 1)
        from_start += tl.sum(query_grad * query.to(tl.float32) + read_grad * beta * key.to(tl.float32), 1)
        to_end += tl.sum(write_grad * key.to(tl.float32), 1)

        query_key_grad = load_tile(query_key_grads, first, count, head, 0, HEADS, CHUNK, CHUNK)
        store_tile(query_grads, tl.dot(query_key_grad, key, query_grad), first, count, head, row, HEADS, K)
        key_grad = tl.dot(query_key_grad.T, query, read_grad * beta + write_grad)
        key_key_grad = load_tile(key_key_grads, first, count, head, 0, HEADS, CHUNK, CHUNK)
        key_grad = tl.dot(key_key_grad.T, key, tl.dot(key_key_grad, key, key_grad))
        store_tile(key_grads, key_grad, first, count, head, row, HEADS, K)

    spanning = tl.where(token[None, :] >= token[:, None], from_start[None, :], to_end[None, :])
    gate_grad = tl.sum(spanning, 1) + across * tl.exp(whole)
    gate = tl.load(g + (first + token) * g_stride + head, token < count, 0.0).to(tl.float32)
    tl.store(g_grad + (first + token) * HEADS + head, tl.where(gate < LOWEST_G, 0.0, gate_grad), token < count)
    tl.store(beta_grad + (first + token) * HEADS + head, strength_grad, token < count)


@kernel
def finish_key_grad(
    x, x_stride, by_head, x_grad, starts, sequences, tokens, HEADS: tl.constexpr, KEY_HEADS: tl.constexpr,
    K: tl.constexpr, BLOCK_K: tl.constexpr, NORMALIZES: tl.constexpr,
):  # fmt: skip
    """Sums the gradient of q or k over the heads of v that share it, and takes it back through `prepare_keys`."""
    key_head = tl.program_id(1)
    first, count = find_chunk(starts, sequences, tokens, tl.program_id(0))
    if count <= 0:
        return
    grad = tl.zeros((CHUNK, BLOCK_K), tl.float32)
    for member in range(HEADS // KEY_HEADS):
        grad += load_tile(by_head, first, count, key_head * (HEADS // KEY_HEADS) + member, 0, HEADS, K, BLOCK_K)
    if NORMALIZES:
        given = load_strided(x, x_stride, first, count, key_head, 0, K, BLOCK_K).to(tl.float32)
        factor = inverse_length(given)
        grad = (grad - given * (factor * factor * tl.sum(grad * given, 1)[:, None])) * factor
    store_tile(x_grad, grad, first, count, key_head, 0, KEY_HEADS, K)
