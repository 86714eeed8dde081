"""The two ops around a mixture's experts: one deals the tokens out to them, and one collects the results."""

from typing import NamedTuple

import torch
from torch import Tensor

from fusedops.checker import Checker
from fusedops.dtypes import FLOAT_DTYPES
from fusedops.ops import autocast
from fusedops.ops.autograd import refuse_gradients
from fusedops.ops.registry import define

_Routed = tuple[Tensor, Tensor, Tensor, Tensor]
MAX_ROUTES = 1 << 16  # Accelerators place each route by counting all the others.


class Routes(NamedTuple):
    rows: Tensor
    weights: Tensor
    sizes: Tensor
    places: Tensor


def route_tokens(x: Tensor, logits: Tensor, top_k: int, *, normalize: bool = True) -> Routes:
    """Sends each token to the `top_k` experts with the highest logits. Of equal logits, the first wins.

    Args:
        x: `[T, H]`. `T * top_k` may be up to 65,536.
        logits: fp32 `[T, E]`, the router's output.
        normalize: take the softmax over a token's chosen experts, rather than over all of them.

    Returns:
        rows: `[T * top_k, H]`, the tokens sorted by expert and then by token, as `grouped_gemm` takes them.
        weights: fp32 `[T * top_k]`, each row's softmax weight.
        sizes: int32 `[E]`, the rows of each expert.
        places: int32 `[T, top_k]`, the rows of each token, likeliest expert first.
    """
    refuse_gradients("route_tokens", x, logits)
    return Routes(*_route_tokens(x, autocast.in_fp32(logits), top_k, normalize))


def combine_routes(residual: Tensor, rows: Tensor, places: Tensor, *, weights: Tensor | None = None) -> Tensor:
    """`residual + rows[places].sum(1)`, rounded once to the dtype of `residual`.

    `residual` is `[T, H]`, `rows` is the experts' results in any float dtype, and `places` is from `route_tokens`.
    Each row is first multiplied by its entry in `weights`, if those are given too.
    """
    refuse_gradients("combine_routes", residual, rows, weights)
    return _combine_routes(residual, rows, places, weights)


def _route_fake(x: Tensor, logits: Tensor, top_k: int, normalize: bool) -> _Routed:
    check = Checker("route_tokens")
    check.rank("x", x, 2, "[T, H]")
    check.dtype("x", x.dtype, FLOAT_DTYPES)
    check.rank("logits", logits, 2, "[T, E]")
    (tokens, width), experts = x.shape, logits.shape[1]
    check.tensor("logits", logits, [tokens, experts], "the tokens of x", [torch.float32])
    check.that(1 <= top_k <= experts, "top_k must be from 1 to ", experts, ", got ", top_k)
    check.that(tokens * top_k <= MAX_ROUTES, "T * top_k must be at most ", MAX_ROUTES, ", got ", tokens * top_k)
    return (
        x.new_empty(tokens * top_k, width),
        logits.new_empty(tokens * top_k),
        logits.new_empty(experts, dtype=torch.int32),
        logits.new_empty(tokens, top_k, dtype=torch.int32),
    )


def _route_reference(x: Tensor, logits: Tensor, top_k: int, normalize: bool) -> _Routed:
    chosen = logits.argsort(dim=1, descending=True, stable=True)[:, :top_k]
    weights = logits.gather(1, chosen).softmax(1) if normalize else logits.softmax(1).gather(1, chosen)
    order = chosen.flatten().argsort(stable=True)
    sizes = (chosen.reshape(-1, 1) == torch.arange(logits.shape[1], device=x.device)).sum(0, dtype=torch.int32)
    return x[order // top_k].contiguous(), weights.flatten()[order], sizes, order.argsort().int().view(chosen.shape)


_route_tokens = define(
    "route_tokens(Tensor x, Tensor logits, int top_k, bool normalize) -> (Tensor, Tensor, Tensor, Tensor)",
    _route_fake,
    _route_reference,
)


def _combine_fake(residual: Tensor, rows: Tensor, places: Tensor, weights: Tensor | None) -> Tensor:
    check = Checker("combine_routes")
    check.rank("residual", residual, 2, "[T, H]")
    check.dtype("residual", residual.dtype, FLOAT_DTYPES)
    check.rank("places", places, 2, "[T, top_k]")
    check.tensor("places", places, [residual.shape[0], places.shape[1]], "the tokens of residual", [torch.int32])
    check.tensor("rows", rows, [places.numel(), residual.shape[1]], "one for each place", FLOAT_DTYPES)
    check.tensor("weights", weights, [places.numel()], "one for each place", [torch.float32])
    return residual.new_empty(residual.shape)


def _combine_reference(residual: Tensor, rows: Tensor, places: Tensor, weights: Tensor | None) -> Tensor:
    Checker("combine_routes").indices("places", places, 0, len(rows) - 1)
    weighted = rows.float() if weights is None else rows * weights[:, None]
    routed = weighted[places.clamp(0, len(rows) - 1)].sum(1)
    return _combine_fake(residual, rows, places, weights).copy_(residual.float() + routed)


_combine_routes = define(
    "combine_routes(Tensor residual, Tensor rows, Tensor places, Tensor? weights) -> Tensor",
    _combine_fake,
    _combine_reference,
)
