"""The private ops of Qwen3.5's layers. Their inputs are fp32, as a projection leaves them.

A GPU reads the slots, the old states and the layer's weights while the kernels before may still run. Some kernel that
is not lean must therefore have run since they were written, as the embedding's do in every step.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from fusedops.gpu.delta_rule import prefill as _gpu_prefill
from fusedops.ops import delta_formula as formula
from fusedops.ops.norm import normalized
from fusedops.ops.registry import define


class Recurrence(NamedTuple):
    """Which tokens belong to which row, and the slots of their states. A negative slot is zeros, or is not written."""

    q_starts: Tensor | None  # [B + 1]. Without it, each row has one token.
    reads: Tensor  # [B], the slot that each row starts from.
    writes: Tensor  # [T], where the state after each token goes. Only a row's last may write the slot that it read.

    def rows(self, states: Tensor) -> Iterator[tuple[Tensor, list[tuple[int, int]]]]:
        """Each row's first state, and its tokens with their slots."""
        writes = self.writes.tolist()
        starts = torch.arange(len(writes) + 1) if self.q_starts is None else self.q_starts
        for own, slot in zip(formula.token_ranges(starts, len(writes)), self.reads.tolist(), strict=True):
            yield states[slot].clone() if slot >= 0 else torch.zeros_like(states[0]), [(at, writes[at]) for at in own]


def causal_conv(x: Tensor, weight: Tensor, state: Tensor, recurrence: Recurrence) -> Tensor:
    """silu of a depthwise convolution of `[T, C]` with `[taps, C]`. `state` is `[slots, taps - 1, C]`, oldest first."""
    return _causal_conv(state, x, weight, *recurrence)


def _conv_reference(state: Tensor, x: Tensor, weight: Tensor, *recurrence: Any) -> Tensor:
    out = x.new_zeros(x.shape)
    for earlier, tokens in Recurrence(*recurrence).rows(state):
        for token, slot in tokens:
            window = torch.cat([earlier, x[token, None]])
            out[token], earlier = silu((window * weight).sum(0)), window[1:]
            if slot >= 0:
                state[slot] = earlier
    return out


_RECURRENCE = "Tensor? q_starts, Tensor reads, Tensor writes"
_causal_conv = define(
    f"causal_conv(Tensor(a!) state, Tensor x, Tensor weight, {_RECURRENCE}) -> Tensor",
    lambda state, x, *_: x.new_empty(x.shape),
    _conv_reference,
)


class DeltaNetArguments(NamedTuple):
    state: Tensor  # [slots, HV, K, V]
    qkv: Tensor  # [T, 2 H K + HV V]
    z: Tensor  # [T, HV V], the norm's gate.
    a: Tensor  # [T, HV], from which the decay comes.
    b: Tensor  # [T, HV], from which beta comes.
    a_log: Tensor
    dt_bias: Tensor
    norm_weight: Tensor
    q_starts: Tensor | None
    reads: Tensor
    writes: Tensor
    eps: float
    out_dtype: torch.dtype

    def rule_inputs(self) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """q, k, v, g and beta."""
        _, heads, key_dim, value_dim = self.state.shape
        keys = (self.qkv.shape[1] - heads * value_dim) // 2
        q, k, v = self.qkv.split([keys, keys, heads * value_dim], 1)
        q, k, v = q.unflatten(1, (-1, key_dim)), k.unflatten(1, (-1, key_dim)), v.unflatten(1, (heads, value_dim))
        return q, k, v, -self.a_log.exp() * softplus(self.a + self.dt_bias), self.b.sigmoid()

    def gated_norm(self, outputs: Tensor) -> Tensor:
        return (normalized(outputs, self.norm_weight, self.eps).flatten(1) * silu(self.z)).to(self.out_dtype)


def delta_net(
    qkv: Tensor, z: Tensor, a: Tensor, b: Tensor, a_log: Tensor, dt_bias: Tensor, norm_weight: Tensor, state: Tensor,
    recurrence: Recurrence, *, eps: float, out_dtype: torch.dtype,
) -> Tensor:  # fmt: skip
    """The gates, the delta rule on normalised q and k, and the gated norm. Returns `[T, HV V]`."""
    op = _gpu_prefill if qkv.is_cuda and recurrence.q_starts is not None else _delta_net
    return op(state, qkv, z, a, b, a_log, dt_bias, norm_weight, *recurrence, eps, out_dtype)


def _net_reference(*args: Any) -> Tensor:
    net = DeltaNetArguments(*args)
    inputs = formula.prepared(*net.rule_inputs(), normalizes=True)
    outputs = torch.zeros_like(inputs.v)
    for state, tokens in Recurrence(net.q_starts, net.reads, net.writes).rows(net.state):
        for token, slot in tokens:
            state = formula.step(state, inputs, token)
            outputs[token] = formula.recall(state, inputs.q[token]) * state.shape[1] ** -0.5
            if slot >= 0:
                net.state[slot] = state
    return net.gated_norm(outputs)


_delta_net = define(
    "delta_net(Tensor(a!) state, Tensor qkv, Tensor z, Tensor a, Tensor b, Tensor a_log, Tensor dt_bias,"
    f" Tensor norm_weight, {_RECURRENCE}, float eps, ScalarType out_dtype) -> Tensor",
    lambda state, qkv, z, *rest: z.new_empty(z.shape, dtype=rest[-1]),
    _net_reference,
)
