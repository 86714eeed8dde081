"""gated_delta_rule, in one launch: by chunks on the cube unit, or for one token a row on the vector unit.

A task is some of the value features of one head of one sequence, and its state stays on chip. The kernels compute in
fp32 and take only that, since each further variant would take seconds to compile.
"""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedops.ops.delta_rule import DeltaArguments
from fusedops.sizes import ceil_div

from . import tiling
from .delta_chunk import CHUNK, coupling, decays_of, load_keys, tokens_of
from .device import Unit, dense, kernel, launch, strided
from .tiles import at_least, const, counting, i64, load_index, load_run, load_tile, store_run, store_tile


@triton.jit
def first_state(initial, reads, row, slots, slot_size, within, key_dim, value_dim, columns, KEYS: const, VALUES: const):
    """Zeros for a negative slot, or if there are no `slots`."""
    slot = tl.minimum(row, slots - 1) if reads is None else load_index(reads + row, -1, slots - 1)
    rows = tl.where(slot < 0, 0, key_dim)
    return load_tile(initial + tl.maximum(slot, 0) * slot_size + within, value_dim, rows, columns, KEYS, VALUES)


@kernel
def _delta_chunks(
    tasks: i64, out, initial, final, chunk_states, q, q_token: i64, q_head: i64, k, k_token: i64, k_head: i64,
    v, v_token: i64, v_head: i64, g, beta, blocks, starts, reads, writes, scale, normalizes,
    tokens: i64, initial_slots: i64, slots: i64, heads: i64, group: i64, key_dim: i64, value_dim: i64,
    KEYS: const, VALUES: const,
):  # fmt: skip
    parts, slot_size = tl.cdiv(value_dim, VALUES), heads * key_dim * value_dim
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        row, head, column = task // parts // heads, task // parts % heads, task % parts * VALUES
        columns, within = value_dim - column, head * key_dim * value_dim + column
        begin, end = tokens_of(row, starts, tokens)
        state = first_state(
            initial, reads, row, initial_slots, slot_size, within, key_dim, value_dim, columns, KEYS, VALUES
        )
        for first in range(begin, end, CHUNK):
            count = end - first
            if chunk_states is not None:
                store_tile(
                    chunk_states + (first // CHUNK + row) * slot_size + within, value_dim, key_dim, columns, state
                )
            keys = load_keys(
                k + first * k_token + head // group * k_head, k_token, count, key_dim, normalizes, CHUNK, KEYS
            )
            values = load_tile(v + first * v_token + head * v_head + column, v_token, count, columns, CHUNK, VALUES)
            strengths = load_run(beta + head * tokens + first, count, CHUNK)
            decays, from_start, to_end, whole = decays_of(g + head * tokens + first, count)
            _, inverse = coupling(keys, strengths, decays, blocks)
            errors = tl.dot(inverse, values - from_start[:, None] * tl.dot(keys, state))
            updates = strengths[:, None] * errors
            if chunk_states is not None:  # The backward pass wants the errors rather than the outputs.
                store_tile(out + (first * heads + head) * value_dim + column, heads * value_dim, count, columns, errors)
            else:
                queries = load_keys(
                    q + first * q_token + head // group * q_head, q_token, count, key_dim, normalizes, CHUNK, KEYS
                )
                outputs = from_start[:, None] * tl.dot(queries, state) + tl.dot(
                    tl.dot(queries, tl.trans(keys)) * decays, updates
                )
                store_tile(
                    out + (first * heads + head) * value_dim + column,
                    heads * value_dim,
                    count,
                    columns,
                    outputs * scale,
                )
            if writes is not None:
                for i in range(tl.minimum(count, CHUNK)):
                    slot = load_index(writes + first + i, -1, slots - 1)
                    if slot >= 0:
                        chosen = at_least(1 - tl.abs(counting(CHUNK) - tl.cast(i, tl.float32)), 0.0)
                        to_token = tl.sum(decays * chosen[:, None], 0)
                        saved = state * tl.sum((from_start * chosen)[None, :], 1)[:, None]
                        saved += tl.dot(tl.trans(keys), to_token[:, None] * updates)
                        store_tile(final + slot * slot_size + within, value_dim, key_dim, columns, saved)
            state = state * whole[:, None] + tl.dot(tl.trans(keys), to_end[:, None] * updates)
        if writes is None:
            rows = tl.where(slots > 0, key_dim, 0)
            store_tile(final + tl.minimum(row, slots) * slot_size + within, value_dim, rows, columns, state)


@triton.jit
def _one_key(first, dim, normalizes, KEYS: const):
    return tl.reshape(load_keys(first, 0, 1, dim, normalizes, 1, KEYS), (KEYS,))[:, None]


@kernel
def _delta_step(
    tasks: i64, out, initial, final, q, q_token: i64, q_head: i64, k, k_token: i64, k_head: i64,
    v, v_token: i64, v_head: i64, decay, beta, reads, writes, scale, normalizes,
    tokens: i64, initial_slots: i64, slots: i64, heads: i64, group: i64, key_dim: i64, value_dim: i64,
    KEYS: const, VALUES: const,
):  # fmt: skip
    parts, slot_size = tl.cdiv(value_dim, VALUES), heads * key_dim * value_dim
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        row, head, column = task // parts // heads, task // parts % heads, task % parts * VALUES
        columns, within = value_dim - column, head * key_dim * value_dim + column
        state = first_state(
            initial, reads, row, initial_slots, slot_size, within, key_dim, value_dim, columns, KEYS, VALUES
        )
        key = _one_key(k + row * k_token + head // group * k_head, key_dim, normalizes, KEYS)
        value = load_run(v + row * v_token + head * v_head + column, columns, VALUES).to(tl.float32)
        state *= tl.load(decay + head * tokens + row)
        state += key * ((value - tl.sum(state * key, 0)) * tl.load(beta + head * tokens + row))[None, :]
        query = _one_key(q + row * q_token + head // group * q_head, key_dim, normalizes, KEYS)
        store_run(out + (row * heads + head) * value_dim + column, columns, tl.sum(state * query, 0) * scale)
        slot = tl.minimum(row, slots - 1) if writes is None else load_index(writes + row, -1, slots - 1)
        if slot >= 0:
            store_tile(final + slot * slot_size + within, value_dim, key_dim, columns, state)


@functools.cache
def blocks_between(device: torch.device) -> Tensor:
    """The masks of `inverse_of`. At each level, the two indices first differ in that bit."""
    index = torch.arange(tiling.DELTA_CHUNK, device="cpu")
    levels = torch.arange(tiling.DELTA_CHUNK.bit_length() - 1, device="cpu")[:, None, None]
    return ((index[:, None] ^ index) >> levels == 1).float().to(device)


class Rule(NamedTuple):
    """The rule's inputs, in fp32 and with the sequences end to end, and which tokens and slots each row has."""

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor
    scale: float
    normalizes: bool
    rows: int
    starts: Tensor | None
    reads: Tensor | None = None
    writes: Tensor | None = None

    @classmethod
    def of(cls, given: DeltaArguments) -> "Rule":
        q, k, v, g, beta = (tensor.flatten(0, 1).float() for tensor in given[:5])
        return cls(q, k, v, g, beta, given.output_scale, given.normalizes, given.state_shape[0], given.cu_seqlens)

    @property
    def length(self) -> int:
        return len(self.q) // max(self.rows, 1)

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        return self.v.shape[1], self.v.shape[1] // self.q.shape[1], self.q.shape[2], self.v.shape[2]

    def vectors(self) -> tuple[Any, ...]:
        return *strided(self.q), *strided(self.k), *strided(self.v)

    def gates(self) -> tuple[Tensor, Tensor]:
        """By head, so that a chunk's are one copy."""
        return self.g.float().T.contiguous(), self.beta.float().T.contiguous()

    def offsets(self) -> Tensor:
        if self.starts is None:
            return torch.arange(self.rows + 1, device=self.q.device) * self.length
        return self.starts.long().contiguous()

    def states_or_none(self, states: Tensor | None) -> tuple[Tensor, int]:
        """And how many there are. Absent ones still get a pointer, so that they need no kernel of their own."""
        if states is None or not len(states):
            return self.q.new_empty(1, dtype=torch.float32), 0
        return states.contiguous(), len(states)

    def tasks(self, tile: tiling.Tile) -> int:
        return self.rows * self.v.shape[1] * ceil_div(self.v.shape[2], tile.COLUMNS)

    def run(
        self, out: Tensor, initial: Tensor | None, final: Tensor | None, chunk_states: Tensor | None = None
    ) -> None:
        (initial, initial_slots), (final, slots) = map(self.states_or_none, (initial, final))
        (g, beta), tile = self.gates(), tiling.delta_tile(self.q.shape[2])
        constants = {"KEYS": tile.ROWS, "VALUES": tile.COLUMNS}
        rest = dense(self.reads), dense(self.writes), self.scale, float(self.normalizes)
        sizes = len(self.q), initial_slots, slots, *self.sizes
        if self.starts is not None:
            out.zero_()  # For the tokens that no row owns.
        if chunk_states is None and self.starts is None and self.length == 1:
            launch(
                _delta_step, Unit.VECTOR, self.tasks(tile), out, initial, final, *self.vectors(), g.exp(), beta, *rest,
                *sizes, **constants,
            )  # fmt: skip
            return
        launch(
            _delta_chunks, Unit.CUBE, self.tasks(tile), out, initial, final, chunk_states, *self.vectors(), g, beta,
            blocks_between(g.device), self.offsets(), *rest, *sizes, **constants,
        )  # fmt: skip


def gated_delta_rule(results: tuple[Tensor, Tensor], *args: Any) -> None:
    given, (out, final) = DeltaArguments(*args[:-1]), results
    wide = out if out.dtype == torch.float32 else out.new_empty(out.shape, dtype=torch.float32)
    Rule.of(given).run(wide, given.initial_state, final if args[-1] else None)
    out.copy_(wide)
