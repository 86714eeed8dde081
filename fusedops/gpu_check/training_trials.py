"""The trials of the tables that are checked apart from the C++ library. Most take an op forward and backward."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusedops.gpu_check.comparison import Trial, randn
from fusedops.ops.cross_entropy import linear_cross_entropy
from fusedops.ops.delta_net import Recurrence, delta_net
from fusedops.ops.delta_rule import gated_delta_rule
from fusedops.ops.flash_attention import flash_attention
from fusedops.ops.grouped_gemm import grouped_gemm

BF16 = torch.bfloat16


def _indices(device: torch.device, values: list[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32).to(device)


def _both_ways(function: Callable[..., Tensor], *leaves: Tensor) -> list[Tensor]:
    with torch.enable_grad():
        result = function(*(leaf.requires_grad_() for leaf in leaves))
        return [result, *torch.autograd.grad(result, leaves, randn(result.device, *result.shape, dtype=result.dtype))]


def _loss(device: torch.device, **options: Any) -> list[Tensor]:
    target = torch.randint(1000, (40,))
    target[::7] = -100
    leaves = randn(device, 40, 64, dtype=BF16), randn(device, 1000, 64, dtype=BF16, scale=0.3)
    return _both_ways(partial(linear_cross_entropy, target=target.to(device), **options), *leaves)


def _attention(device: torch.device, is_packed: bool = False, has_sinks: bool = False, **options: Any) -> list[Tensor]:
    options |= {"cu_seqlens": _indices(device, [0, 70, 71, 140])} if is_packed else {}
    options |= {"sinks": randn(device, 4)} if has_sinks else {}
    leaves = (randn(device, 1, heads, 150, 64, dtype=BF16) for heads in (4, 2, 2))
    return _both_ways(partial(flash_attention, causal=True, **options), *leaves)


def _experts(device: torch.device) -> list[Tensor]:
    """One group is empty, and the last rows are in none."""
    leaves = randn(device, 200, 64, dtype=BF16), randn(device, 3, 48, 64, dtype=BF16)
    return _both_ways(partial(grouped_gemm, group_sizes=_indices(device, [131, 0, 60])), *leaves)


def _delta_rule(device: torch.device) -> list[Tensor]:
    """The first sequence has more than one chunk. Its heads are as wide as Qwen3.5's."""
    cu_seqlens = _indices(device, [0, 70, 80])
    q, k, v = (randn(device, 1, 80, 1, 128, dtype=BF16) for _ in "qkv")
    g, beta = (-torch.rand(1, 80, 1) / 8).to(device), torch.rand(1, 80, 1).to(device)
    rule = partial(gated_delta_rule, use_qk_l2norm_in_kernel=True, cu_seqlens=cu_seqlens)
    return _both_ways(lambda *leaves: rule(*leaves)[0], q, k, v, g, beta)


def _delta_net(device: torch.device) -> list[Tensor]:
    """One row starts from a state and the other from zeros, and each leaves its last state."""
    writes = [{69: 0, 79: 1}.get(token, -1) for token in range(80)]
    recurrence = Recurrence(_indices(device, [0, 70, 80]), _indices(device, [0, -1]), _indices(device, writes))
    qkv, z, a, b = (randn(device, 80, width) for width in (3 * 128, 128, 1, 1))
    a_log, dt_bias, state = randn(device, 1, scale=0.1), randn(device, 1) - 4, randn(device, 2, 1, 128, 128)
    out = delta_net(qkv, z, a, b, a_log, dt_bias, randn(device, 128), state, recurrence, eps=1e-6, out_dtype=BF16)
    return [out, state]


_ATTENTION: list[Trial] = [partial(_attention, is_packed=True), partial(_attention, has_sinks=True, window=50)]

BY_TABLE: dict[str, list[Trial]] = {
    "linear_cross_entropy": [_loss, partial(_loss, label_smoothing=0.1, softcap=5.0, reduction="none")],
    "flash_attention": _ATTENTION,
    "flash_attention_backward": _ATTENTION,
    "grouped_gemm_wgrad": [_experts],
    "gated_delta_rule": [_delta_rule],
    "gated_delta_rule_backward": [_delta_rule],
    "delta_net": [_delta_net],
}
