"""Moves tiles between global memory and a core.

Kernels reach memory only through these. Given a scalar address and a rectangular mask the compiler emits one DMA
copy; given anything else it emits a loop over the elements, or reads the whole tile and masks it afterwards.
"""

from typing import TypeAlias

import triton
import triton.language as tl

i64 = tl.int64  # Every size and stride has this type, so that no offset overflows.
const: TypeAlias = tl.constexpr


@triton.jit
def _within(count, SIZE: const):
    return tl.arange(0, SIZE) < tl.minimum(count, SIZE).to(tl.int32)


@triton.jit
def load_tile(first, stride, rows, columns, ROWS: const, COLUMNS: const):
    """The `rows` by `columns` elements from `first` on, padded with zeros or cut to `ROWS` by `COLUMNS`."""
    addresses = first + tl.arange(0, ROWS)[:, None] * stride + tl.arange(0, COLUMNS)[None, :]
    return tl.load(addresses, _within(rows, ROWS)[:, None] & _within(columns, COLUMNS)[None, :], 0)


@triton.jit
def store_tile(first, stride, rows, columns, tile):
    """Rounds to the dtype that `first` points to."""
    addresses = first + tl.arange(0, tile.shape[0])[:, None] * stride + tl.arange(0, tile.shape[1])[None, :]
    tl.store(addresses, tile, _within(rows, tile.shape[0])[:, None] & _within(columns, tile.shape[1])[None, :])


@triton.jit
def load_run(first, count, SIZE: const):
    return tl.load(first + tl.arange(0, SIZE), _within(count, SIZE), 0)


@triton.jit
def store_run(first, count, values):
    tl.store(first + tl.arange(0, values.shape[0]), values, _within(count, values.shape[0]))


@triton.jit
def load_index(address, low, high):
    """An index that a tensor holds, clamped, because no launcher may synchronise to check it."""
    return tl.maximum(tl.minimum(tl.load(address).to(i64), high), low)


@triton.jit
def first_turn(dealt):
    """Programs take tasks round-robin. This is this program's first task in a group, after the `dealt` tasks of earlier
    groups."""
    programs = tl.num_programs(0)
    return (tl.program_id(0) + programs - dealt % programs) % programs


@triton.jit
def counting(SIZE: const):
    """0, 1, 2, ... as floats: the vector unit cannot order integers."""
    return tl.arange(0, SIZE).to(tl.float32)


# The hardware's minimum and maximum keep NaN. Triton's defaults drop it, which costs extra instructions.
@triton.jit
def at_most(values, limit):
    return tl.minimum(values, limit, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def at_least(values, limit):
    return tl.maximum(values, limit, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def row_max(tile):
    return tl.max(tile, 1, propagate_nan=True)


@triton.jit
def scaled_in_groups(tile, scales):
    """Returns fp32. Each of a row's scales covers an equal share of its columns."""
    groups = tl.reshape(tile.to(tl.float32), (scales.numel, tile.numel // scales.numel))
    return tl.reshape(groups * tl.reshape(scales, (scales.numel,))[:, None], tile.shape)
