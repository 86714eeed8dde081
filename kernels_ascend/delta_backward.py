"""The gradients of gated_delta_rule. csrc/delta_backward.h has the algebra.

The forward kernel finds the state before each chunk again, and this one walks back through them. A task has only some
of a head's value features, so all gradients but those of v and the state are summed afterwards.
"""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from fusedops.checker import ceil_div
from fusedops.ops import delta_formula as formula
from fusedops.ops.delta_rule import DeltaArguments

from . import tiling
from .delta_chunk import CHUNK, decays_of, load_keys, solve, tokens_of, triangle
from .delta_rule import Rule, blocks_between, first_state
from .device import Unit, kernel, launch, strided
from .tiles import const, i64, load_run, load_tile, store_run, store_tile


@kernel
def _delta_backward(
    tasks: i64, q_grad, k_grad, v_grad, g_grad, beta_grad, initial_grad, final_grad, chunk_states,
    out_grad, out_token: i64, out_head: i64, q, q_token: i64, q_head: i64, k, k_token: i64, k_head: i64,
    v, v_token: i64, v_head: i64, g, beta, blocks, starts, scale, normalises,
    tokens: i64, final_slots: i64, heads: i64, group: i64, key_dim: i64, value_dim: i64,
    KEYS: const, VALUES: const,
):  # fmt: skip
    parts, slot_size = tl.cdiv(value_dim, VALUES), heads * key_dim * value_dim
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        row, head, column = task // parts // heads, task // parts % heads, task % parts * VALUES
        columns, within = value_dim - column, head * key_dim * value_dim + column
        begin, end = tokens_of(row, starts, tokens)
        state_grad = first_state(
            final_grad, None, row, final_slots, slot_size, within, key_dim, value_dim, columns, KEYS, VALUES
        )
        chunks = tl.cdiv(end - begin, CHUNK)
        for done in range(chunks):
            first = begin + (chunks - 1 - done) * CHUNK
            count, own = end - first, (task % parts * heads + head) * tokens + first
            state = load_tile(
                chunk_states + (first // CHUNK + row) * slot_size + within, value_dim, key_dim, columns, KEYS, VALUES
            )
            keys = load_keys(
                k + first * k_token + head // group * k_head, k_token, count, key_dim, normalises, CHUNK, KEYS
            )
            values = load_tile(v + first * v_token + head * v_head + column, v_token, count, columns, CHUNK, VALUES)
            strengths = load_run(beta + head * tokens + first, count, CHUNK)
            decays, from_start, to_end, whole = decays_of(g + head * tokens + first, count)
            key_mix, inverse, errors = solve(keys, values.to(tl.float32), strengths, state, decays, from_start, blocks)
            updates = strengths[:, None] * errors

            queries = load_keys(
                q + first * q_token + head // group * q_head, q_token, count, key_dim, normalises, CHUNK, KEYS
            )
            y = load_tile(
                out_grad + first * out_token + head * out_head + column, out_token, count, columns, CHUNK, VALUES
            )
            y = y.to(tl.float32) * scale
            query_mix = tl.dot(queries, tl.trans(keys)) * decays
            written = to_end[:, None] * tl.dot(keys, state_grad)
            direct = written + tl.dot(tl.trans(query_mix), y)
            error_grad = tl.dot(tl.trans(inverse), strengths[:, None] * direct)
            update_grad = direct - tl.dot(tl.trans(key_mix), error_grad)
            store_tile(
                v_grad + (first * heads + head) * value_dim + column, heads * value_dim, count, columns, error_grad
            )
            store_run(beta_grad + own, count, tl.sum(update_grad * errors, 1))

            query_pairs, key_pairs = tl.dot(y, tl.trans(updates)), -tl.dot(error_grad, tl.trans(updates))
            y, error_grad = from_start[:, None] * y, -from_start[:, None] * error_grad
            # A token's decay scales every path from before it to itself or later.
            read = tl.sum(y * tl.dot(queries, state) + error_grad * tl.dot(keys, state), 1)
            paths = tl.dot(query_pairs * query_mix + key_pairs * key_mix, 1 - triangle(-1)) + read[:, None]
            spanning = tl.sum(paths * triangle(-1), 0) + tl.sum(triangle(0) * tl.sum(written * updates, 1)[None, :], 1)
            store_run(g_grad + own, count, spanning + whole * tl.sum(tl.sum(state * state_grad, 0)[None, :], 1))

            query_pairs, key_pairs = query_pairs * decays, key_pairs * decays * triangle(0)
            store_tile(
                q_grad + own * key_dim, key_dim, count, key_dim, tl.dot(query_pairs, keys, tl.dot(y, tl.trans(state)))
            )
            total = tl.dot(key_pairs, keys, tl.dot(error_grad, tl.trans(state)))
            total = tl.dot(tl.trans(key_pairs), keys, tl.dot(tl.trans(query_pairs), queries, total))
            total = tl.dot(to_end[:, None] * updates, tl.trans(state_grad), total)
            store_tile(k_grad + own * key_dim, key_dim, count, key_dim, total)
            state_grad = state_grad * whole[:, None] + tl.dot(tl.trans(keys), error_grad, tl.dot(tl.trans(queries), y))
        store_tile(initial_grad + row * slot_size + within, value_dim, key_dim, columns, state_grad)


def gated_delta_rule_backward(results: tuple[Tensor, ...], *args: Any) -> None:
    given, (out_grad, final_grad) = DeltaArguments(*args[:-2]), args[-2:]
    rule = Rule.of(given)
    tokens, (heads, _, key_dim, value_dim) = len(rule.q), rule.sizes
    chunk_states = rule.q.new_empty(
        tokens // tiling.DELTA_CHUNK + rule.rows, heads, key_dim, value_dim, dtype=torch.float32
    )
    rule.run(None, given.initial_state, None, chunk_states)

    tile = tiling.delta_tile(key_dim, value_dim, tiling.DELTA_BACKWARD_ELEMENTS)
    parts = ceil_div(value_dim, tile.COLUMNS)
    q_grad, k_grad = (chunk_states.new_zeros(parts, heads, tokens, key_dim) for _ in range(2))
    g_grad, beta_grad = (chunk_states.new_zeros(parts, heads, tokens) for _ in range(2))
    v_grad = chunk_states.new_zeros(rule.v.shape)
    initial_grad = chunk_states.new_empty(given.state_shape) if given.initial_state is None else results[5]
    final_grad, final_slots = rule.states_or_none(final_grad)
    launch(
        _delta_backward, Unit.CUBE, rule.tasks(tile), q_grad, k_grad, v_grad, g_grad, beta_grad, initial_grad,
        final_grad, chunk_states, *strided(out_grad.flatten(0, 1)), *rule.vectors(), *rule.gates(),
        blocks_between(out_grad.device), rule.offsets(), rule.scale, float(rule.normalises), tokens, final_slots,
        *rule.sizes, KEYS=tile.ROWS, VALUES=tile.COLUMNS,
    )  # fmt: skip
    q_grad, k_grad, g_grad, beta_grad = (grad.sum(0).transpose(0, 1) for grad in (q_grad, k_grad, g_grad, beta_grad))
    grads = formula.Tokens(q_grad, k_grad, v_grad, g_grad, beta_grad)
    formula.store_gradients(results[:5], grads, given.q, given.k, given.normalises)
