"""A mixture's experts for tokens that the model has routed already, composed of the grouped GEMM and SwiGLU."""

from typing import Any

import torch
from torch import Tensor

from fusedops.checker import Checker
from fusedops.dtypes import FLOAT_DTYPES, INDEX_DTYPES
from fusedops.ops import autocast
from fusedops.ops.activations import activation_index, check_gating
from fusedops.ops.autograd import is_under_torch_func
from fusedops.ops.gemm_operands import Weight
from fusedops.ops.grouped_gemm import grouped_gemm
from fusedops.ops.route_rows import spread_tokens, sum_routes
from fusedops.ops.routing import combine_routes
from fusedops.ops.swiglu import swiglu

_MOST_DECODED_TOKENS = 16  # Up to here, a GPU's time goes on launches, and the fp32 rows are small.


def fused_experts(
    x: Tensor,
    gate_up: Weight,
    down: Weight,
    expert_ids: Tensor,
    expert_weights: Tensor,
    *,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: str = "silu",
    clamp: float | None = None,
) -> Tensor:
    """For each token, the weighted sum of its experts' gated MLPs, as `[T, H]` in the dtype of `x`.

    Args:
        x: `[T, H]`.
        gate_up, down: `[E, 2I, H]` with the gate's rows first, and `[E, H, I]`. Each is plain or packed.
        expert_ids, expert_weights: `[T, top_k]`, in an integer and a float dtype.
        gate_up_bias, down_bias: `[E, 2I]` and `[E, H]`.
        activation, clamp: as in `swiglu`.
    """
    check = Checker("fused_experts")
    check.rank("x", x, 2, "[T, H]")
    check.dtype("x", x.dtype, FLOAT_DTYPES)
    check.that(len(down.shape) == 3, "down must have shape [E, H, I], got ", down.shape)
    (tokens, hidden), (experts, _, width) = x.shape, down.shape
    for name, weight, shape in (
        ("gate_up", gate_up, (experts, 2 * width, hidden)),
        ("down", down, (experts, hidden, width)),
    ):
        check.that(weight.shape == shape, name, " must have shape ", shape, ", got ", weight.shape)
    check.rank("expert_ids", expert_ids, 2, "[T, top_k]")
    top_k = expert_ids.shape[1]
    check.tensor("expert_ids", expert_ids, [tokens, top_k], "the tokens of x", INDEX_DTYPES)
    check.tensor("expert_weights", expert_weights, [tokens, top_k], "that of expert_ids", FLOAT_DTYPES)
    check.tensor("gate_up_bias", gate_up_bias, [experts, 2 * width], "the outputs of gate_up", FLOAT_DTYPES)
    check.tensor("down_bias", down_bias, [experts, hidden], "the outputs of down", FLOAT_DTYPES)
    check_gating(check, activation_index("fused_experts", activation), clamp)
    if not torch.compiler.is_compiling() and not is_under_torch_func():
        check.indices("expert_ids", expert_ids, 0, experts - 1)

    # Sorting the routes by expert gives each expert adjacent rows. Nothing here waits for the device.
    ids = expert_ids.flatten().long()
    order, sizes = ids.argsort(stable=True), ids.new_zeros(experts).index_add(0, ids, torch.ones_like(ids))
    places, dtype = order.argsort().view(tokens, top_k), autocast.dtype_for(x) or x.dtype
    owners = order // max(top_k, 1)
    gating: dict[str, Any] = {"activation": activation, "clamp": clamp}
    if x.is_cuda and top_k and (tokens > _MOST_DECODED_TOKENS or torch.is_grad_enabled()):
        # The vendor's grouped GEMM gives only the dtype of its inputs. A route's weight goes in before the second
        # projection, whose result the backward pass then does not need.
        weights, places = expert_weights.flatten().index_select(0, order).float(), places.int()
        rows = _project(spread_tokens(x.to(dtype), owners, places), gate_up, sizes, gate_up_bias, ids[order])
        out = sum_routes(grouped_gemm(swiglu(rows, weights=weights, **gating), down, sizes), owners, places)
        if down_bias is None:
            return out
        shares = x.new_zeros(tokens, experts, dtype=torch.float32).scatter_add(
            1, expert_ids.long(), expert_weights.float()
        )
        return torch.addmm(out, shares.to(dtype), down_bias.to(dtype))

    rows = x.index_select(0, owners)
    gates_and_ups = grouped_gemm(rows, gate_up, sizes, bias=gate_up_bias)
    rows = grouped_gemm(swiglu(gates_and_ups, **gating), down, sizes, bias=down_bias, out_dtype=torch.float32)
    if torch.is_grad_enabled() and (rows.requires_grad or expert_weights.requires_grad or is_under_torch_func()):
        return (rows[places] * expert_weights[:, :, None]).sum(1).to(dtype)
    weights = expert_weights.flatten()[order].float()
    return combine_routes(x.new_zeros((), dtype=dtype).expand(x.shape), rows, places.int(), weights=weights)


def _project(rows: Tensor, weight: Weight, sizes: Tensor, bias: Tensor | None, row_experts: Tensor) -> Tensor:
    """The vendor's grouped GEMM takes no bias. A small dense GEMM adds it, and gives its gradient in a fixed order."""
    if bias is None or not isinstance(weight, Tensor):
        return grouped_gemm(rows, weight, sizes, bias=bias)
    one_hot = row_experts[:, None] == torch.arange(len(sizes), device=rows.device)
    return torch.addmm(grouped_gemm(rows, weight, sizes), one_hot.to(rows.dtype), bias.to(rows.dtype))
