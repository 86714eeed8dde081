"""What the forward and backward SwiGLU kernels share: padding rows, row weights, the clamp and the activation."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from fusedops.ops.activations import ACTIVATIONS
from fusedops.ops.swiglu_formula import SwigluOptions

from . import tiling
from .device import as_bytes, dense, matrix
from .tiles import at_least, at_most, const, load_run, row_max

EXPERTS_AT_ONCE = const(tiling.EXPERTS_AT_ONCE)


@triton.jit
def owned_rows(expert_ends, experts, alignment, row, ROWS: const):
    """1 for each row from `row` on that an expert owns, and 0 for padding.

    A row is owned if some expert ends after it, and none ends between it and the aligned row before it.
    """
    rows = row.to(tl.int32) + tl.arange(0, ROWS)
    past_aligned = (rows % tl.minimum(alignment, 2**31 - 1).to(tl.int32)).to(tl.float32)
    ahead = tl.zeros((ROWS,), tl.float32)
    behind = tl.full((ROWS,), float("-inf"), tl.float32)
    for expert in range(0, experts, EXPERTS_AT_ONCE):
        ends = load_run(expert_ends + expert, experts - expert, EXPERTS_AT_ONCE)
        distance = (ends[None, :] - rows[:, None]).to(tl.float32)
        ahead = at_least(ahead, row_max(distance))
        behind = at_least(behind, row_max(tl.where(distance > 0, float("-inf"), distance)))
    return tl.where((ahead > 0) & (behind + past_aligned <= 0), 1.0, 0.0)


@triton.jit
def without_padding(tile, owned):
    """Returns fp32. Padding may hold NaN, so it is replaced and not multiplied."""
    tile = tile.to(tl.float32)
    if owned is not None:
        tile = tl.where(tl.broadcast_to(owned[:, None], tile.shape) > 0, tile, 0)
    return tile


@triton.jit
def row_weights(weights, routed_scale, row, rows, owned, ROWS: const):
    """`[ROWS, 1]`."""
    factors = tl.full((ROWS,), routed_scale, tl.float32)
    if weights is not None:
        factors *= load_run(weights + row, rows - row, ROWS)
    if owned is not None:
        factors = tl.where(owned > 0, factors, 0)
    return factors[:, None]


@triton.jit
def clamped(gate, up, clamp):
    if clamp is not None:
        gate, up = at_most(gate, clamp), at_least(at_most(up, clamp), -clamp)
    return gate, up


@triton.jit
def sigmoid_denominator(gate, LINEAR: const, CUBIC: const):
    if CUBIC != 0:
        gate *= LINEAR + CUBIC * gate * gate
    elif LINEAR != 1:
        gate *= LINEAR
    return 1 + tl.exp(-gate)


@triton.jit
def offset_up(up, UP_OFFSET: const):
    if UP_OFFSET != 0:
        up += UP_OFFSET
    return up


def activation_constants(index: int) -> dict[str, float]:
    _, linear, cubic, up_offset = ACTIVATIONS[index]
    return {"LINEAR": linear, "CUBIC": cubic, "UP_OFFSET": up_offset}


def gate_and_up(x: Tensor, up: Tensor | None) -> tuple[Any, ...]:
    """Returns the gate and up, each as a matrix and its row stride."""
    gate, up = as_bytes(x).tensor_split(2, -1) if up is None else (x, up)
    return *matrix(gate), *matrix(up)


def option_arguments(options: SwigluOptions) -> tuple[Any, ...]:
    """The weights, routed scale, clamp, expert ends, expert count and alignment."""
    ends, clamp = options.expert_ends, None if options.clamp is None else float(options.clamp)
    experts = 0 if ends is None else len(ends)
    return dense(options.weights), float(options.routed_scale), clamp, dense(ends), experts, options.expert_alignment
