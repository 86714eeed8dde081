"""The gradients of gated_delta_rule. csrc/delta_backward.h has the algebra.

The forward kernel finds the errors, and the state before each chunk, again. Three more launches walk back through the
chunks. As one kernel they would take the compiler many minutes. A task has only some of a head's value features, so all
gradients but those of v and the state are summed afterwards.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedops.ops import delta_formula as formula
from fusedops.ops.delta_rule import DeltaArguments
from fusedops.sizes import ceil_div

from . import tiling
from .delta_chunk import CHUNK, coupling, decays_of, load_keys, tokens_of, triangle
from .delta_rule import Rule, blocks_between, first_state
from .device import Unit, kernel, launch, strided
from .tiles import const, i64, load_run, load_tile, store_run, store_tile

# Which gradients a launch finds. The first also leaves the state's gradient after each chunk, for the other two.
STATE_AND_VALUES, DECAYS, QUERIES_AND_KEYS = const(0), const(1), const(2)


@triton.jit
def _decay_gradient(queries, keys, y, error_grad, updates, state, state_grad, decays, from_start, to_end, whole):
    """A token's decay scales every path from before it to itself or later."""
    query_paths = tl.dot(y, tl.trans(updates)) * tl.dot(queries, tl.trans(keys))
    key_paths = tl.dot(error_grad, tl.trans(updates)) * tl.dot(keys, tl.trans(keys)) * triangle(0)
    read = from_start * tl.sum(y * tl.dot(queries, state) - error_grad * tl.dot(keys, state), 1)
    written = to_end * tl.sum(tl.dot(keys, state_grad) * updates, 1)
    paths = tl.dot((query_paths - key_paths) * decays, 1 - triangle(-1)) + read[:, None]
    spanning = tl.sum(paths * triangle(-1), 0) + tl.sum(triangle(0) * written[None, :], 1)
    return spanning + whole * tl.sum(tl.sum(state * state_grad, 0)[None, :], 1)


@triton.jit
def _key_gradients(queries, keys, y, error_grad, updates, state, state_grad, decays, from_start, to_end):
    """Returns those of the queries, and of the keys. The compiler cannot chain several products on one sum, so the
    vector unit combines them."""
    query_pairs = tl.dot(y, tl.trans(updates)) * decays
    key_pairs = tl.dot(error_grad, tl.trans(updates)) * decays * triangle(0)
    of_queries = tl.dot(query_pairs, keys) + from_start[:, None] * tl.dot(y, tl.trans(state))
    within = tl.dot(tl.trans(query_pairs), queries) - tl.dot(key_pairs, keys) - tl.dot(tl.trans(key_pairs), keys)
    written = to_end[:, None] * tl.dot(updates, tl.trans(state_grad))
    return of_queries, within + written - from_start[:, None] * tl.dot(error_grad, tl.trans(state))


@kernel
def _delta_backward(
    tasks: i64, q_grad, k_grad, v_grad, g_grad, beta_grad, initial_grad, final_grad, chunk_states, chunk_grads,
    all_errors, out_grad, q, q_token: i64, q_head: i64, k, k_token: i64, k_head: i64, g, beta, blocks, starts, scale,
    normalizes, tokens: i64, final_slots: i64, heads: i64, group: i64, key_dim: i64, value_dim: i64,
    KEYS: const, VALUES: const, FINDS: const,
):  # fmt: skip
    parts, slot_size, stride = tl.cdiv(value_dim, VALUES), heads * key_dim * value_dim, heads * value_dim
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        row, head, column = task // parts // heads, task // parts % heads, task % parts * VALUES
        columns, within = value_dim - column, head * key_dim * value_dim + column
        begin, end = tokens_of(row, starts, tokens)
        if FINDS == STATE_AND_VALUES:
            carried = first_state(
                final_grad, None, row, final_slots, slot_size, within, key_dim, value_dim, columns, KEYS, VALUES
            )
        chunks = tl.cdiv(end - begin, CHUNK)
        for done in range(chunks):
            first = begin + (chunks - 1 - done) * CHUNK
            count, own = end - first, (task % parts * heads + head) * tokens + first
            at, chunk = first * stride + head * value_dim + column, (first // CHUNK + row) * slot_size + within
            queries = load_keys(
                q + first * q_token + head // group * q_head, q_token, count, key_dim, normalizes, CHUNK, KEYS
            )
            keys = load_keys(
                k + first * k_token + head // group * k_head, k_token, count, key_dim, normalizes, CHUNK, KEYS
            )
            y = load_tile(out_grad + at, stride, count, columns, CHUNK, VALUES) * scale
            errors = load_tile(all_errors + at, stride, count, columns, CHUNK, VALUES)
            strengths = load_run(beta + head * tokens + first, count, CHUNK)
            decays, from_start, to_end, whole = decays_of(g + head * tokens + first, count)
            if FINDS == STATE_AND_VALUES:
                store_tile(chunk_grads + chunk, value_dim, key_dim, columns, carried)
                key_mix, inverse = coupling(keys, strengths, decays, blocks)
                query_mix = tl.dot(queries, tl.trans(keys)) * decays
                direct = to_end[:, None] * tl.dot(keys, carried) + tl.dot(tl.trans(query_mix), y)
                error_grad = tl.dot(tl.trans(inverse), strengths[:, None] * direct)
                store_tile(v_grad + at, stride, count, columns, error_grad)
                store_run(beta_grad + own, count, tl.sum((direct - tl.dot(tl.trans(key_mix), error_grad)) * errors, 1))
                read = tl.dot(tl.trans(queries), from_start[:, None] * y)
                carried = carried * whole[:, None] + tl.dot(tl.trans(keys), -from_start[:, None] * error_grad, read)
            else:
                error_grad, updates = (
                    load_tile(v_grad + at, stride, count, columns, CHUNK, VALUES),
                    strengths[:, None] * errors,
                )
                state = load_tile(chunk_states + chunk, value_dim, key_dim, columns, KEYS, VALUES)
                state_grad = load_tile(chunk_grads + chunk, value_dim, key_dim, columns, KEYS, VALUES)
                if FINDS == DECAYS:
                    of_decays = _decay_gradient(
                        queries, keys, y, error_grad, updates, state, state_grad, decays, from_start, to_end, whole
                    )
                    store_run(g_grad + own, count, of_decays)
                else:
                    of_queries, of_keys = _key_gradients(
                        queries, keys, y, error_grad, updates, state, state_grad, decays, from_start, to_end
                    )
                    store_tile(q_grad + own * key_dim, key_dim, count, key_dim, of_queries)
                    store_tile(k_grad + own * key_dim, key_dim, count, key_dim, of_keys)
        if FINDS == STATE_AND_VALUES:
            store_tile(initial_grad + row * slot_size + within, value_dim, key_dim, columns, carried)


def gated_delta_rule_backward(results: tuple[Tensor, ...], *args: Any) -> None:
    given, (out_grad, final_grad) = DeltaArguments(*args[:-2]), args[-2:]
    rule = Rule.of(given)
    tokens, (heads, _, key_dim, value_dim) = len(rule.q), rule.sizes
    chunk_states = rule.q.new_empty(
        tokens // tiling.DELTA_CHUNK + rule.rows, heads, key_dim, value_dim, dtype=torch.float32
    )
    errors, chunk_grads = chunk_states.new_empty(rule.v.shape), torch.empty_like(chunk_states)
    rule.run(errors, given.initial_state, None, chunk_states)

    tile = tiling.delta_tile(key_dim, tiling.DELTA_BACKWARD_ELEMENTS)
    parts = ceil_div(value_dim, tile.COLUMNS)
    q_grad, k_grad = (chunk_states.new_zeros(parts, heads, tokens, key_dim) for _ in range(2))
    g_grad, beta_grad = (chunk_states.new_zeros(parts, heads, tokens) for _ in range(2))
    v_grad = chunk_states.new_zeros(rule.v.shape)
    initial_grad = chunk_states.new_empty(given.state_shape) if given.initial_state is None else results[5]
    final_grad, final_slots = rule.states_or_none(final_grad)
    arguments = (
        q_grad, k_grad, v_grad, g_grad, beta_grad, initial_grad, final_grad, chunk_states, chunk_grads, errors,
        out_grad.float().contiguous(), *strided(rule.q), *strided(rule.k), *rule.gates(),
        blocks_between(out_grad.device), rule.offsets(), rule.scale, float(rule.normalizes), tokens, final_slots,
    )  # fmt: skip
    for finds in (STATE_AND_VALUES, DECAYS, QUERIES_AND_KEYS):
        constants = {"KEYS": tile.ROWS, "VALUES": tile.COLUMNS, "FINDS": finds.value}
        launch(_delta_backward, Unit.CUBE, rule.tasks(tile), *arguments, *rule.sizes, **constants)
    q_grad, k_grad, g_grad, beta_grad = (grad.sum(0).transpose(0, 1) for grad in (q_grad, k_grad, g_grad, beta_grad))
    grads = formula.Tokens(q_grad, k_grad, v_grad, g_grad, beta_grad)
    formula.store_gradients(results[:5], grads, given.q, given.k, given.normalizes)
