"""Copies tokens to the rows of their experts, and sums those rows again. Each op is the other's gradient.

PyTorch's own gradient of a gather adds with atomics, in 16 bits and in no fixed order.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusedops.ops import composition
from fusedops.ops.autograd import with_gradient
from fusedops.ops.routing import combine_routes


def spread_tokens(x: Tensor, tokens: Tensor, places: Tensor) -> Tensor:
    """`x[tokens]`. `tokens` has each row's token, and int32 `places` has each token's rows, as `[T, top_k]`."""
    return _spread(x, tokens, places)


def sum_routes(rows: Tensor, tokens: Tensor, places: Tensor) -> Tensor:
    """`rows[places].sum(1)`, added in fp32 and rounded once."""
    return _sum(rows, tokens, places)


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:])


def _gradient_by(function: Callable[..., Tensor]) -> Callable[..., tuple[Tensor, None, None]]:
    return lambda ctx, grad: (function(grad, *ctx.saved_tensors), None, None)


def _combine(rows: Tensor, tokens: Tensor, places: Tensor) -> Tensor:
    return combine_routes(rows.new_zeros(rows.shape[1]).expand(len(places), -1), rows, places)


_spread = composition.define_composed(
    "spread_tokens(Tensor x, Tensor tokens, Tensor places) -> Tensor",
    lambda x, tokens, _: x.new_empty(tokens.shape[0], x.shape[1]),
    lambda x, tokens, _: torch.index_select(x, 0, tokens),
)
_sum = composition.define_composed(
    "sum_routes(Tensor rows, Tensor tokens, Tensor places) -> Tensor",
    lambda rows, _, places: rows.new_empty(places.shape[0], rows.shape[1]),
    _combine,
)
_spread = with_gradient(_spread, _gradient_by(sum_routes), _save)
_sum = with_gradient(_sum, _gradient_by(spread_tokens), _save)
