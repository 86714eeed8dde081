"""route_tokens and combine_routes.

One kernel chooses each token's experts. A second places each route by counting those that sort before it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusedops.sizes import ceil_div

from . import tiling
from .device import Unit, dense, kernel, launch, matrix
from .tiles import const, counting, i64, load_index, load_run, load_tile, row_max, store_run

RUN = const(tiling.ROUTING_RUN)


@triton.jit
def _sort_key(expert, token, experts, tokens):
    """The keys are negative, so that the zeros which pad a load sort last."""
    return (expert - experts.to(tl.int32)) * tokens.to(tl.int32) + token


@kernel
def _choose_experts(
    tasks: i64, keys, shares, totals, logits, logit_stride: i64, tokens: i64, experts: i64, top_k: i64,
    ROWS: const, COLUMNS: const, NORMALIZE: const,
):  # fmt: skip
    """Fills `keys` and `shares`, which are `[top_k, T]`, and the `totals` that the shares are fractions of."""
    NONE: const = float("-inf")
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        token = task * ROWS
        scores = load_tile(logits + token * logit_stride, logit_stride, tokens - token, experts, ROWS, COLUMNS)
        # Each expert's number is negated, so that the maximum picks the first of equal logits. It becomes NONE once it
        # is chosen.
        free = tl.where(counting(COLUMNS) < experts.to(tl.float32), -counting(COLUMNS), NONE)
        free = tl.broadcast_to(free[None, :], (ROWS, COLUMNS))
        scores = tl.where(free > NONE, tl.where(scores == scores, scores, float("inf")), NONE)  # NaN sorts first.
        peak = row_max(scores)
        total = tl.zeros((ROWS,), tl.float32) if NORMALIZE else tl.sum(tl.exp(scores - peak[:, None]), 1)
        for first in range(token, top_k * tokens, tokens):
            best = row_max(scores)
            chosen = row_max(tl.where(scores == best[:, None], free, NONE))
            taken = free == chosen[:, None]
            scores, free = tl.where(taken, NONE, scores), tl.where(taken, NONE, free)
            share = tl.exp(best - peak)
            if NORMALIZE:
                total += share
            key = _sort_key((-chosen).to(tl.int32), token.to(tl.int32) + tl.arange(0, ROWS), experts, tokens)
            store_run(keys + first, tokens - token, key)
            store_run(shares + first, tokens - token, share)
        store_run(totals + token, tokens - token, total)


@triton.jit
def _count_below(keys, routes, limit):
    found = tl.zeros((RUN,), tl.float32)
    for first in range(0, routes, RUN):
        found += tl.where((load_run(keys + first, routes - first, RUN) - limit).to(tl.float32) < 0, 1.0, 0.0)
    return tl.sum(found, 0).to(tl.int32)


@kernel
def _place_routes(
    tasks: i64, rows, weights, sizes, places, keys, shares, totals, x, x_stride: i64,
    tokens: i64, experts: i64, top_k: i64, width: i64,
):  # fmt: skip
    """A task for each route, then one for each expert."""
    routes = tokens * top_k
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        if task < routes:
            token, rank = task % tokens, task // tokens
            row = _count_below(keys, routes, tl.load(keys + task)).to(i64)
            tl.store(places + token * top_k + rank, row)
            store_run(weights + row, 1, load_run(shares + task, 1, 1) / load_run(totals + token, 1, 1))
            for column in range(0, width, RUN):
                values = load_run(x + token * x_stride + column, width - column, RUN)
                store_run(rows + row * width + column, width - column, values)
        else:
            expert = (task - routes).to(tl.int32)
            end = _count_below(keys, routes, _sort_key(expert + 1, 0, experts, tokens))
            tl.store(sizes + expert, end - _count_below(keys, routes, _sort_key(expert, 0, experts, tokens)))


@kernel
def _combine_routes(
    tasks: i64, out, residual, residual_stride: i64, rows, row_stride: i64, places, place_stride: i64,
    weights, tokens: i64, top_k: i64, width: i64,
):  # fmt: skip
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        token, column = task % tokens, task // tokens * RUN
        sums = load_run(residual + token * residual_stride + column, width - column, RUN).to(tl.float32)
        for rank in range(top_k):
            row = load_index(places + token * place_stride + rank, 0, tokens * top_k - 1)
            values = load_run(rows + row * row_stride + column, width - column, RUN).to(tl.float32)
            sums += values if weights is None else values * tl.load(weights + row)
        store_run(out + token * width + column, width - column, sums)


def route_tokens(results: tuple[Tensor, ...], x: Tensor, logits: Tensor, top_k: int, normalize: bool) -> None:
    (tokens, width), experts = x.shape, logits.shape[1]
    if experts > tiling.ROUTING_LOGITS:
        raise NotImplementedError(f"an Ascend core holds the logits of {tiling.ROUTING_LOGITS} experts, not {experts}")
    shares = logits.new_empty(top_k, tokens)
    chosen = torch.empty_like(shares, dtype=torch.int32), shares, logits.new_empty(tokens)
    tile, sizes = tiling.routing_tile(experts), (tokens, experts, top_k)
    launch(
        _choose_experts, Unit.VECTOR, tile.tasks(tokens, experts), *chosen, *matrix(logits), *sizes,
        **tile._asdict(), NORMALIZE=normalize,
    )  # fmt: skip
    launch(_place_routes, Unit.VECTOR, tokens * top_k + experts, *results, *chosen, *matrix(x), *sizes, width)


def combine_routes(out: Tensor, residual: Tensor, rows: Tensor, places: Tensor, weights: Tensor | None) -> None:
    (tokens, top_k), width = places.shape, out.shape[1]
    tasks = tokens * ceil_div(width, tiling.ROUTING_RUN)
    inputs = (*matrix(residual), *matrix(rows), *matrix(places), dense(weights))
    launch(_combine_routes, Unit.VECTOR, tasks, out, *inputs, tokens, top_k, width)
