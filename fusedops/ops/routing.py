"""The two private ops around a mixture's experts: one deals the tokens out to them, and one collects the results."""

import torch
from torch import Tensor

from fusedops.checker import FLOAT_DTYPES, Checker
from fusedops.ops.registry import define

_Routed = tuple[Tensor, Tensor, Tensor, Tensor]
MAX_ROUTES = 1 << 16  # Accelerators place each route by counting all the others.


def _route_fake(x: Tensor, logits: Tensor, top_k: int, normalise: bool) -> _Routed:
    check = Checker("route_tokens")
    check.rank("x", x, 2, "[T, H]")
    check.dtype("x", x.dtype, FLOAT_DTYPES)
    check.rank("logits", logits, 2, "[T, E]")
    (tokens, width), experts = x.shape, logits.shape[1]
    check.tensor("logits", logits, [tokens, experts], "T is that of x", [torch.float32])
    check.that(1 <= top_k <= experts, "top_k must be from 1 to ", experts, ", got ", top_k)
    check.that(tokens * top_k <= MAX_ROUTES, "T * top_k must be at most ", MAX_ROUTES, ", got ", tokens * top_k)
    return (
        x.new_empty(tokens * top_k, width),
        logits.new_empty(tokens * top_k),
        logits.new_empty(experts, dtype=torch.int32),
        logits.new_empty(tokens, top_k, dtype=torch.int32),
    )


def _route_reference(x: Tensor, logits: Tensor, top_k: int, normalise: bool) -> _Routed:
    chosen = logits.argsort(dim=1, descending=True, stable=True)[:, :top_k]
    weights = logits.gather(1, chosen).softmax(1) if normalise else logits.softmax(1).gather(1, chosen)
    order = chosen.flatten().argsort(stable=True)
    sizes = (chosen.reshape(-1, 1) == torch.arange(logits.shape[1], device=x.device)).sum(0, dtype=torch.int32)
    return x[order // top_k].contiguous(), weights.flatten()[order], sizes, order.argsort().int().view(chosen.shape)


# Sends each token of x [T, H] to the top_k experts with the highest logits; of equals, the first. Returns
#   rows [T * top_k, H]   the tokens, sorted by expert and then by token
#   weights [T * top_k]   each row's softmax, over all the experts, or with `normalise` over the chosen ones
#   sizes [E]             the rows of each expert
#   places [T, top_k]     the rows of each token
route_tokens = define(
    "route_tokens(Tensor x, Tensor logits, int top_k, bool normalise) -> (Tensor, Tensor, Tensor, Tensor)",
    _route_fake,
    _route_reference,
)


def _combine_fake(residual: Tensor, rows: Tensor, places: Tensor) -> Tensor:
    check = Checker("combine_routes")
    check.rank("residual", residual, 2, "[T, H]")
    check.dtype("residual", residual.dtype, FLOAT_DTYPES)
    check.rank("places", places, 2, "[T, top_k]")
    check.tensor("places", places, [residual.shape[0], places.shape[1]], "T is that of residual", [torch.int32])
    check.tensor("rows", rows, [places.numel(), residual.shape[1]], "one for each place", FLOAT_DTYPES)
    return residual.new_empty(residual.shape)


def _combine_reference(residual: Tensor, rows: Tensor, places: Tensor) -> Tensor:
    Checker("combine_routes").indices("places", places, 0, len(rows) - 1)
    routed = rows[places.clamp(0, len(rows) - 1)].float().sum(1)
    return _combine_fake(residual, rows, places).copy_(residual.float() + routed)


# Returns each token's residual plus its rows.
combine_routes = define(
    "combine_routes(Tensor residual, Tensor rows, Tensor places) -> Tensor", _combine_fake, _combine_reference
)
